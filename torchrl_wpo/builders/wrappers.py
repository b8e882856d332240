"""Applying ``env.wrappers``."""

import inspect
import logging
from functools import partial
from typing import Any

import gymnasium as gym
from torchrl.envs import EnvBase, GymWrapper, Transform, TransformedEnv, VecNorm, VecNormV2

from torchrl_wpo._errors import RunError, raised_by_user
from torchrl_wpo.config.targets import maker

_log = logging.getLogger(__name__)
_STATEFUL = (gym.wrappers.NormalizeObservation, gym.wrappers.NormalizeReward, VecNorm, VecNormV2)


def wrapped(env: Any, targets: list[dict[str, Any]], *, warn: bool) -> Any:
    """``env`` inside each wrapper or transform, of which the first is the innermost."""
    for index, target in enumerate(targets):
        key = f"env.wrappers.{index}"
        make: Any = maker(key, target)
        name = f"{key}={target['_target_']}"
        if warn and make.func in _STATEFUL:
            _log.warning(
                f"{name} keeps statistics in each copy of the environment, and they are not saved, "
                "so the trained policy will meet other values. The trainer does that job itself."
            )
        try:
            env = _wrap(env, make, name)
        except (AssertionError, TypeError, ValueError, KeyError, gym.error.Error) as error:
            if raised_by_user(error):
                raise
            raise RunError(f"{name} cannot be applied: {error!r}") from error
    return env


def _wrap(env: Any, make: partial, name: str) -> Any:
    kind = make.func if inspect.isclass(make.func) else object
    if issubclass(kind, Transform):
        if isinstance(env, gym.Env):
            env = GymWrapper(env, categorical_action_encoding=True)
        return TransformedEnv(env, make())
    if issubclass(kind, gym.Wrapper):
        if not isinstance(env, gym.Env):
            raise RunError(f"{name} needs a Gymnasium environment, before any TorchRL transform.")
        # A config has only lists, and Gymnasium's wrappers insist on tuples for shapes.
        make = partial(make, **{k: tuple(x) for k, x in make.keywords.items() if type(x) is list})
    env = make(env)
    if not isinstance(env, gym.Env | EnvBase):
        raise RunError(f"{name} must take an environment and return one: got {env!r}.")
    return env
