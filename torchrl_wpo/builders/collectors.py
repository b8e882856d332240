"""Building the collector that a config asks for."""

import logging
import math
import multiprocessing
import os
import signal
from functools import partial
from pathlib import Path
from typing import Any

from torchrl.collectors import Collector, MultiAsyncCollector, MultiSyncCollector
from torchrl.envs import EnvBase, InitTracker, TransformedEnv
from torchrl.weight_update import SharedMemWeightSyncScheme

from torchrl_wpo._errors import RunError, require_extra
from torchrl_wpo.builders.environments import is_lent, make_env
from torchrl_wpo.builders.run_envs import RunEnvs
from torchrl_wpo.builders.schema import Config, Env
from torchrl_wpo.collectors.explorer import Explorer
from torchrl_wpo.collectors.workers import Guarded
from torchrl_wpo.envs.agent import Agent
from torchrl_wpo.envs.randomness import seed_everything
from torchrl_wpo.envs.spaces import Spaces
from torchrl_wpo.trainers.learners.base import Learner

_log = logging.getLogger(__name__)


def check_collector(cfg: Config) -> None:
    if cfg.collector.name != "local" and is_lent(cfg.env):
        raise RunError(
            f"Each worker of collector={cfg.collector.name} makes its own environments: pass a "
            "function that makes one, in place of the environment itself."
        )
    if cfg.collector.name == "ray":
        require_extra("ray", "ray", "collector=ray")


def make_collector(
    cfg: Config, agent: Agent, local: RunEnvs, learner: Learner, seed: int, report: Path
) -> Any:
    """An endless collector. Its ``update_policy_weights_()`` sends ``agent``'s weights on."""
    kind, workers = cfg.collector.name, cfg.collector.workers
    env = partial(_workers_env, cfg.env, local.spaces, bool(agent.memory_size), report, os.getpid())
    envs = [partial(env, seed + 2**16 * worker) for worker in range(workers)]
    # An asynchronous batch comes from one worker. The others are shared among them all.
    lanes = local.copies_per_worker * (1 if kind in ("local", "async") else workers)
    n_steps = learner.n_steps
    batch = lanes * math.ceil(cfg.algo.frames_per_batch / lanes)
    if batch < lanes * n_steps:
        _log.warning(
            f"A batch holds {batch // lanes} steps of each environment, which cuts the returns "
            f"short of algo.n_steps. Raise algo.frames_per_batch to {lanes * n_steps}."
        )
    # RayCollector does not take −1 for "no end".
    options: dict[str, Any] = {
        "frames_per_batch": batch,
        "total_frames": batch * 2**40,
        "trust_policy": True,
    }
    as_given = {"auto_register_policy_transforms": False}
    policy = Explorer(agent, log_prob=kind == "async" and learner.reads_log_prob)
    if kind == "local":
        local.training.set_seed(seed)
        return Collector(
            _marked(local.training, bool(agent.memory_size)), policy, **options, **as_given
        )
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


def _marked(env: EnvBase, remembers: bool) -> EnvBase:
    """A policy that remembers must be told where each episode starts."""
    return TransformedEnv(env, InitTracker()) if remembers else env


def _workers_env(
    cfg: Env, spaces: Spaces, remembers: bool, report: Path, run_pid: int, seed: int
) -> EnvBase:
    if os.getpid() != run_pid and multiprocessing.parent_process() is not None:
        # A signal to the whole job reaches workers too. They let the first pass, so that the
        # run can finish its batch, save, and stop them.
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, lambda received, _: signal.signal(received, signal.SIG_DFL))
    if os.getpid() != run_pid:
        seed_everything(seed)
    env = Guarded(make_env(cfg, cfg.num_envs, spaces), report)
    env.set_seed(seed)
    return _marked(env, remembers)
