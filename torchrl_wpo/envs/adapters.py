"""One of the user's environments, behind the same two calls whichever library made it."""

from collections.abc import Sequence
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from tensordict import TensorDictBase
from torch import Tensor
from torchrl.envs import EnvBase, GymWrapper, ParallelEnv, SerialEnv

from torchrl_wpo import _private
from torchrl_wpo._errors import RunError
from torchrl_wpo.envs import gym_spaces, masks, torchrl_specs
from torchrl_wpo.envs.info import infos_in
from torchrl_wpo.envs.simulator import Simulator, one_copy
from torchrl_wpo.envs.spaces import MASK, Action, ObservationField
from torchrl_wpo.envs.task_reward import listening
from torchrl_wpo.envs.torchrl_specs import OutcomeReader, action_keys, innermost

_MASK_SOURCES = ("info", "method")


def as_array(value: Any, field: ObservationField) -> np.ndarray:
    if isinstance(value, Tensor):
        value = value.float() if value.dtype == torch.bfloat16 else value
        value = value.numpy(force=True)
    try:
        return np.asarray(value).reshape(field.shape)
    except ValueError:
        raise RunError(
            f"The observation {field.name!r} does not have its space's shape, {list(field.shape)}. "
            "An environment that steps a batch must give its size as num_envs."
        ) from None


def exactly(value: np.ndarray, field: ObservationField) -> np.ndarray:
    """``value`` in the field's type. One of whole numbers must hold it with no loss."""
    if value.dtype == field.dtype:
        return value
    with np.errstate(invalid="ignore"):
        held = value.astype(field.dtype)
    if held.dtype.kind in "iu" and (held != value).any():
        raise field.changed()
    return held


def _given_mask(env: gym.Env, info: Any, source: str) -> Any:
    """The latest mask from ``"info"`` or from the ``"method"``, or ``None``."""
    if source == "info":
        return masks.in_info(info)
    method = env.get_wrapper_attr(masks.METHOD) if env.has_wrapper_attr(masks.METHOD) else None
    return method() if callable(method) else method


def _mask_array(mask: Any, field: ObservationField, ended: bool) -> np.ndarray:
    if mask is None and ended:
        return np.ones(field.shape, field.dtype)
    return as_array(field.pick({MASK: mask}), field)


class _KeepsInfo(gym.Wrapper):
    """Holds the latest ``info``, which TorchRL's wrapper drops, and any seed for the next reset."""

    info: Any = None
    next_seed: int | None = None

    def reset(self, **options: Any) -> Any:
        if self.next_seed is not None:
            options["seed"], self.next_seed = self.next_seed, None
        observation, self.info = self.env.reset(**options)
        return observation, self.info

    def step(self, action: Any) -> Any:
        *outcome, self.info = self.env.step(action)
        return (*outcome, self.info)


class GymAdapter:
    """A Gymnasium environment.

    Attributes:
        infos: where the latest step has put numbers that are no observations.
    """

    is_gymnasium = True

    def __init__(self, env: gym.Env) -> None:
        self.env = env
        self._spaces = dict(gym_spaces.walk(env.observation_space))
        self._seeding: dict[str, Any] = {}
        self.infos: list[Any] = []

    def seed(self, seed: int) -> None:
        gym_spaces.seed_spaces(self.env, seed)
        self.env.reset(seed=seed)

    def seed_next_reset(self, seed: int) -> None:
        """The next episode is that of ``reset(seed=seed)``. After :meth:`seed` it is the second."""
        gym_spaces.seed_spaces(self.env, seed)
        self._seeding = {"seed": seed}

    def reset(self) -> Any:
        seeding, self._seeding = self._seeding, {}
        observation, self._info = gym_spaces.checked_reset(self.env.reset(**seeding))
        self._ended = False
        return observation

    def given_mask(self, source: str) -> Any:
        return _given_mask(self.env, self._info, source)

    def step(self, action: Action, values: Sequence[Any]) -> tuple[Any, float, bool, bool]:
        """The observation, the reward, and whether the episode terminated or was cut short.

        ``values`` has one NumPy array or number for each of ``action.arrays``.
        """
        pairs = zip(action.arrays, values, strict=True)
        result = self.env.step(
            action.nested([x if own.choices else np.array(x) for own, x in pairs])
        )
        observation, reward, terminated, truncated, self._info = gym_spaces.checked_step(result)
        if not isinstance(reward, float):
            reward = torch.as_tensor(reward, dtype=torch.float64)
            if reward.numel() != 1:
                raise RunError(f"The reward must be one number: it has shape {list(reward.shape)}.")
        self._ended, self.infos = terminated or truncated, [self._info]
        return observation, float(reward), bool(terminated), bool(truncated)

    def array(self, observation: Any, field: ObservationField) -> np.ndarray:
        if field.source:
            return _mask_array(self.given_mask(field.source), field, self._ended)
        value = field.pick(observation)
        if field.flattened:
            value = gym.spaces.flatten(self._spaces[field.path], value)
        return as_array(value, field)


class TorchRLAdapter:
    """A TorchRL environment with no batch of its own."""

    def __init__(self, env: EnvBase) -> None:
        self.env, self._outcome = env, OutcomeReader(env)
        self._resets_itself = torchrl_specs.loses_last_observation(env)
        self._has_restarted = self._ended = False
        self._inner, core = None, innermost(env)
        if (
            isinstance(core, GymWrapper)
            and not env.batch_size
            and isinstance(core.unwrapped, gym.Env)
        ):
            self._inner = _private.with_wrapper(
                core, lambda inner: inner if isinstance(inner, _KeepsInfo) else _KeepsInfo(inner)
            )
        self.is_gymnasium = self._inner is not None
        self.infos: list[Any] = []

    def given_mask(self, source: str) -> Any:
        return self._inner and _given_mask(self._inner, self._inner.info, source)

    def seed(self, seed: int) -> None:
        if self._inner is not None:
            gym_spaces.seed_spaces(self._inner, seed)
        self.env.set_seed(seed)
        self._has_restarted = False

    def seed_next_reset(self, seed: int) -> None:
        self.seed(seed)
        if self._inner is not None:
            gym_spaces.seed_spaces(self._inner, seed)
            self._inner.next_seed = seed

    def reset(self) -> TensorDictBase:
        if not self._has_restarted:
            self._state = self.env.reset()
        self._has_restarted = self._ended = False
        return self._state

    def step(self, action: Action, values: Sequence[Any]) -> tuple[Any, float, bool, bool]:
        env, before = self.env, self._state
        for key, value in zip(action_keys(action, env), values, strict=True):
            before.set(key, torch.tensor(value, device=env.device))
        if self._resets_itself:
            before = before.clone()
            # Fillers will take the place of an episode's last values.
            with listening(innermost(env), _private.STEP, lambda x: self._keep_infos(x.clone())):
                step, self._state = env.step_and_maybe_reset(self._state)
        else:
            step = env.step(before)
            self._state = env.step_mdp(step)
            self._keep_infos(step.get("next"))
        reward, done, terminated = self._outcome(step.get("next"))
        self._ended = bool(done)
        self._has_restarted = self._resets_itself and self._ended
        latest = before if self._has_restarted else step.get("next")
        return latest, float(reward), bool(terminated), bool(done and not terminated)

    def _keep_infos(self, after: TensorDictBase) -> None:
        self.infos = [self._inner and self._inner.info, *infos_in(after)]

    def array(self, observation: Any, field: ObservationField) -> np.ndarray:
        if field.source:
            return _mask_array(self.given_mask(field.source), field, self._ended)
        return as_array(field.pick(observation), field)


def make_adapter(env: Any) -> GymAdapter | TorchRLAdapter:
    return GymAdapter(env) if isinstance(env, gym.Env) else TorchRLAdapter(env)


def has_own_batch(env: Any) -> bool:
    return isinstance(env, Simulator) or (isinstance(env, EnvBase) and bool(env.batch_size))


def first_observation(env: Any, seed: int) -> tuple[Any, list[ObservationField]]:
    """One observation of one copy, and the fields of any mask that comes beside it."""
    if isinstance(env, Simulator):
        observation, info = env.reset(seed=seed)
        observation = one_copy(observation)
        given = {source: one_copy(env.given_mask(source, info)) for source in _MASK_SOURCES}
    else:
        adapter = make_adapter(env)
        adapter.seed(seed)
        observation = adapter.reset()
        if has_own_batch(env):
            return observation.reshape(-1)[0], []
        given = {source: adapter.given_mask(source) for source in _MASK_SOURCES}
    found = (masks.given_fields(mask, source) for source, mask in given.items())
    return observation, next(filter(None, found), [])


def close(env: Any) -> None:
    core = innermost(env)
    if not (isinstance(core, SerialEnv | ParallelEnv) and core.is_closed):  # these would refuse
        env.close()
