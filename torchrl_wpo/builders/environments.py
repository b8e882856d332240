"""Making one environment, or a batch of copies, from the config."""

import difflib
import sys
import warnings
from contextlib import ExitStack
from functools import cache
from typing import Any

import gymnasium as gym
import numpy as np
from torchrl.envs import DMControlEnv, EnvBase

from torchrl_wpo._errors import RunError, locate, raised_by_user, require_extra
from torchrl_wpo.builders.schema import Env
from torchrl_wpo.envs import FiniteMDPEnv, lanes, torchrl_specs
from torchrl_wpo.envs.batch import Batch, Copies, OwnBatch
from torchrl_wpo.envs.spaces import Spaces
from torchrl_wpo.envs.survey import survey

DM_CONTROL = "dm_control/"


@cache
def _warn_once(text: str) -> None:
    """MuJoCo would print its warnings about the model again for each copy."""
    warnings.warn(text, stacklevel=1)


def make_base_env(cfg: Env, **kwargs: Any) -> gym.Env | EnvBase:
    """One environment, as its own library makes it."""
    kwargs = {**cfg.kwargs, **kwargs}
    try:
        env = _make(cfg, kwargs)
    except gym.error.DependencyNotInstalled as error:
        if "mujoco" in str(error).lower():
            require_extra("mujoco", "mujoco", cfg.title)
        raise RunError(f"{cfg.title} needs a package that is missing. {error}") from error
    except (gym.error.Error, ImportError, OSError, TypeError, ValueError) as error:
        if raised_by_user(error):
            raise
        cause = str(error).partition(" was raised from")[0]
        raise RunError(f"Cannot make {cfg.title} with {kwargs}: {cause}") from error
    if isinstance(env, gym.Env) and "mujoco" in sys.modules:
        sys.modules["mujoco"].set_mju_user_warning(_warn_once)
    return env


def _make(cfg: Env, kwargs: dict[str, Any]) -> gym.Env | EnvBase:
    if cfg.factory is not None:
        env = locate("env.factory", cfg.factory)(**kwargs)
        if not isinstance(env, gym.Env | EnvBase):
            raise RunError(f"env.factory must return a gymnasium.Env or an EnvBase: got {env!r}.")
        return env
    if cfg.name.endswith(".npz"):
        with np.load(cfg.name) as arrays:
            return FiniteMDPEnv(**arrays, **kwargs)
    if cfg.name.startswith(DM_CONTROL):
        require_extra("dm_control", "dm_control", cfg.name)
        domain, _, task = cfg.name.removeprefix(DM_CONTROL).partition("-")
        _check_task(domain, task)
        return DMControlEnv(domain, task, **kwargs)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*is out of date")
        # The checker only warns, and slows every step.
        return gym.make(cfg.name, **{"disable_env_checker": True, **kwargs})


def _check_task(domain: str, task: str) -> None:
    from dm_control import suite

    if (domain, task) not in suite.ALL_TASKS:
        names = ["-".join(pair) for pair in suite.ALL_TASKS]
        nearest = difflib.get_close_matches(f"{domain}-{task}", names, 1, 0)[0]
        raise RunError(f"dm_control has no {domain}-{task}. Did you mean {DM_CONTROL}{nearest}?")


def _core(env: Any) -> Any:
    env = torchrl_specs.innermost(env)
    return getattr(env, "unwrapped", env)


def make_another(cfg: Env, others: list[Any], **kwargs: Any) -> Any:
    """An environment that is none of ``others``, since stepping one would step the other."""
    env = make_base_env(cfg, **kwargs)
    if any(_core(env) is _core(other) for other in others):
        raise RunError(f"{cfg.title} gives the same environment each time that it is called.")
    return env


def as_batch(cfg: Env, envs: list[Any], spaces: Spaces) -> Batch:
    if not lanes.has_own_batch(envs[0]):
        return Copies(envs, spaces, cfg.action_repeat)
    if cfg.action_repeat > 1:
        raise RunError("An EnvBase with a batch of its own needs env.action_repeat=1.")
    return OwnBatch(envs[0], spaces)


def make_env(cfg: Env, count: int, spaces: Spaces | None = None, **kwargs: Any) -> Batch:
    """``count`` copies of the environment, or one that has a batch of its own."""
    envs: list[Any] = []
    with ExitStack() as opened:
        while not envs or (len(envs) < count and not lanes.has_own_batch(envs[0])):
            envs.append(make_another(cfg, envs, **kwargs))
            opened.callback(lanes.close, envs[-1])
        batch = as_batch(cfg, envs, spaces or survey(envs[0], normalize=False, seed=0))
        opened.pop_all()
    return batch
