"""Making a batch of environments from the config."""

import difflib
import sys
import warnings
from functools import cache, partial
from typing import Any

import gymnasium as gym
from tensordict import TensorDictBase
from torchrl.envs import DMControlEnv, EnvBase, GymWrapper, SerialEnv, Transform

from torchrl_wpo._errors import RunError, locate, require_extra
from torchrl_wpo.builders.schema import Env

MAX_EVAL_ENVS = 10
DM_CONTROL = "dm_control/"


@cache
def _warn_once(text: str) -> None:
    """MuJoCo would print its warnings about the model again for each copy."""
    warnings.warn(text, stacklevel=1)


class ActionRepeat(Transform):
    """Repeats each action and sums the rewards. ``FrameSkipTransform`` would step past the end."""

    def __init__(self, repeat: int) -> None:
        super().__init__()
        self.repeat = repeat

    def _step(self, tensordict: TensorDictBase, next_tensordict: TensorDictBase) -> TensorDictBase:
        env, reward = self.parent, next_tensordict["reward"].clone()
        for _ in range(self.repeat - 1):
            if next_tensordict["done"].any():
                break
            state = tensordict.copy().update(next_tensordict.exclude("reward"))
            next_tensordict = env.step(state)["next"]
            reward += next_tensordict["reward"]
        return next_tensordict.set("reward", reward)


def make_base_env(cfg: Env, **kwargs: Any) -> gym.Env | EnvBase:
    """One environment, as its own library makes it."""
    kwargs = {**cfg.kwargs, **kwargs}
    try:
        if cfg.factory is not None:
            env = locate("env.factory", cfg.factory)(**kwargs)
            if not isinstance(env, gym.Env | EnvBase):
                raise RunError(
                    f"env.factory must return a gymnasium.Env or an EnvBase: got {env!r}."
                )
            return env
        if cfg.name.startswith(DM_CONTROL):
            require_extra("dm_control", "dm_control", cfg.name)
            domain, _, task = cfg.name.removeprefix(DM_CONTROL).partition("-")
            _check_task(domain, task)
            return DMControlEnv(domain, task, **kwargs)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*is out of date")
            # The checker only warns, and slows every step.
            return gym.make(cfg.name, **{"disable_env_checker": True, **kwargs})
    except gym.error.DependencyNotInstalled as error:
        if "mujoco" in str(error).lower():
            require_extra("mujoco", "mujoco", cfg.title)
        raise RunError(f"{cfg.title} needs a package that is missing. {error}") from error
    except (gym.error.Error, ImportError, OSError, TypeError, ValueError) as error:
        cause = str(error).partition(" was raised from")[0]
        raise RunError(f"Cannot make {cfg.title} with {kwargs}: {cause}") from error


def make_env(cfg: Env, count: int, **kwargs: Any) -> EnvBase:
    """``count`` copies of the environment, as a batch with one dimension."""
    first = make_base_env(cfg, **kwargs)
    if isinstance(first, EnvBase) and first.batch_size:
        if first.ndim > 1 or cfg.action_repeat > 1:
            raise RunError(
                "An EnvBase with its own batch needs one dimension, and no action_repeat."
            )
        return first
    if isinstance(first, gym.Env) and "mujoco" in sys.modules:
        sys.modules["mujoco"].set_mju_user_warning(_warn_once)
    copies = [first, *(make_base_env(cfg, **kwargs) for _ in range(count - 1))]
    if isinstance(first, gym.Env):
        _check_spaces(first)
        if not isinstance(
            first.observation_space, gym.spaces.Box | gym.spaces.Dict | gym.spaces.Discrete
        ):
            copies = [
                gym.wrappers.FlattenObservation(env) for env in copies
            ]  # TorchRL cannot batch it
        if cfg.action_repeat == 1:  # a vector environment has a third of SerialEnv's overhead
            makers: Any = [partial(lambda env: env, env) for env in copies]
            vector = gym.vector.SyncVectorEnv(
                makers, autoreset_mode=gym.vector.AutoresetMode.DISABLED
            )
            return GymWrapper(vector, categorical_action_encoding=True)
        copies = [GymWrapper(env, categorical_action_encoding=True) for env in copies]
    return SerialEnv(count, [partial(_repeated, env, cfg.action_repeat) for env in copies])


def _repeated(env: EnvBase, repeat: int) -> EnvBase:
    return env if repeat == 1 else env.append_transform(ActionRepeat(repeat))


def _check_spaces(env: gym.Env) -> None:
    actions = env.action_space
    if not isinstance(actions, gym.spaces.Box | gym.spaces.Discrete):
        raise RunError(
            f"Composite actions, such as this {type(actions).__name__}, are not supported: "
            "wrap them as one Box or Discrete."
        )
    for space in (actions, env.observation_space):
        if isinstance(space, gym.spaces.Discrete) and space.start:
            raise RunError(f"{space} must start at 0: shift it with a wrapper.")


def _check_task(domain: str, task: str) -> None:
    from dm_control import suite

    if (domain, task) not in suite.ALL_TASKS:
        names = ["-".join(pair) for pair in suite.ALL_TASKS]
        nearest = difflib.get_close_matches(f"{domain}-{task}", names, 1, 0)[0]
        raise RunError(f"dm_control has no {domain}-{task}. Did you mean {DM_CONTROL}{nearest}?")


def check_step(env: gym.Env | EnvBase, cfg: Env) -> None:
    """Take one step, since an environment may accept a keyword that it then cannot use."""
    try:
        if isinstance(env, gym.Env):
            env.reset()
            env.step(env.action_space.sample())
        else:
            env.rollout(1)
    except (TypeError, ValueError) as error:
        raise RunError(f"The environment's first step fails, with {cfg.kwargs}: {error}") from error
