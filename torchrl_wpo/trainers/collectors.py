"""Building the collector that a config asks for."""

import logging
import math
import multiprocessing
import os
import signal
from functools import partial
from typing import Any

import gymnasium as gym
from torchrl.collectors import Collector, MultiAsyncCollector, MultiSyncCollector
from torchrl.envs import EnvBase
from torchrl.weight_update import SharedMemWeightSyncScheme

from torchrl_wpo.trainers import config
from torchrl_wpo.trainers.agent import Agent, Explorer
from torchrl_wpo.trainers.envs import make_base_env, make_env
from torchrl_wpo.trainers.errors import RunError, require_extra
from torchrl_wpo.trainers.finite_mdp import FiniteMDP
from torchrl_wpo.trainers.samplers import ExactSampler, PaperSampler

_log = logging.getLogger(__name__)


def has_own_sampler(algo: config.Algo) -> bool:
    return isinstance(algo, config.LogLinear) and (algo.exact or algo.sampler == "paper")


def check_collector(cfg: config.Config, env: Any, mdp: FiniteMDP | None) -> None:
    """Refuse what :func:`make_collector` cannot build. ``env`` is as its own library makes it."""
    algo = cfg.algo
    if cfg.collector.name == "ray":
        require_extra("ray", "ray", "collector=ray")
    if not (isinstance(algo, config.LogLinear) and has_own_sampler(algo)):
        return
    if cfg.collector.name != "local" or cfg.env.action_repeat > 1 or algo.gamma == 1:
        raise RunError(
            "algo.exact=true and algo.sampler=paper need collector=local, env.action_repeat=1 "
            "and algo.gamma below 1."
        )
    if algo.exact and mdp is None:
        raise RunError(
            f"algo.exact=true needs a table of transitions, and {cfg.env.title} publishes none: "
            "try env.name=FrozenLake-v1."
        )
    space = env.observation_space if isinstance(env, gym.Env) else None
    if not isinstance(space, gym.spaces.Box | gym.spaces.Discrete):
        raise RunError("algo.sampler=paper needs a Gymnasium environment with one observation.")


def make_collector(cfg: config.Config, agent: Agent, mdp: FiniteMDP | None, seed: int) -> Any:
    """An endless collector. Its ``update_policy_weights_()`` sends ``agent``'s weights on."""
    if has_own_sampler(cfg.algo):
        return _make_sampler(cfg, agent, mdp, seed)
    kind, workers = cfg.collector.name, cfg.collector.workers
    env = partial(_seeded_env, cfg.env, os.getpid())
    if kind == "local":
        envs = [env(seed)]
    else:
        envs = [partial(env, seed + 2**16 * worker) for worker in range(workers)]
    # An asynchronous batch comes from one worker. The others are shared among them all.
    lanes = cfg.env.num_envs * (1 if kind == "async" else len(envs))
    batch = lanes * math.ceil(cfg.algo.frames_per_batch / lanes)
    if isinstance(cfg.algo, config.OffPolicy) and batch < lanes * cfg.algo.n_steps:
        _log.warning(
            f"A batch holds {batch // lanes} steps of each environment, which cuts the returns "
            f"short of algo.n_steps. Raise algo.frames_per_batch to {lanes * cfg.algo.n_steps}."
        )
    # RayCollector does not take −1 for "no end".
    options: dict[str, Any] = {
        "frames_per_batch": batch,
        "total_frames": batch * 2**40,
        "trust_policy": True,
    }
    as_given = {"auto_register_policy_transforms": False}
    policy = Explorer(agent)
    if kind == "local":
        return Collector(envs[0], policy, **options, **as_given)
    if kind == "ray":
        from torchrl.collectors.distributed import RayCollector

        collector = RayCollector(
            envs,
            policy,
            sync=True,
            collector_kwargs=[dict(as_given) for _ in envs],
            ray_init_config=dict(cfg.collector.ray_init),
            remote_configs={"num_cpus": cfg.collector.cpus_per_worker, "num_gpus": 0},
            **options,
        )
        collector.update_policy_weights_()
        return collector
    # Atomic, so that a worker never acts on half of an update.
    options["weight_sync_schemes"] = {"policy": SharedMemWeightSyncScheme(atomic=True)}
    if kind == "sync":
        return MultiSyncCollector(
            envs, policy, cat_results=0, use_buffers=True, **options, **as_given
        )
    return MultiAsyncCollector(envs, policy, use_buffers=True, **options, **as_given)


def _seeded_env(cfg: config.Env, run_pid: int, seed: int) -> EnvBase:
    if os.getpid() != run_pid and multiprocessing.parent_process() is not None:
        # A signal to the whole job reaches workers too. They let the first pass, so that the
        # run can finish its batch, save, and stop them.
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, lambda received, _: signal.signal(received, signal.SIG_DFL))
    env = make_env(cfg, cfg.num_envs)
    env.set_seed(seed)
    return env


def _make_sampler(cfg: config.Config, agent: Agent, mdp: FiniteMDP | None, seed: int) -> Any:
    algo = cfg.algo
    assert isinstance(algo, config.LogLinear)
    if algo.exact:
        assert mdp is not None
        return ExactSampler(mdp, agent)
    envs: list[Any] = [make_base_env(cfg.env) for _ in range(cfg.env.num_envs)]
    for index, env in enumerate(envs):
        env.reset(seed=seed + index)
    return PaperSampler(envs, agent, algo.gamma, advantage=algo.name != "q_npg")
