"""The small environments on which the benchmarks run."""

from typing import Any

import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces
from tensordict import TensorDictBase
from torchrl.data import Composite, Unbounded
from torchrl.envs import (
    BatchSizeTransform,
    Compose,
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
