"""Small tasks on which a trainer that guesses at the rewards or the readings goes wrong.

In ``Aim`` the agent sees x from U(−0.6, 0.6), and is paid −(a − x)². A blind policy has an error
of 0.36.
"""

import gymnasium as gym
import numpy as np
from gymnasium import spaces

SMALL = [
    "algo.actor_hidden=[32,32]",
    "algo.critic_hidden=[32,32]",
    "total_frames=3000",
    "eval.interval=1e6",
    "progress=false",
    "summary=false",
    "device=cpu",
]
QUICKER = [*SMALL, "total_frames=1500", "algo.warmup_frames=500", "algo.updates_per_step=0.6"]
QUICKER += ["algo.lr=3e-3", "algo.averaging_steps=100", "update.bfloat16=false"]


class Aim(gym.Env):
    """``readings`` has the faulty value of some observations, by their number in this copy."""

    action_space = spaces.Box(-1, 1, (1,))

    def __init__(self, unit=1.0, offset=0.0, readings=(), dtype=np.float32):
        self.observation_space = spaces.Box(-np.inf, np.inf, (2,), dtype)
        self.unit, self.offset, self.readings, self.count = unit, offset, dict(readings), 0

    def observe(self, phase=0):
        self.x, self.count = self.np_random.uniform(-0.6, 0.6), self.count + 1
        seen = [self.readings.get(self.count, self.x), phase]
        return np.array(seen, self.observation_space.dtype)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return self.observe(), {}

    def step(self, action):
        reward = self.offset - self.unit * float(action[0] - self.x) ** 2
        return np.zeros(2, self.observation_space.dtype), reward, True, False, {}


class EntryFee(Aim):
    """It pays −10, and then 1 plus the reward of ``Aim``."""

    def step(self, action):
        self.time += 1
        if self.time == 1:
            return self.observe(phase=1), -10.0, False, False, {}
        observation, reward, *rest = super().step(action)
        return observation, 1 + reward, *rest


class Speed(Aim):
    """A speed v in [0, 1] earns v, and costs 20,000 with probability 0.002v."""

    def step(self, action):
        speed = float(action[0] + 1) / 2
        crashes = self.np_random.random() < 0.002 * speed
        return np.zeros(2, np.float32), speed - 20_000 * crashes, True, False, {}


class Robot(gym.Env):
    """x′ = 0.9x + 0.15a pays 1 a step, and falls where |x| > 1."""

    observation_space, action_space = spaces.Box(-2, 2, (1,)), spaces.Box(-1, 1, (1,))

    def __init__(self, falls=None):
        self.falls = [] if falls is None else falls

    def reset(self, *, seed=None, options=None):
        self.x, self.time = 0.0, 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.x, self.time = 0.9 * self.x + 0.15 * float(action[0]), self.time + 1
        if falls := abs(self.x) > 1:
            self.falls.append(self.time)
        return np.float32([self.x]), 1.0, falls, self.time == 200, {}


class Price(gym.Env):
    """A price p earns p(1 − p/0.8) in each of 20 steps, which is 4 in all at best."""

    observation_space, action_space = spaces.Box(0, 20, (1,)), spaces.Box(0, 1, (1,))

    def reset(self, *, seed=None, options=None):
        self.time = 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        price, self.time = float(action[0]), self.time + 1
        return np.float32([self.time]), price * (1 - price / 0.8), False, self.time == 20, {}


def actions_of(policy, phase=0):
    """The cues, and the policy's action for each."""
    cues = np.linspace(-0.6, 0.6, 25)
    return cues, np.array([policy.predict(np.float32([x, phase]))[0] for x in cues])


def error_of(policy, phase=0):
    cues, actions = actions_of(policy, phase)
    return np.sqrt(np.square(actions - cues).mean())
