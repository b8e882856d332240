"""Building the collector that a config asks for."""

import logging
import math
import multiprocessing.util
import os
import pkgutil
import signal
from contextlib import ExitStack, nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec
from torchrl.envs import EnvBase

from torchrl_wpo._errors import RunError, require_extra
from torchrl_wpo._signals import WARNINGS
from torchrl_wpo.collectors.collector import TransitionCollector
from torchrl_wpo.collectors.regression import ExactCollector, RegressionCollector, UnbiasedCollector
from torchrl_wpo.collectors.workers import AsyncWorkers, SyncWorkers, WorkerCollector
from torchrl_wpo.envs.adapters import has_own_batch
from torchrl_wpo.envs.finite_mdp import FiniteMDP
from torchrl_wpo.envs.layout import HOST
from torchrl_wpo.envs.randomness import seed_everything
from torchrl_wpo.envs.spaces import Spaces
from torchrl_wpo.envs.statistics import Statistics, frozen, write_statistics
from torchrl_wpo.learners.base import Learner
from torchrl_wpo.record.checkpoints import RandomState
from torchrl_wpo.runs.config import Config, EnvConfig
from torchrl_wpo.runs.tasks import core_of, is_given, make_batch

_log = logging.getLogger(__name__)
_MANY_ENVS, _LEAST_HORIZON = 64, 16
_START_METHODS = ("fork", "forkserver", "spawn")


class SavedCollector(NamedTuple):
    """The wrappers' statistics and the workers' random states, from which a collector goes on."""

    statistics: Statistics
    generators: list[dict[str, Any]]


def check_collector(cfg: Config) -> None:
    if cfg.collector.name != "local" and is_given(cfg.env):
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
    least = getattr(cfg.algo, "n_steps", _LEAST_HORIZON if envs >= _MANY_ENVS else 1)
    if envs * steps > getattr(cfg.algo, "replay_size", math.inf):
        _log.warning(
            f"A batch of {envs * steps:,} steps does not fit in the replay, so some environments "
            "are never learned from. Raise algo.replay_size."
        )
    if steps < least:
        aim = "algo.n_steps" if learner.is_off_policy else "what the advantages need"
        _log.warning(
            f"A batch holds only {steps} of each environment's steps, which cuts the returns "
            f"short of {aim}. Raise algo.frames_per_batch to {envs * least}, or set it to auto."
        )


def regression_collector(
    cfg: Config, local: Any, learner: Learner, mdp: FiniteMDP | None
) -> RegressionCollector:
    """For a run that has no critic. It holds the agent itself, and plays no whole episodes."""
    if cfg.collector.name != "local" or cfg.env.action_repeat > 1 or cfg.algo.gamma == 1:
        raise RunError(
            "algo.exact=true and algo.sampler=paper need collector=local, env.action_repeat=1 "
            "and algo.gamma below 1."
        )
    if local.evaluator is None:
        raise RunError(
            "eval.episodes=0 takes the result from the training episodes, and algo.exact=true "
            "and algo.sampler=paper play none."
        )
    if mdp is not None and learner.recipe.exact:
        return ExactCollector(mdp, learner.acting)
    if has_own_batch(local.first) or not isinstance(local.first, gym.Env):
        # It steps on past a time limit, and its copies wait for one another.
        raise RunError("algo.sampler=paper needs a Gymnasium environment with no batch of its own.")
    advantage = cfg.algo.name != "q_npg"
    return UnbiasedCollector(local.training, learner.acting, cfg.algo.gamma, advantage=advantage)


def make_collector(
    cfg: Config,
    local: Any,
    learner: Learner,
    seed: int,
    report: Path,
    saved: SavedCollector,
) -> Any:
    """An endless collector. Its ``update_policy_weights_()`` sends the learner's weights on.

    ``local`` is the run's ``RunEnvs``. A worker writes the traceback of a failure to ``report``.
    """
    kind, count = cfg.collector.name, count_envs(cfg, local)
    # A batch of one step might hold nothing but restarts.
    steps = max(
        math.ceil(cfg.algo.frames_per_batch / count), 2 if local.layout.has_idle_steps else 1
    )
    _warn_of_sizes(cfg, learner, count, steps)
    policy, batch = learner.policy, count * steps
    if kind == "local":
        # Told the device, TorchRL casts nothing. For a GPU, it would copy the search's flags there.
        device = HOST if local.training.device == HOST else None
        write_statistics(local.training, saved.statistics)
        # The saved statistics have counted the observations from which the episodes start.
        with frozen(local.training) if saved.statistics else nullcontext():
            local.training.set_seed(seed)
            return TransitionCollector(
                local.training,
                policy,
                frames_per_batch=batch,
                policy_device=device,
                env_device=device,
            )

    env = partial(_workers_env, cfg.env, local.spaces, _registration(local.first), os.getpid())
    envs = [
        partial(env, saved, worker, seed + 2**16 * worker)
        for worker in range(cfg.collector.workers)
    ]
    # RayCollector does not take −1 for "no end".
    options = {"frames_per_batch": batch, "total_frames": batch * 2**40, "trust_policy": True}
    if kind == "ray":
        from torchrl.collectors.distributed import RayCollector

        collector = RayCollector(
            envs,
            policy,
            sync=True,
            collector_class=WorkerCollector,
            ray_init_config=dict(cfg.collector.ray_init),
            remote_configs={"num_cpus": cfg.collector.cpus_per_worker, "num_gpus": 0},
            **options,
        )
        collector.update_policy_weights_()
        return collector
    if multiprocessing.get_start_method(allow_none=True) not in (None, *_START_METHODS):
        multiprocessing.set_start_method("spawn", force=True)  # a child cannot use joblib's own
    workers = SyncWorkers if kind == "sync" else AsyncWorkers
    return workers(envs, policy, report=report, **options)


def _registration(env: Any) -> EnvSpec | None:
    """How Gymnasium makes the task. A worker lacks what a script registers under its guard."""
    spec = gym.registry.get(getattr(getattr(core_of(env), "spec", None), "id", ""))
    if spec is not None and str(spec.entry_point).startswith("__main__:"):
        return replace(spec, entry_point=pkgutil.resolve_name(str(spec.entry_point)))
    return spec


def _workers_env(
    cfg: EnvConfig,
    spaces: Spaces,
    spec: EnvSpec | None,
    run_pid: int,
    saved: SavedCollector,
    worker: int,
    seed: int,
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
    if spec is not None and ":" not in cfg.name:  # else importing that module registers it
        gym.registry.setdefault(spec.id, spec)
    opened = ExitStack()
    env = make_batch(cfg, cfg.num_envs, spaces, opened)
    multiprocessing.util.Finalize(None, opened.close, exitpriority=0)  # as the worker exits
    env.set_seed(seed)
    write_statistics(env, saved.statistics, worker)
    if os.getpid() != run_pid and worker < len(saved.generators):
        RandomState().load_state_dict(dict(saved.generators[worker]))
    return env
