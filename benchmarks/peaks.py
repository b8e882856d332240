"""A one-step task whose reward has several peaks. Its name is ``benchmarks.peaks:Peaks-v0``."""

from typing import Any

import gymnasium as gym
import numpy as np

HEIGHTS = np.array([1.0, 0.7, 0.7, 0.7])
WIDTHS = np.array([0.12, 0.25, 0.25, 0.25])


class Peaks(gym.Env):
    """Four peaks lie on a circle, which the observation turns. The highest is the narrowest."""

    observation_space = gym.spaces.Box(-1, 1, (1,))
    action_space = gym.spaces.Box(-1, 1, (2,))

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        self.turn = self.np_random.uniform(-1, 1, 1).astype(np.float32)
        return self.turn, {}

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict]:
        angles = self.turn + np.arange(4) * np.pi / 2
        distances = np.hypot(*(0.6 * np.stack([np.cos(angles), np.sin(angles)]) - action[:, None]))
        reward = HEIGHTS * np.exp(-0.5 * (distances / WIDTHS) ** 2)
        return self.turn, float(reward.max()), True, False, {}


gym.register("Peaks-v0", Peaks)
