"""A hybrid action as one ``Box``, which is how ``SACLoss`` can be given such a task."""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces


class ChoiceAsScores(gym.ActionWrapper):
    """The action's first part is a choice. Each class gets a score, and the highest is taken."""

    def __init__(self, env: gym.Env) -> None:
        super().__init__(env)
        flat = spaces.flatten_space(env.action_space)
        self.action_space = spaces.Box(flat.low, flat.high)

    def action(self, action: np.ndarray) -> Any:
        choice, parameters = self.env.action_space
        scores, rest = np.split(action, [choice.n])
        return int(scores.argmax()), spaces.unflatten(parameters, rest)
