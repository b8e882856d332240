"""One of the user's environments, behind the same two calls whichever library made it."""

from collections.abc import Sequence
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from tensordict import TensorDictBase
from torch import Tensor
from torchrl.envs import EnvBase, ParallelEnv, SerialEnv

from torchrl_wpo._errors import RunError
from torchrl_wpo.envs import gym_spaces
from torchrl_wpo.envs.actions import Action
from torchrl_wpo.envs.spaces import ObservationField
from torchrl_wpo.envs.torchrl_specs import OutcomeReader, action_keys, innermost


def as_array(value: Any, field: ObservationField) -> np.ndarray:
    if isinstance(value, Tensor):
        value = value.float() if value.dtype == torch.bfloat16 else value
        value = value.numpy(force=True)
    try:
        return np.asarray(value).reshape(field.shape)
    except ValueError:
        raise RunError(
            f"The observation {field.name!r} does not have its space's shape, {list(field.shape)}."
        ) from None


class GymAdapter:
    """A Gymnasium environment. Its ``info`` is never read."""

    def __init__(self, env: gym.Env) -> None:
        self.env = env
        self._spaces = dict(gym_spaces.walk(env.observation_space))

    def seed(self, seed: int) -> None:
        self.env.reset(seed=seed)

    def reset(self) -> Any:
        result = self.env.reset()
        if not (isinstance(result, tuple) and len(result) == 2):
            raise RunError("The environment's reset() must return (observation, info).")
        return result[0]

    def step(self, action: Action, values: Sequence[Any]) -> tuple[Any, float, bool, bool]:
        """The observation, the reward, and whether the episode terminated or was cut short.

        ``values`` has one NumPy array or number for each of ``action.arrays``.
        """
        pairs = zip(action.arrays, values, strict=True)
        result = self.env.step(
            action.nested([x if own.choices else np.array(x) for own, x in pairs])
        )
        if len(result) != 5:
            raise RunError(
                "The environment's step() must return (observation, reward, terminated, "
                "truncated, info)."
            )
        observation, reward, terminated, truncated, _ = result
        if not isinstance(reward, float):
            reward = torch.as_tensor(reward, dtype=torch.float64)
            if reward.numel() != 1:
                raise RunError(f"The reward must be one number: it has shape {list(reward.shape)}.")
        return observation, float(reward), bool(terminated), bool(truncated)

    def array(self, observation: Any, field: ObservationField) -> np.ndarray:
        value = field.pick(observation)
        if field.flattened:
            value = gym.spaces.flatten(self._spaces[field.path], value)
        return as_array(value, field)


class TorchRLAdapter:
    """A TorchRL environment with no batch of its own."""

    def __init__(self, env: EnvBase) -> None:
        self.env, self._outcome = env, OutcomeReader(env)

    def seed(self, seed: int) -> None:
        self.env.set_seed(seed)

    def reset(self) -> TensorDictBase:
        self._state = self.env.reset()
        return self._state

    def step(self, action: Action, values: Sequence[Any]) -> tuple[Any, float, bool, bool]:
        env = self.env
        for key, value in zip(action_keys(action, env), values, strict=True):
            self._state.set(key, torch.tensor(value, device=env.device))
        step = env.step(self._state)
        self._state = env.step_mdp(step)
        reward, done, terminated = self._outcome(step.get("next"))
        return step.get("next"), float(reward), bool(terminated), bool(done and not terminated)

    def array(self, observation: Any, field: ObservationField) -> np.ndarray:
        return as_array(field.pick(observation), field)


def make_adapter(env: Any) -> GymAdapter | TorchRLAdapter:
    return GymAdapter(env) if isinstance(env, gym.Env) else TorchRLAdapter(env)


def has_own_batch(env: Any) -> bool:
    return isinstance(env, EnvBase) and bool(env.batch_size)


def first_observation(env: Any, seed: int) -> Any:
    """One observation, of one copy."""
    adapter = make_adapter(env)
    adapter.seed(seed)
    observation = adapter.reset()
    return observation.reshape(-1)[0] if has_own_batch(env) else observation


def close(env: Any) -> None:
    core = innermost(env)
    if not (isinstance(core, SerialEnv | ParallelEnv) and core.is_closed):  # these would refuse
        env.close()
