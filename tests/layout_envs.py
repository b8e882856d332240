"""The environments of the stored runs that pin each way in which observations were laid out.

Their reward depends on the action, so a return repeats only if layout and action map both do.
"""

import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces
from tensordict import TensorDict
from torchrl.data import Binary, Bounded, Categorical, Composite, Unbounded
from torchrl.envs import Compose, EnvBase, InitTracker, RewardSum, StepCounter, TransformedEnv


def _space(kind):
    box, several = spaces.Box(-1, 3, (2,), np.float64), spaces.MultiDiscrete([2, 4])
    inner = spaces.Dict(y=box, x=spaces.Discrete(3))
    return {
        "dict": spaces.Dict(
            state=box, p=spaces.Box(0, 1, ()), z=inner, m=several, bits=spaces.MultiBinary(2)
        ),
        "indices": spaces.Dict(
            m=several, bits=spaces.MultiBinary(2), t=spaces.Tuple([spaces.Discrete(3)] * 2)
        ),
        "tuple": spaces.Tuple([spaces.Discrete(3, start=2), inner, several, spaces.Text(2)]),
        "several": several,
    }[kind]


class Sampled(gym.Env):
    def __init__(self, kind, low=-2.0, high=2.0):
        self.observation_space = _space(kind)
        self.action_space = spaces.Box(np.float32([low, -1]), np.float32([high, 1]))

    def reset(self, *, seed=None, options=None):
        if seed is not None:
            self.observation_space.seed(seed)
        self.time = 0
        return self.observation_space.sample(), {}

    def step(self, action):
        self.time += 1
        reward = 1000 * float(np.sin(action).sum())
        return self.observation_space.sample(), reward, self.time == 6, False, {}


class Masked(EnvBase):
    def __init__(self):
        super().__init__()
        self.observation_spec = Composite(x=Unbounded((2,)), action_mask=Binary(3, dtype=bool))
        self.action_spec, self.reward_spec = Categorical(3), Unbounded((1,))

    def _reset(self, tensordict):
        x = torch.randn(2, generator=self.generator)
        return TensorDict(x=x, action_mask=torch.tensor([True, False, False]))

    def _step(self, tensordict):
        reward = tensordict["action"].float().sum()[None]
        return self._reset(None).update({"reward": reward, "done": torch.tensor([False])})

    def _set_seed(self, seed):
        self.generator = torch.Generator().manual_seed(seed)

    generator = None


class Steered(Masked):
    def __init__(self):
        super().__init__()
        self.action_spec = Bounded(-1000, 1000, (2,))


def counted(discrete):
    env = Masked() if discrete else Steered()
    return TransformedEnv(env, Compose(StepCounter(6), RewardSum(), InitTracker()))
