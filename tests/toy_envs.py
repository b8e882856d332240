"""Environments and parts of policies, as a user would write them."""

import itertools

import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces
from tensordict import TensorDict
from tensordict.nn import NormalParamExtractor
from torchrl.data import Bounded, Composite, Unbounded
from torchrl.envs import EnvBase


class Clock(gym.Env):
    """Shows the time, pays 1 a step, and ends after ``length`` steps or a random number of them."""

    def __init__(self, length=5, truncate=False, fault=None, fault_step=0, actions="box"):
        self.length, self.truncate = length, truncate
        self.fault, self.fault_step, self.steps = fault, fault_step, 0
        self.observation_space = spaces.Box(-np.inf, np.inf, (1,), np.float64)
        self.action_space = {
            "box": spaces.Box(np.float32([-1, 2]), np.float32([3, 2.5])),
            "matrix": spaces.Box(-1, 1, (2, 3)),
            "unbounded": spaces.Box(-np.inf, np.inf, (2,)),
            "discrete": spaces.Discrete(3),
            "several": spaces.MultiDiscrete([2, 3]),
        }[actions]

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time, self.end = 0, self.length or self.np_random.integers(2, 9)
        return np.zeros(1), {}

    def step(self, action):
        assert self.action_space.contains(action), action
        assert self.time < self.end, "stepped past the end"
        self.time, self.steps = self.time + 1, self.steps + 1
        fault = self.fault if self.steps == self.fault_step else None
        observation = np.array([np.nan if fault == "observation" else self.time], float)
        reward = {"reward": np.inf, "loss": 1e30}.get(fault, 1.0)
        over = bool(self.time == self.end)
        return observation, reward, over and not self.truncate, over and self.truncate, {}


gym.register("Clock-v0", Clock)


class Numbered(Clock):
    """Shows which copy it is, the steps that this copy has taken, and the episode's time."""

    copies = itertools.count()

    def __init__(self, **options):
        super().__init__(**options)
        self.observation_space = spaces.Box(-np.inf, np.inf, (3,))
        self.number = next(self.copies)

    def observe(self):
        return np.float32([self.number, self.steps, self.time])

    def reset(self, **options):
        super().reset(**options)
        return self.observe(), {}

    def step(self, action):
        _, *outcome = super().step(action)
        return self.observe(), *outcome


class Wide(Clock):
    """A few hundred of its steps fill megabytes."""

    def __init__(self):
        super().__init__()
        self.observation_space = spaces.Box(0, 1, (5000,))

    def reset(self, **options):
        super().reset(**options)
        return self.observation_space.sample(), {}

    def step(self, action):
        return self.observation_space.sample(), *super().step(action)[1:]


class Point(EnvBase):
    """A TorchRL environment with nested observations."""

    def __init__(self):
        super().__init__()
        self.observation_spec = Composite(body=Composite(x=Unbounded((2,))), time=Unbounded((1,)))
        self.action_spec = Bounded(-2, 2, (2,))
        self.reward_spec = Unbounded((1,))

    def _reset(self, tensordict):
        return TensorDict(body={"x": torch.randn(2)}, time=torch.zeros(1))

    def _step(self, tensordict):
        x, time = tensordict["body", "x"] + tensordict["action"] / 10, tensordict["time"] + 1
        return TensorDict(body={"x": x}, time=time, reward=-x.norm()[None], done=time >= 7)

    def _set_seed(self, seed):
        pass


def head(action_dim):
    module = NormalParamExtractor()
    module.in_features = 2 * action_dim
    return module


def unfinished_head(action_dim):
    raise ValueError("their own bug")


def failing_head(action_dim):
    module = head(action_dim)
    module.register_forward_hook(lambda *arguments: unfinished_head(0))
    return module


def pair_features(observation_size, num_actions):
    table = torch.arange(observation_size * num_actions * 5.0).sin().view(observation_size, -1)
    return lambda observation: (observation @ table).unflatten(-1, (num_actions, 5))


def pendulum(unit):
    return gym.wrappers.TransformReward(gym.make("Pendulum-v1"), lambda reward: unit * reward)
