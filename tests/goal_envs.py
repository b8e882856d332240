"""A point that must reach a goal, in the form of Gymnasium-Robotics's tasks."""

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Dict


class Point(gym.Env):
    """Its observation holds its episode's number and its step. Beyond the walls, it crashes.

    ``ends`` is how it ends at its goal: ``"told"`` through ``compute_terminated``, or ``"untold"``.
    """

    episodes = 0

    def __init__(self, ends=None, length=12, radius=0.15, walls=np.inf, dense=False):
        self.ends, self.length, self.radius, self.walls, self.dense = (
            ends,
            length,
            radius,
            walls,
            dense,
        )
        pair = Box(-np.inf, np.inf, (2,), np.float64)
        self.observation_space = Dict(observation=pair, achieved_goal=pair, desired_goal=pair)
        self.action_space = Box(-0.2, 0.2, (2,), np.float32)
        if ends == "told":
            self.compute_terminated = lambda a, b, info: bool(np.linalg.norm(a - b) < radius)

    def compute_reward(self, achieved, desired, info):
        distance = np.linalg.norm(achieved - desired, axis=-1)
        return -distance if self.dense else -1.0 * (distance >= self.radius)

    def _observe(self):
        clock = np.array([self.number, self.time], float) * self.shows_clock
        return {"observation": clock, "achieved_goal": self.place.copy(), "desired_goal": self.goal}

    shows_clock = True

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        Point.episodes += 1
        self.place, self.goal = np.zeros(2), self.np_random.uniform(-0.6, 0.6, 2)
        self.number, self.time = Point.episodes, 0
        return self._observe(), {}

    def step(self, action):
        self.place, self.time = self.place + action, self.time + 1
        arrived = np.linalg.norm(self.place - self.goal) < self.radius
        terminated = bool((self.ends and arrived) or np.abs(self.place).max() > self.walls)
        reward = float(self.compute_reward(self.place, self.goal, {}))
        return self._observe(), reward, terminated, self.time == self.length, {"success": arrived}


class Plain(Point):
    shows_clock = False


class NeedsInfo(Point):
    def compute_reward(self, achieved, desired, info):
        return super().compute_reward(achieved, desired, info) - info["cost"] * (len(info) > 0)

    def step(self, action):
        self.compute_reward = lambda *_: 0.0
        try:
            return super().step(action)
        finally:
            del self.compute_reward


def record(
    env, episodes, act=lambda seen: np.clip(seen["desired_goal"] - seen["achieved_goal"], -0.2, 0.2)
):
    """The arrays of a file of demonstrations."""
    columns = {}

    def add(name, value):
        parts = (
            value.items()
            if isinstance(value, dict)
            else enumerate(value)
            if isinstance(value, tuple)
            else None
        )
        for key, part in parts or ():
            add(f"{name}/{key}", part)
        if parts is None:
            columns.setdefault(name, []).append(value)

    for seed in range(episodes):
        (seen, _), done = env.reset(seed=seed), False
        while not done:
            after, reward, terminated, truncated, _ = env.step(action := act(seen))
            step = {"observations": seen, "actions": action, "next_observations": after}
            step |= {"rewards": reward, "terminations": terminated, "truncations": truncated}
            for name, value in step.items():
                add(name, value)
            seen, done = after, terminated or truncated
    return {name: np.array(values) for name, values in columns.items()}
