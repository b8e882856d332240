"""Tasks whose returns, lengths and ``info`` are known, and wrappers that would distort them."""

import gymnasium as gym
import numpy as np
from cue import Cue, real
from toy_envs import Clock


class Scored(Clock):
    """Pays ``pay`` in each step. Every fourth episode of a copy succeeds, in its last step.

    Its ``info`` has the episode's time, and in the first step alone a nested number.
    """

    def __init__(self, pay=2.0, flag="is_success", only_if_true=False, **options):
        super().__init__(**options)
        self.pay, self.flag, self.only_if_true, self.episodes = pay, flag, only_if_true, 0

    def step(self, action):
        observation, _, terminated, truncated, _ = super().step(action)
        self.episodes += terminated or truncated
        succeeds = (terminated or truncated) and self.episodes % 4 == 0
        info = {"time": np.int64(self.time), "note": "text"}
        if self.time == 1:
            info["first"] = {"step": 7}
        if succeeds or not self.only_if_true:
            info[self.flag] = succeeds
        return observation, self.pay, terminated, truncated, info


class Bonus(gym.Wrapper):
    """It reads an attribute of what it wraps, as users' wrappers do."""

    def step(self, action):
        observation, reward, *rest = self.env.step(action)
        return observation, reward + 10 * self.env.pay, *rest


class TwoObjectives(Scored):
    def step(self, action):
        observation, reward, *rest = super().step(action)
        return observation, np.array([reward, 1.0]), *rest


def summed(env):
    return gym.wrappers.TransformReward(env, np.sum)


class Fading(Clock):
    """Its copies pay less and less, and report a ``skill`` that peaks at the second evaluation."""

    def step(self, action):
        observation, _, *flags, _ = super().step(action)
        evaluation = (self.steps - 1) // self.length
        return observation, -float(evaluation), *flags, {"skill": -abs(evaluation - 1)}


class FarCue(Cue):
    """The cue is seen as 40 + 5c."""

    def __init__(self):
        super().__init__()
        self.observation_space, self.show = real(np.float32), lambda c: np.float32([40 + 5 * c])

    def step(self, action):
        _, *rest = super().step(action)
        return self.show(self.cue), *rest


def normalized(kind="single"):
    from torchrl.envs import GymWrapper, TransformedEnv, VecNormV2

    def single():
        return gym.wrappers.NormalizeObservation(FarCue())

    if kind == "single":
        return single()
    if kind == "VecNormV2":
        return TransformedEnv(GymWrapper(FarCue()), VecNormV2(["observation"], decay=1))
    if kind == "vector":
        return gym.wrappers.vector.NormalizeObservation(gym.vector.SyncVectorEnv([FarCue] * 4))
    return getattr(gym.vector, kind)([single] * 2, autoreset_mode="SameStep")
