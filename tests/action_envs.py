"""Tasks with every kind of action space."""

import gymnasium as gym
import numpy as np
import torch
from cue import box
from gymnasium import spaces
from tensordict import TensorDict
from torchrl import data
from torchrl.envs import EnvBase

# Each space, and the numbers in [−1, 1] that its action stands for. Each should match the cue.
ACTIONS = {
    "discrete": (spaces.Discrete(3, start=-1), lambda a: [0.6 * a]),
    "multi-discrete": (
        spaces.MultiDiscrete([[2], [5]], start=[[0], [-2]]),
        lambda a: [1.2 * a[0, 0] - 0.6, 0.3 * a[1, 0]],
    ),
    "multi-binary": (spaces.MultiBinary(2), lambda a: [1.2 * a[0] - 0.6, 0.6 - 1.2 * a[1]]),
    "boxes": (
        spaces.Dict(arm=box(10, 12), leg=box(-np.inf, np.inf, ())),
        lambda a: [a["arm"][0] - 11, -a["leg"]],
    ),
    "hybrid": (
        spaces.Dict(gear=spaces.Discrete(2), pedal=box(0, 2)),
        lambda a: [1.2 * a["gear"] - 0.6, a["pedal"][0] - 1],
    ),
    "nested": (
        spaces.Tuple(
            [
                box(),
                spaces.Dict(a=spaces.Tuple([spaces.MultiBinary(1), spaces.Discrete(2, start=4)])),
            ]
        ),
        lambda a: [a[0][0], 1.2 * a[1]["a"][0][0] - 0.6, 5.4 - 1.2 * a[1]["a"][1]],
    ),
}


class Signs(gym.Env):
    """One step, in which the cue is ±0.6. The best return is 0, and a blind policy gets −0.36."""

    observation_space = box()

    def __init__(self, kind):
        self.action_space, self.guesses = ACTIONS[kind]

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cue = self.np_random.choice([-0.6, 0.6])
        return self.observe(), {}

    def observe(self):
        return np.float32([self.cue])

    def step(self, action):
        assert self.action_space.contains(action), action
        error = np.mean(np.square(np.array(self.guesses(action), float) - self.cue))
        return self.observe(), -float(error), True, False, {}


class MaskedSigns(Signs):
    """Of the second choice's five classes, one that is not the best is forbidden."""

    observation_space = spaces.Dict(cue=box(), action_mask=spaces.MultiBinary(7))

    def __init__(self):
        super().__init__("multi-discrete")

    def observe(self):
        self.forbidden = 1 + self.np_random.integers(3)
        mask = np.arange(7) != 2 + self.forbidden
        return {"cue": super().observe(), "action_mask": mask.astype(np.int8)}

    def step(self, action):
        assert action[1, 0] + 2 != self.forbidden
        return super().step(action)


class TorchSigns(EnvBase):
    """The same task with TorchRL's own specs, and with a batch if ``count`` is given."""

    def __init__(self, count=None):
        batch = () if count is None else (count,)
        super().__init__(batch_size=batch)
        self.observation_spec = data.Composite(cue=data.Unbounded((*batch, 1)), shape=batch)
        self.reward_spec = data.Unbounded((*batch, 1))
        arm = {"push": data.Bounded(-1, 1, (*batch, 1)), "lock": data.Binary(1, (*batch, 1))}
        gears = data.MultiOneHot([2, 3], shape=(*batch, 5))
        self.action_spec = data.Composite(
            arm=data.Composite(arm, shape=batch), gears=gears, shape=batch
        )

    def _set_seed(self, seed):
        torch.manual_seed(seed)

    def _reset(self, tensordict):
        return TensorDict(
            cue=0.6 * torch.randn(*self.batch_size, 1).sign(), batch_size=self.batch_size
        )

    def _step(self, tensordict):
        self.full_action_spec.assert_is_in(tensordict.select(*self.action_keys))
        flags = torch.cat([tensordict["arm", "lock"], tensordict["gears"][..., 1:3]], -1)
        guesses = torch.cat([tensordict["arm", "push"], 1.2 * flags - 0.6], -1)
        reward = -(guesses - tensordict["cue"]).square().mean(-1, keepdim=True)
        done = torch.ones_like(reward, dtype=torch.bool)
        return TensorDict(
            cue=tensordict["cue"].clone(), reward=reward, done=done, batch_size=self.batch_size
        )
