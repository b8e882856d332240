"""Building the collector that a config asks for."""

import math
import multiprocessing
import signal
from functools import partial
from typing import Any

import gymnasium as gym
from torchrl.collectors import Collector, MultiAsyncCollector, MultiSyncCollector
from torchrl.envs import EnvBase

from torchrl_wpo.trainers import config
from torchrl_wpo.trainers.agent import Agent, Explorer
from torchrl_wpo.trainers.envs import make_base_env, make_env
from torchrl_wpo.trainers.errors import RunError, require_extra
from torchrl_wpo.trainers.finite_mdp import FiniteMDP
from torchrl_wpo.trainers.samplers import ExactSampler, PaperSampler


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
            f"algo.exact=true needs a table of transitions, and {cfg.env.name} publishes none: "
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
    env = partial(_seeded_env, cfg.env)
    if kind == "local":
        envs = [env(seed)]
    else:
        envs = [partial(env, seed + 2**16 * worker) for worker in range(workers)]
    # An asynchronous batch comes from one worker. The others are shared among them all.
    lanes = cfg.env.num_envs * (1 if kind == "async" else len(envs))
    options: dict[str, Any] = {
        "frames_per_batch": lanes * math.ceil(cfg.algo.frames_per_batch / lanes),
        "total_frames": -1,
    }
    policy = Explorer(agent)
    if kind == "local":
        return Collector(
            envs[0], policy, trust_policy=True, auto_register_policy_transforms=False, **options
        )
    if kind == "sync":
        return MultiSyncCollector(envs, policy, trust_policy=True, cat_results=0, **options)
    if kind == "async":
        return MultiAsyncCollector(envs, policy, trust_policy=True, **options)
    from torchrl.collectors.distributed import RayCollector

    return RayCollector(
        envs,
        policy,
        sync=True,
        trust_policy=True,
        ray_init_config=dict(cfg.collector.ray_init),
        remote_configs={"num_cpus": cfg.collector.cpus_per_worker, "num_gpus": 0},
        **options,
    )


def _seeded_env(cfg: config.Env, seed: int) -> EnvBase:
    if multiprocessing.parent_process() is not None:
        signal.signal(
            signal.SIGINT, signal.SIG_IGN
        )  # Ctrl-C reaches workers too: the run stops them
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
