"""Making one environment, or a batch of copies, from the config."""

import copy
import difflib
import inspect
import sys
import warnings
from contextlib import ExitStack
from functools import cache, partial
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import VectorEnv, VectorWrapper
from torchrl.envs import (
    DMControlEnv,
    EnvBase,
    GymWrapper,
    Transform,
    TransformedEnv,
)

from torchrl_wpo._errors import RunError, locate, raised_by_user, require_extra
from torchrl_wpo._schema import maker
from torchrl_wpo.envs import FiniteMDPEnv, adapters, task_reward
from torchrl_wpo.envs.kinds import adopted, core_of, is_environment, what_to_pass
from torchrl_wpo.envs.pixels import Rendered
from torchrl_wpo.envs.serial import SerialEnvs
from torchrl_wpo.envs.simulator import Simulator, is_simulator
from torchrl_wpo.envs.spaces import Spaces
from torchrl_wpo.envs.vector import VectorEnvs
from torchrl_wpo.runs.config import EnvConfig

DM_CONTROL = "dm_control/"
_PIXELS = 84


@cache
def _warn_once(text: str) -> None:
    """MuJoCo would print its warnings about the model again for each copy."""
    warnings.warn(text, stacklevel=1)


def is_given(cfg: EnvConfig) -> bool:
    """Whether the user gave the one environment itself, and not a way to make it."""
    return is_environment(cfg.objects.get("env"))


def is_dm_control(cfg: EnvConfig) -> bool:
    return not (cfg.factory or cfg.from_python or cfg.objects) and cfg.name.startswith(DM_CONTROL)


def make_base_env(cfg: EnvConfig, **kwargs: Any) -> gym.Env | EnvBase:
    """One environment, with its wrappers."""
    if cfg.pixels and not is_dm_control(cfg):
        raise RunError(
            "env.pixels renders dm_control tasks. For a Gymnasium one, set "
            "+env.kwargs.render_mode=rgb_array and add AddRenderObservation to env.wrappers."
        )
    kwargs = {**cfg.kwargs, **kwargs}
    try:
        env = _make(cfg, copy.deepcopy(kwargs))  # a task may change what it is given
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
    if cfg.pixels:
        side = _PIXELS if cfg.pixels is True else cfg.pixels
        env = TransformedEnv(env, Rendered(side, cfg.action_repeat))
    with ExitStack() as on_failure:
        if not is_given(cfg):
            on_failure.callback(adapters.close, env)
        if cfg.wrappers:
            task, reward = task_reward.before_wrapping(env)
            env = adopted(wrapped(task, cfg.wrappers))
            task_reward.attach(env, reward)
        else:
            env = adopted(env)
        on_failure.pop_all()
    return env


def _make(cfg: EnvConfig, kwargs: dict[str, Any]) -> Any:
    if is_given(cfg):
        if kwargs:
            raise RunError(f"{cfg.title} is already made, so it cannot take {kwargs}.")
        return cfg.objects["env"]
    if cfg.from_python and "env" not in cfg.objects:
        raise RunError(
            f"This run's environment, {cfg.title}, came from Python, and no config can name it. "
            "Pass it again: fit(env, resume=FOLDER) goes on, and load(FOLDER).evaluate(env) "
            "evaluates."
        )
    if "env" in cfg.objects or cfg.factory is not None:
        make = cfg.objects["env"] if cfg.objects else locate("env.factory", str(cfg.factory))
        env = make(**kwargs)
        if not is_environment(env):
            source = cfg.title if "env" in cfg.objects else "env.factory"
            raise RunError(f"{source} must return an environment. {what_to_pass(env)}")
        return env
    if cfg.name.endswith(".npz"):
        with np.load(cfg.name) as arrays:
            return FiniteMDPEnv(**arrays, **kwargs)
    if cfg.name.startswith(DM_CONTROL):
        require_extra("dm_control", "dm-control", cfg.name)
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


def make_another(cfg: EnvConfig, others: list[Any], **kwargs: Any) -> Any:
    """An environment that is none of ``others``, since stepping one would step the other."""
    env = make_base_env(cfg, **kwargs)
    if any(core_of(env) is core_of(other) for other in others):
        raise RunError(f"{cfg.title} gives the same environment each time that it is called.")
    return env


def as_batch(cfg: EnvConfig, envs: list[Any], spaces: Spaces) -> EnvBase:
    """The copies as one batched environment. A batched ``EnvBase`` stays as it is."""
    if not adapters.has_own_batch(envs[0]):
        return SerialEnvs(envs, spaces, cfg.action_repeat)
    if cfg.action_repeat > 1:
        raise RunError(
            "A simulator with a batch of its own needs env.action_repeat=1, since its copies "
            "cannot wait for one another. Repeat the action inside it."
        )
    return VectorEnvs(envs[0], spaces) if isinstance(envs[0], Simulator) else envs[0]


def make_batch(
    cfg: EnvConfig, count: int, spaces: Spaces, opened: ExitStack, **kwargs: Any
) -> EnvBase:
    """``count`` copies, or one environment that has a batch of its own. ``opened`` closes them."""
    envs: list[Any] = []
    while not envs or (len(envs) < count and not adapters.has_own_batch(envs[0])):
        envs.append(make_another(cfg, envs, **kwargs))
        opened.callback(adapters.close, envs[-1])
    return as_batch(cfg, envs, spaces)


def wrapped(env: Any, targets: list[dict[str, Any]]) -> Any:
    """``env`` inside each wrapper or transform, of which the first is the innermost."""
    for index, target in enumerate(targets):
        key = f"env.wrappers.{index}"
        make: Any = maker(key, target)
        name = f"{key}={target['_target_']}"
        try:
            env = _wrap(env, make, name)
        except (AssertionError, TypeError, ValueError, KeyError, gym.error.Error) as error:
            if raised_by_user(error):
                raise
            raise RunError(f"{name} cannot be applied: {error!r}") from error
    return env


def _wrap(env: Any, make: partial, name: str) -> Any:
    kind = make.func if inspect.isclass(make.func) else object
    if issubclass(kind, Transform) and is_simulator(env):
        raise RunError(f"{name} needs a TorchRL environment: use gymnasium.wrappers.vector.")
    if issubclass(kind, Transform):
        if isinstance(env, gym.Env):
            env = GymWrapper(env, categorical_action_encoding=True)
        return TransformedEnv(env, make(), auto_unwrap=True)
    if issubclass(kind, gym.Wrapper) and isinstance(env, VectorEnv):
        raise RunError(f"{name} needs a single environment: use gymnasium.wrappers.vector.")
    if issubclass(kind, gym.Wrapper) and not isinstance(env, gym.Env):
        raise RunError(f"{name} needs a Gymnasium environment, before any TorchRL transform.")
    if issubclass(kind, gym.Wrapper | VectorWrapper):
        # A config has only lists, and Gymnasium's wrappers insist on tuples for shapes.
        make = partial(make, **{k: tuple(x) for k, x in make.keywords.items() if type(x) is list})
    env = make(env)
    if not is_environment(env):
        raise RunError(f"{name} must take an environment and return one: got {env!r}.")
    return env
