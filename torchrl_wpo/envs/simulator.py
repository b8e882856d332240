"""A simulator that steps many copies at once through Gymnasium's two calls, whoever made it."""

import warnings
from collections.abc import Iterator, Mapping
from numbers import Integral
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv
from torch import Tensor

from torchrl_wpo._errors import RunError
from torchrl_wpo.envs import gym_spaces, masks
from torchrl_wpo.envs.spaces import ObservationField

# Gymnasium's and envpool's name for a time limit, and then Isaac Lab's and mjlab's.
_LIMITS = ("max_episode_steps", "max_episode_length")
_NO_LIMIT = 10**6  # a simulator may write a huge number for none
_LAST_OBSERVATION = ("final_obs", "final_observation")  # Gymnasium's name, and ManiSkill's


def layers(env: Any) -> Iterator[Any]:
    """The environment and all that it wraps, from the outside in."""
    while isinstance(env, gym.Wrapper | gym.vector.VectorWrapper):
        yield env
        env = env.env
    yield env
    yield getattr(env, "unwrapped", env)


def _attribute(env: Any, name: str) -> Any:
    values = (getattr(layer, name, None) for layer in layers(env))
    return next((value for value in values if value is not None), None)


def declared_limit(env: Any) -> int | None:
    """The time limit that a simulator, or a TorchRL wrapper of one, gives as an attribute."""
    config = _attribute(env, "config")
    limits = [_attribute(env, name) for name in _LIMITS]
    limits.append(config.get(_LIMITS[0]) if isinstance(config, Mapping) else None)
    limits.append(getattr(_attribute(env, "spec"), _LIMITS[0], None))
    limit = next((int(limit) for limit in limits if isinstance(limit, Integral)), 0)
    return limit if 0 < limit < _NO_LIMIT else None


def is_simulator(env: Any) -> bool:
    if isinstance(env, VectorEnv):
        return True
    count = _attribute(env, "num_envs") if isinstance(env, gym.Env) else None
    if not isinstance(count, Integral):
        return False
    boxes = [x for _, x in gym_spaces.walk(env.observation_space) if isinstance(x, spaces.Box)]
    if boxes and all(len(box.shape) > 1 and box.shape[0] == count for box in boxes):
        return True
    marks = ("is_vector_env", "single_action_space", "device")
    if int(count) < 2:
        return False
    if any(_attribute(env, name) is not None for name in marks):
        return True
    # Its spaces may be those of one copy, so only an observation can tell.
    field = next(iter(gym_spaces.observations(env)[0]), None)
    return field is not None and np.shape(field.pick(env.reset()[0])) == (count, *field.shape)


def _single_space(env: Any, kind: str, count: int) -> gym.Space:
    """One copy's space. A wrapper may have changed the batch's space and not the copy's."""
    whole, chain = getattr(env, f"{kind}_space"), list(layers(env))
    singles = [getattr(layer, f"single_{kind}_space", None) for layer in chain]
    single = next((space for space in singles if space is not None), None)
    is_stale = single is singles[-1] and whole != getattr(chain[-1], f"{kind}_space")
    return _unbatched(whole, count) if single is None or is_stale else single


def _unbatched(space: Any, count: int) -> gym.Space:
    if isinstance(space, spaces.Dict):
        return spaces.Dict([(key, _unbatched(inner, count)) for key, inner in space.items()])
    if isinstance(space, spaces.Tuple):
        return spaces.Tuple(_unbatched(inner, count) for inner in space)
    if isinstance(space, spaces.Box) and len(space.shape) > 1 and space.shape[0] == count:
        return spaces.Box(space.low[0], space.high[0], dtype=space.dtype.type)
    if isinstance(space, spaces.MultiDiscrete) and space.shape[0] == count:
        return space[0]
    return space


def holds_objects(value: Any) -> bool:
    """Whether it is Gymnasium's array with one object, or ``None``, for each copy."""
    return isinstance(value, np.ndarray) and value.dtype == object


def by_key(info: Any) -> Mapping[str, Any]:
    """A step's ``info``, which a wrapper may have turned into one dictionary for each copy."""
    if isinstance(info, Mapping):
        return info
    keys = {key for own in info or () for key in own or ()}
    return {key: np.fromiter(((own or {}).get(key) for own in info), object) for key in keys}


def gathered(value: Any, field: ObservationField) -> Any:
    """The field in every copy. At any depth, an array of objects may hold each copy's value."""
    path = field.path
    while path and not holds_objects(value):
        value, path = field.pick(value, path[:1]), path[1:]
    if not holds_objects(value):
        return value
    filler = next(own for own in value if own is not None)  # for the copies that gave none
    return np.stack([field.pick(filler if own is None else own, path) for own in value])


def one_copy(value: Any) -> Any:
    """The first copy's part of a batch of observations or masks."""
    if isinstance(value, Mapping):
        # Beside each key of an info, Gymnasium flags the copies that gave it.
        own = [key for key in value.keys() if not (str(key)[:1] == "_" and str(key)[1:] in value)]  # noqa: SIM118
        return {key: one_copy(value[key]) for key in own}
    if isinstance(value, tuple):
        return tuple(map(one_copy, value))
    return value[0] if isinstance(value, np.ndarray | Tensor | list) and len(value) else value


class Simulator(gym.Env):
    """A Gymnasium vector environment, envpool, or a ``gymnasium.Env`` that steps a batch.

    Its spaces are those of one copy, so a policy for it also plays in a single environment.

    Attributes:
        env: the simulator, as the user made it.
        num_envs: the number of its copies.
        mode: when it restarts a copy whose episode has ended.
        is_guess: whether it does not say, so that ``mode`` is Gymnasium's default or Isaac Lab's.
        is_maniskill: whether it counts each copy's steps in ``elapsed_steps``, as ManiSkill does.
        device: where its arrays are. It is ``None`` before the first reset.
    """

    def __init__(self, env: Any) -> None:
        self.env, self.num_envs = env, int(_attribute(env, "num_envs"))
        if _attribute(env, "is_async") and _attribute(env, "all_env_ids") is not None:
            raise RunError(
                "This envpool steps only some of its copies at a time: leave out its batch_size."
            )
        self.observation_space = _single_space(env, "observation", self.num_envs)
        self.action_space = _single_space(env, "action", self.num_envs)
        self.device: torch.device | None = None
        counts = _attribute(env, "elapsed_steps")
        self.is_maniskill = getattr(counts, "shape", None) == (self.num_envs,)
        declared = _attribute(env, "autoreset_mode") or env.metadata.get("autoreset_mode")
        self.is_guess = not (declared or self.is_maniskill)
        usual = AutoresetMode.SAME_STEP
        if self.is_guess and isinstance(env, VectorEnv):
            usual = AutoresetMode.NEXT_STEP
        self.mode = AutoresetMode(declared or usual)

    @property
    def unwrapped(self) -> Any:
        return self.env.unwrapped

    @property
    def time_limit(self) -> int | None:
        if isinstance(core := self.unwrapped, SyncVectorEnv):
            return gym_spaces.time_limit(core.envs[0])
        if isinstance(core, AsyncVectorEnv):
            return getattr(core.get_attr("spec")[0], _LIMITS[0], None)
        return declared_limit(self.env)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, Any]:
        if seed is not None:
            copies = self.unwrapped.envs if isinstance(self.unwrapped, SyncVectorEnv) else ()
            for index, env in enumerate(copies or [self.env]):
                gym_spaces.seed_spaces(env, seed + index)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "EnvPool seeds are fixed")
            observation, info = gym_spaces.checked_reset(self.env.reset(seed=seed))
        first = observation
        while isinstance(first, Mapping | tuple):
            first = next(iter(first.values() if isinstance(first, Mapping) else first))
        self._takes_tensors = isinstance(first, Tensor)
        self.device = first.device if self._takes_tensors else torch.device("cpu")
        return observation, by_key(info)

    def as_action(self, array: Tensor) -> Any:
        """A copy of the array, as a tensor or in NumPy, like the observations."""
        return array.clone() if self._takes_tensors else array.numpy().copy()

    def step(self, action: Any) -> Any:
        *outcome, info = gym_spaces.checked_step(self.env.step(action))
        info = by_key(info)
        if self.is_guess and any(name in info for name in _LAST_OBSERVATION):
            self.mode = AutoresetMode.SAME_STEP
        return (*outcome, info)

    def last_observation(self, info: Mapping[str, Any]) -> Any:
        """That of the episodes which a step has ended and restarted, or ``None``."""
        if any(isinstance(layer, gym.ObservationWrapper) for layer in layers(self.env)):
            return None  # such a wrapper changes only the observation that is returned
        return next((info[name] for name in _LAST_OBSERVATION if name in info), None)

    def awaiting_reset(self, done: Tensor) -> Tensor | None:
        """Those of the ``done`` copies that it will not restart itself, if there are any."""
        if self.is_maniskill and self.mode is AutoresetMode.SAME_STEP:
            done = done & (
                torch.as_tensor(_attribute(self.env, "elapsed_steps")).to(done.device) > 0
            )
        elif self.mode is not AutoresetMode.DISABLED:
            return None
        return done if done.any() else None

    def reset_some(self, which: Tensor) -> tuple[Any, Any]:
        if self.is_maniskill:
            options = {"env_idx": which.nonzero().flatten()}
        else:
            options = {"reset_mask": self.as_action(which)}
        observation, info = self.env.reset(options=options)
        return observation, by_key(info)

    def given_mask(self, source: str, info: Any) -> Any:
        """Every copy's mask, from ``"info"`` or from the ``"method"``, or ``None``."""
        if source == "info":
            return masks.in_info(by_key(info.tolist()) if holds_objects(info) else info)
        if (method := _attribute(self.env, masks.METHOD)) is not None:
            return method() if callable(method) else method
        core = self.unwrapped
        has_copies = isinstance(core, SyncVectorEnv | AsyncVectorEnv)
        if has_copies and core.call("has_wrapper_attr", masks.METHOD)[0]:
            return np.fromiter(core.call(masks.METHOD), object)
        return None

    def render(self) -> Any:
        frames = self.env.render()
        return frames.numpy(force=True) if isinstance(frames, Tensor) else frames

    def close(self) -> None:
        self.env.close()
