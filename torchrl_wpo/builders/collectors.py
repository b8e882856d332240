"""Building the collector that a config asks for."""

import logging
import math
import multiprocessing
import os
import signal
from functools import partial
from pathlib import Path
from typing import Any

from torchrl.collectors import MultiAsyncCollector, MultiSyncCollector
from torchrl.envs import Compose, EnvBase, InitTracker, RewardSum, TransformedEnv
from torchrl.weight_update import SharedMemWeightSyncScheme

from torchrl_wpo._errors import RunError, require_extra
from torchrl_wpo.agent.agent import Agent
from torchrl_wpo.builders.algorithms import ALGORITHMS
from torchrl_wpo.builders.environments import is_lent, make_env
from torchrl_wpo.collectors.explorer import Explorer
from torchrl_wpo.collectors.local import LocalCollector
from torchrl_wpo.collectors.workers import Guarded
from torchrl_wpo.config.schema import Config, EnvConfig
from torchrl_wpo.envs.randomness import seed_everything
from torchrl_wpo.envs.spaces import Spaces
from torchrl_wpo.trainers.learners.base import Learner
from torchrl_wpo.trainers.signals import WARNINGS

_log = logging.getLogger(__name__)
_MANY_ENVS, _LEAST_HORIZON = 64, 16
_START_METHODS = ("fork", "forkserver", "spawn")


def check_collector(cfg: Config) -> None:
    if cfg.collector.name != "local" and is_lent(cfg.env):
        raise RunError(
            f"Each worker of collector={cfg.collector.name} makes its own environments: pass a "
            "function that makes one, in place of the environment itself."
        )
    if cfg.collector.name == "ray":
        require_extra("ray", "ray", "collector=ray")


def count_envs(cfg: Config, local: Any) -> int:
    """The environments that share a batch. An asynchronous batch comes from one worker."""
    alone = cfg.collector.name in ("local", "async")
    return local.copies_per_worker * (1 if alone else cfg.collector.workers)


def _warn_of_sizes(cfg: Config, learner: Learner, envs: int, steps: int) -> None:
    off_policy, many = ALGORITHMS[cfg.algo.name].off_policy, envs >= _MANY_ENVS
    least = learner.n_steps if off_policy or not many else _LEAST_HORIZON
    if envs * steps > getattr(cfg.algo, "replay_size", math.inf):
        _log.warning(
            f"A batch of {envs * steps:,} steps does not fit in the replay, so some environments "
            "are never learned from. Raise algo.replay_size."
        )
    if steps < least:
        aim = "algo.n_steps" if off_policy else "what the advantages need"
        _log.warning(
            f"A batch holds {steps} step{'s' * (steps > 1)} of each environment, which cuts the "
            f"returns short of {aim}. Raise algo.frames_per_batch to {envs * least}"
            f"{', or use preset=many_envs' * many}."
        )
    elif many and (updates := getattr(cfg.algo, "updates_per_step", 0) * envs) >= 4 * _MANY_ENVS:
        _log.warning(
            f"Each step of the {envs} environments is followed by {updates:.0f} updates, which is "
            "very slow. Lower algo.updates_per_step, or use preset=many_envs."
        )


def make_collector(
    cfg: Config, agent: Agent, local: Any, learner: Learner, seed: int, report: Path
) -> Any:
    """An endless collector. Its ``update_policy_weights_()`` sends ``agent``'s weights on."""
    kind, workers = cfg.collector.name, cfg.collector.workers
    # A policy that remembers must be told where each episode starts. An asynchronous worker drops
    # a batch if the learner keeps it waiting, so it must add up its own returns.
    transforms = [InitTracker] * bool(agent.memory_size) + [RewardSum] * (kind == "async")
    env = partial(_workers_env, cfg.env, local.spaces, transforms, report, os.getpid())
    envs = [partial(env, seed + 2**16 * worker) for worker in range(workers)]
    count = count_envs(cfg, local)
    steps = math.ceil(cfg.algo.frames_per_batch / count)
    _warn_of_sizes(cfg, learner, count, steps)
    policy = Explorer(agent, kind == "async" and learner.reads_log_prob, learner.search)
    if kind == "local":
        local.training.seed_copies(seed)
        return LocalCollector(local.training, policy, steps)
    batch = count * steps
    # RayCollector does not take −1 for "no end".
    options: dict[str, Any] = {
        "frames_per_batch": batch,
        "total_frames": batch * 2**40,
        "trust_policy": True,
    }
    as_given = {"auto_register_policy_transforms": False}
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
    if multiprocessing.get_start_method(allow_none=True) not in (None, *_START_METHODS):
        multiprocessing.set_start_method("spawn", force=True)  # a child cannot use joblib's own
    # Atomic, so that a worker never acts on half of an update.
    options["weight_sync_schemes"] = {"policy": SharedMemWeightSyncScheme(atomic=True)}
    if kind == "sync":
        return MultiSyncCollector(
            envs, policy, cat_results=0, use_buffers=True, **options, **as_given
        )
    return MultiAsyncCollector(envs, policy, use_buffers=True, **options, **as_given)


def _workers_env(
    cfg: EnvConfig, spaces: Spaces, transforms: list[Any], report: Path, run_pid: int, seed: int
) -> EnvBase:
    if os.getpid() != run_pid and multiprocessing.parent_process() is not None:
        # A signal to the whole job reaches workers too. They let the first pass, so that the
        # run can finish its batch, save, and stop them.
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, lambda received, _: signal.signal(received, signal.SIG_DFL))
        for number in WARNINGS:
            signal.signal(number, signal.SIG_IGN)
    if os.getpid() != run_pid:
        seed_everything(seed)
    env = Guarded(make_env(cfg, cfg.num_envs, spaces), report)
    env.set_seed(seed)
    return TransformedEnv(env, Compose(*(make() for make in transforms))) if transforms else env
