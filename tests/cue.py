"""``Cue``, and the forms in which users bring it.

In its one step the agent sees c from U(−0.8, 0.8), and is paid −(a − c)². The best return is 0,
and a blind policy gets −0.22.
"""

import random

import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces
from tensordict import TensorDict
from torchrl.data import Binary, Bounded, Categorical, Composite, Unbounded
from torchrl.envs import (
    ActionMask,
    Compose,
    EnvBase,
    InitTracker,
    RewardSum,
    SerialEnv,
    StepCounter,
    TransformedEnv,
)

TRPO = [
    "algo=trpo",
    "algo.actor_hidden=[32]",
    "algo.critic_hidden=[32]",
    "algo.frames_per_batch=400",
    "algo.critic_steps=5",
    "algo.loss.max_kl=0.03",
    "total_frames=3200",
    "eval.episodes=20",
    "eval.interval=1e6",
    "progress=false",
    "device=cpu",
]
WPO = [
    "algo.actor_hidden=[32]",
    "algo.critic_hidden=[32,32]",
    "algo.updates_per_step=0.3",
    "algo.actor_interval=2",
    "algo.warmup_frames=300",
    "algo.averaging_steps=0",
    "algo.lr=1e-2",
    "env.num_envs=10",
    "total_frames=800",
    "eval.episodes=20",
    "eval.interval=1e6",
    "update.bfloat16=false",
    "progress=false",
    "device=cpu",
]


def box(low=-1.0, high=1.0, shape=(1,), dtype=np.float32):
    return spaces.Box(low, high, shape, dtype)


def real(dtype=np.float64):
    return box(-np.inf, np.inf, dtype=dtype)


def under(*names):
    """The first name has the cue, and the others have 0."""
    space = spaces.Dict({name: box() for name in names})
    return space, lambda c: {name: np.float32([c if name == names[0] else 0]) for name in names}


# Each form's space, and its observation of c.
SEEN = {
    "plain": (box(), lambda c: np.float32([c])),
    "named action": under("action", "state"),
    "named as flags": under("done", "reward", "terminated", "next", "collector", "_reset"),
    "named as ours": under("policy_action", "observation_1", "advantage", "step_count", "info"),
    "tiny": (real(np.float32), lambda c: np.float32([c * 1e-8])),
    "tinier than float32": (real(), lambda c: np.array([c * 1e-60])),
    "larger than float32": (real(), lambda c: np.array([c * 1e60])),
    "timestamp": (real(), lambda c: np.array([1.7e9 + c])),
    "undeclared float64": (real(np.float32), lambda c: [1.7e9 + c]),
    "nanoseconds": (
        box(0, 2**62, dtype=np.int64),
        lambda c: np.array([1_700_000_000_000_000_000 + round(50 * c)]),
    ),
    "index from 1": (
        spaces.Dict(c=spaces.Discrete(9, start=1), note=spaces.Text(5)),
        lambda c: {"c": round(5 * c) + 5, "note": "hello"},
    ),
    "nested": (
        spaces.Tuple([spaces.Sequence(box()), spaces.Dict(a=spaces.Tuple([box(shape=())]))]),
        lambda c: ((), {"a": (c,)}),
    ),
}
# Each form's space, and the map from its action to a guess at c.
DONE = {
    "plain": (box(), lambda a: a[0]),
    "above 5": (box(5, np.inf), lambda a: a[0] - 6.3),
    "below −5": (box(-np.inf, -5), lambda a: a[0] + 6),
    "above 0, by the largest float": (box(0, np.finfo(np.float32).max), lambda a: a[0] - 1),
    "within 1e30": (box(-1e30, 1e30), lambda a: a[0]),
    "mixed": (
        spaces.Box(np.float32([100, 5]), np.float32([300, np.inf])),
        lambda a: ((a[0] - 200) / 100 + a[1] - 6) / 2,
    ),
    "whole": (box(10, 30, dtype=np.int32), lambda a: (a[0] - 20) / 10),
    "scalar": (box(shape=()), lambda a: a),
    "choice from −2": (spaces.Discrete(5, start=-2), lambda a: a / 3),
}


class Cue(gym.Env):
    def __init__(self, seen="plain", done="plain", untidy=False):
        self.observation_space, self.show = SEEN[seen]
        self.action_space, self.guess = DONE[done]
        self.untidy = untidy

    def draw(self):
        return self.np_random.uniform(-0.8, 0.8)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cue = self.draw()
        return self.show(self.cue), self.info()

    def info(self):
        varied = {"contacts": np.zeros(random.randrange(4)), "reward": "text", "action": None}
        return varied if self.untidy else {}

    def step(self, action):
        assert self.action_space.contains(action), action
        reward = -((float(self.guess(action)) - self.cue) ** 2)
        if self.untidy:
            return self.show(0.0), np.array([reward]), np.array([True]), 0, self.info()
        return self.show(0.0), reward, True, False, {}


class Paid(Cue):
    """The rewards are scaled and shifted."""

    def __init__(self, scale=1.0, shift=0.0):
        super().__init__()
        self.scale, self.shift = scale, shift

    def step(self, action):
        observation, reward, *rest = super().step(action)
        return observation, self.scale * reward + self.shift, *rest


class Masked(Cue):
    """Three choices, of which the best is forbidden, and a forbidden one is an error."""

    def __init__(self, mask_space="binary", allowed=2):
        super().__init__()
        mask = {
            "binary": spaces.MultiBinary(3),
            "float": box(0, 1, (3,), np.float64),
            "indices": spaces.MultiDiscrete([2, 2, 2]),
            "short": spaces.MultiBinary(2),
        }[mask_space]
        self.observation_space = spaces.Dict(action_mask=mask, observation=box())
        self.action_space, self.allowed = spaces.Discrete(3), allowed

    def reset(self, *, seed=None, options=None):
        gym.Env.reset(self, seed=seed)
        self.mask = self.np_random.permutation(3) < self.allowed
        return {"action_mask": self.mask.astype(int), "observation": np.float32([0])}, {}

    def step(self, action):
        assert self.mask[action]
        reward = 0.0 if action == np.flatnonzero(self.mask)[-1] else -1.0
        return {"action_mask": np.zeros(3), "observation": np.float32([0])}, reward, True, False, {}


class TorchCue(EnvBase):
    """It may have a batch of its own, and keeps its action and its reward under a group's key."""

    def __init__(self, batch=()):
        super().__init__(batch_size=batch)
        shape = (*batch, 1)
        self.observation_spec = Composite(
            c=Unbounded(shape), info=Composite(x=Unbounded(shape), shape=batch), shape=batch
        )
        self.action_spec = Composite(
            arm=Composite(a=Bounded(-1, 1, shape), shape=batch), shape=batch
        )
        self.reward_spec = Composite(arm=Composite(r=Unbounded(shape), shape=batch), shape=batch)

    def _reset(self, tensordict):
        c = 1.6 * torch.rand(*self.batch_size, 1) - 0.8
        return TensorDict(c=c, info={"x": c}, batch_size=self.batch_size)

    def _step(self, tensordict):
        reward = -(tensordict["arm", "a"] - tensordict["c"]).square()
        return self._reset(None).update({"arm": {"r": reward}, "done": reward < 1})

    def _set_seed(self, seed):
        torch.manual_seed(seed)


def counted(batch=()):
    counters = StepCounter(step_count_key="age"), RewardSum(), InitTracker()
    return TransformedEnv(TorchCue(batch), Compose(*counters))


def serial():
    return SerialEnv(8, lambda: TransformedEnv(TorchCue(), StepCounter()))


class TorchMasked(EnvBase):
    def __init__(self):
        super().__init__()
        self.observation_spec = Composite(legal=Binary(3, dtype=torch.bool))
        self.action_spec, self.reward_spec = Categorical(3), Unbounded((1,))

    def _reset(self, tensordict):
        return TensorDict(legal=torch.randperm(3) > 0)

    def _step(self, tensordict):
        assert tensordict["legal"][tensordict["action"]]
        return self._reset(None).update({"reward": torch.zeros(1), "done": torch.tensor([True])})

    def _set_seed(self, seed):
        pass


def torch_masked():
    return TransformedEnv(TorchMasked(), ActionMask(mask_key="legal"))


def with_form(name, **kwargs):
    """The overrides that choose one of this file's environments."""
    quoted = {key: f"'{x}'" if isinstance(x, str) else x for key, x in kwargs.items()}
    return [f"env.factory=cue.{name}", *(f"+env.kwargs.{key}={x}" for key, x in quoted.items())]


class Square(Cue):
    """The cue is only the place of a square in an image."""

    def __init__(self, side=48, layout="hwc", beside=False):
        super().__init__()
        self.side, self.layout, self.beside = side, layout, beside
        picture = box(0, 255, self.paint(0.0).shape, np.uint8)
        self.observation_space = spaces.Dict(camera=picture, sign=box()) if beside else picture
        self.show = self.both if beside else self.paint

    def paint(self, c):
        image, width = np.zeros((self.side, self.side, 3), np.uint8), self.side // 8
        left = round((c + 0.8) / 1.6 * (self.side - width))
        image[self.side // 2 :][:width, left : left + width] = (255, 128, 64)
        return {"hwc": image, "chw": image.transpose(2, 0, 1), "hw": image[..., 0]}[self.layout]

    def both(self, c):
        """Neither the picture nor the vector is enough alone."""
        sign = self.np_random.choice([-1, 1])
        return {"camera": self.paint(sign * c), "sign": np.float32([sign])}


class Delayed(Cue):
    """The cue is shown once, ``delay`` steps before the action that is paid."""

    def __init__(self, delay=3):
        super().__init__()
        self.observation_space, self.delay = box(shape=(2,)), delay

    def reset(self, *, seed=None, options=None):
        gym.Env.reset(self, seed=seed)
        self.cue, self.time = self.draw(), 0
        return np.float32([self.cue, 0]), {}

    def step(self, action):
        self.time += 1
        ended = self.time > self.delay
        reward = -((float(action[0]) - self.cue) ** 2) if ended else 0.0
        return np.float32([0, min(self.time / self.delay, 1)]), reward, ended, False, {}
