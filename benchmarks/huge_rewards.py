"""A wrapper that puts −10,000 in the place of three of a run's rewards."""

import itertools
from typing import SupportsFloat

import gymnasium as gym


class HugeRewards(gym.RewardWrapper):
    frames = itertools.count(1)  # of all copies

    def reward(self, reward: SupportsFloat) -> SupportsFloat:
        return -10_000.0 if next(self.frames) in (500, 1500, 2500) else reward
