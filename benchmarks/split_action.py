"""Pendulum's torque as a hybrid action: a discrete direction and a continuous strength."""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces


class SplitAction(gym.ActionWrapper):
    def __init__(self, env: gym.Env) -> None:
        super().__init__(env)
        strength = spaces.Box(0, 2, (1,))
        self.action_space = spaces.Dict(direction=spaces.Discrete(2), strength=strength)

    def action(self, action: dict[str, Any]) -> np.ndarray:
        return np.float32((2 * action["direction"] - 1) * action["strength"])
