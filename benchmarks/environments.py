"""The small environments on which the benchmarks run."""

from typing import Any

import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces
from tensordict import TensorDict, TensorDictBase
from torchrl.data import Bounded, Composite, Unbounded
from torchrl.envs import (
    BatchSizeTransform,
    Compose,
    EnvBase,
    ObservationTransform,
    PendulumEnv,
    StepCounter,
    TransformedEnv,
)


class AngleOnCircle(ObservationTransform):
    """Adds the angle's cosine and sine as ``circle``, since the angle jumps at the bottom."""

    def __init__(self) -> None:
        super().__init__(in_keys=["th"], out_keys=["circle"])

    def _apply_transform(self, angle: torch.Tensor) -> torch.Tensor:
        return torch.stack([angle.cos(), angle.sin()], -1)

    def _reset(self, state: TensorDictBase, fresh: TensorDictBase) -> TensorDictBase:
        return self._call(fresh)

    def transform_observation_spec(self, spec: Composite) -> Composite:
        return spec.set("circle", Unbounded((*spec.shape, 2), device=spec.device))


def pendulums(count: int = 1024, device: str = "cpu") -> TransformedEnv:
    """TorchRL's own Pendulum, as a batch, with Gymnasium's observation and time limit."""
    batch = BatchSizeTransform(batch_size=[count])
    return TransformedEnv(
        PendulumEnv(device=device), Compose(batch, AngleOnCircle(), StepCounter(200))
    )


class Noise(EnvBase):
    """A batch of random observations and rewards, of Humanoid's sizes, in episodes of one step."""

    def __init__(self, count: int = 100, observations: int = 376, actions: int = 17) -> None:
        super().__init__(batch_size=[count])
        observation = Unbounded((count, observations))
        self.observation_spec = Composite(observation=observation, shape=[count])
        self.action_spec = Bounded(-1, 1, (count, actions))
        self.reward_spec = Unbounded((count, 1))

    def _set_seed(self, seed: int | None) -> None:
        pass  # it draws from torch's global generator

    def _reset(self, state: TensorDictBase | None) -> TensorDictBase:
        return self.observation_spec.rand()

    def _step(self, state: TensorDictBase) -> TensorDictBase:
        reward = self.reward_spec.rand()
        outcome = TensorDict(reward=reward, done=torch.ones_like(reward, dtype=torch.bool))
        return self.observation_spec.rand().update(outcome)


class DelayedCue(gym.Env):
    """Shows a cue c from U(−0.8, 0.8) once, and pays −(a − c)² for an action ``delay`` steps on.

    The observation is the cue and a clock. The best return is 0, and a policy with no memory gets
    about −0.22.
    """

    def __init__(self, delay: int = 3) -> None:
        self.observation_space = spaces.Box(-1, 1, (2,))
        self.action_space = spaces.Box(-1, 1, (1,))
        self.delay = delay

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        self.cue, self.time = self.np_random.uniform(-0.8, 0.8), 0
        return np.float32([self.cue, 0]), {}

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict]:
        self.time += 1
        ended = self.time > self.delay
        reward = -((float(action[0]) - self.cue) ** 2) if ended else 0.0
        return np.float32([0, min(self.time / self.delay, 1)]), reward, ended, False, {}
