"""Training from Python."""

import copy
import inspect
import math
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, fields
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import torch

from torchrl_wpo._errors import RunError
from torchrl_wpo._schema import maker
from torchrl_wpo._signals import Stopped
from torchrl_wpo.api.policy import Policy
from torchrl_wpo.cli.command import quiet_libraries
from torchrl_wpo.cli.composition import compose_run
from torchrl_wpo.envs.randomness import own_randomness
from torchrl_wpo.learners.base import Learner
from torchrl_wpo.runs.config import Config
from torchrl_wpo.runs.loggers import is_media
from torchrl_wpo.runs.run import open_run
from torchrl_wpo.runs.saved_run import load_learner
from torchrl_wpo.runs.scores import metrics_in
from torchrl_wpo.runs.user_objects import UserObjects


@dataclass
class Report:
    """What a callback is given.

    Attributes:
        frames: the environment steps so far.
        metrics: the row that is about to be logged. The callback may add numbers to it, and
            W&B's media, such as a ``wandb.Image``.
        policy: a copy of the policy as it is now. Its ``value`` reads the critic.
        learner: what trains it. Its ``loss`` holds the networks.
    """

    frames: int
    metrics: dict[str, Any]
    policy: Policy
    learner: Learner


@dataclass(frozen=True)
class Result:
    """What :func:`fit` returns: the values in ``result.json``, the run's folder and its policy.

    Attributes:
        metrics: every metric of the last evaluation, by its name in the log, as ``"eval/success"``.
    """

    frames: int
    eval_return: float
    eval_return_std: float
    seconds: float
    folder: Path
    policy: Policy
    optimality_gap: float | None = None
    metrics: dict[str, float] = field(default_factory=dict)


def fit(
    env: Any = None,
    *overrides: str,
    folder: str | PathLike[str] | None = None,
    callbacks: Iterable[Callable[[Report], Any]] | Callable[[Report], Any] | None = (),
    eval_env: Any = None,
    encoder: Any = None,
    actor: Any = None,
    critic: Any = None,
    loss: Any = None,
    optimizer: Any = None,
    replay: Any = None,
    **settings: Any,
) -> Result:
    """Train a policy, exactly as ``python -m torchrl_wpo.train`` does.

    Args:
        env: a value of ``env.name``, a callable that makes an environment, or one environment.
            That one is used both to train and to evaluate, and is left open.
        overrides: the command line's overrides, such as ``"algo=trpo"``.

    Keyword Args:
        folder: where the run is saved. The default is a new folder under ``outputs``.
        callbacks: each is given a :class:`Report` whenever metrics are logged. If it returns
            ``True``, the run is evaluated, saved and ended.
        eval_env: the task on which the policy is evaluated, in any form that ``env`` takes.
        encoder: your own encoder, as a module or a callable that makes one.
        actor: your own network from features to the parameters of the policy, in the same forms.
        critic: your own critic, in the same forms.
        loss: your own loss, as a class or a partial. Each of its outputs ``x`` is logged as
            ``train/x``, and is minimised if its name starts with ``loss``.
        optimizer: the class of an optimiser, or a partial of one.
        replay: an empty TorchRL replay buffer, or a callable that makes one.
        settings: further config keys, such as ``total_frames=10_000``, ``resume="runs/a"`` or
            ``algo={"gamma": 0.9}``. They take precedence over ``overrides``.

    Raises:
        RunError: for a fault that you can mend. The message names it. An error in your own
            environment or callback is raised as it is, after the run is saved.
    """
    if isinstance(env, str) and re.match(r"[+~]*[\w.]+=", env):
        env, overrides = None, (env, *overrides)
    if isinstance(env, Mapping):  # the keys of that section, as for any other
        env, settings = None, settings | {"env": env}
    listed = list(callbacks or ()) if isinstance(callbacks, Iterable | None) else [callbacks]
    for callback in listed:
        if not callable(callback):
            raise RunError(f"A callback must be callable: got {callback!r}.")
    parts = {"encoder": encoder, "actor": actor, "critic": critic, "loss": loss}
    given = UserObjects(env, eval_env, optimizer=optimizer, replay=replay, **parts)
    if given.env_name is not None:
        settings["env.name"] = given.env_name
    request = compose_run(overrides, settings, folder)
    try:
        # A caller's own random numbers go on as if nothing had been seeded.
        with own_randomness(0), torch.inference_mode(False), quiet_libraries():
            run = open_run(*request, given, partial(watcher, listed))
            result = run.train()
    except Stopped as stop:
        if stop.signal_name == "SIGINT":  # so that it also ends a loop that catches errors
            raise KeyboardInterrupt(str(stop)) from None
        raise
    # The learner itself is let go, since it holds the replay.
    critic = partial(
        load_learner, run.folder, run.cfg, run.envs.spaces, run.progress.frames, trust=True
    )
    policy = Policy(copy.deepcopy(run.learner.evaluated).cpu(), run.cfg, critic, trust=True)
    named = {x.name: result[x.name] for x in fields(Result) if x.name in result}
    return Result(**named, folder=run.folder.path, policy=policy, metrics=metrics_in(result))


def watcher(given: list[Any], cfg: Config) -> Callable[..., bool] | None:
    """What calls the config's callbacks, and then the ``given`` ones, if there are any."""
    callbacks = []
    for index, target in enumerate(cfg.callbacks):
        callback: Any = maker(f"callbacks.{index}", target)
        try:
            inspect.signature(callback).bind()
        except TypeError as error:  # a function that takes the report
            if inspect.isclass(callback.func):
                raise RunError(f"callbacks.{index} cannot be made: {error}.") from None
        except ValueError as error:
            raise RunError(f"callbacks.{index} cannot take its keywords: {error}.") from None
        else:
            callback = callback()
        if not callable(callback):
            raise RunError(f"A callback must be callable: callbacks.{index} is {callback!r}.")
        callbacks.append(callback)
    return partial(_call_back, callbacks + given, cfg) if callbacks or given else None


def _call_back(
    callbacks: list[Any], cfg: Config, frames: int, metrics: dict[str, Any], learner: Learner
) -> bool:
    """Run every callback, put what they add into ``metrics``, and say whether one said to stop."""
    policy = Policy(copy.deepcopy(learner.evaluated).cpu(), cfg, lambda: learner, trust=True)
    report, stop = Report(frames, dict(metrics), policy, learner), False
    for callback in callbacks:
        name = getattr(getattr(callback, "func", callback), "__qualname__", type(callback).__name__)
        try:
            answer = callback(report)
        except Exception as error:
            error.add_note(f"The callback {name} raised this at frame {frames}.")
            raise
        is_array = isinstance(answer, np.generic | np.ndarray | torch.Tensor)
        if is_array and math.prod(answer.shape) == 1:
            answer = answer.item()
        stop |= answer is True
        for key, value in report.metrics.items():
            try:
                metrics[str(key)] = value if is_media(value) else float(value)
            except (TypeError, ValueError, RuntimeError):
                raise RunError(
                    f"The callback {name} set the metric {key!r} to {value!r}, which is no number."
                ) from None
    return stop
