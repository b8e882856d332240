"""One counting task, behind the conventions of each kind of simulator.

A copy shows (its number, its episode's number, the time), and is paid the time. Odd episodes
terminate, and even ones meet a time limit. Like a real simulator, it overwrites its own buffers.
Its ``info`` has the time, and calls a termination a success.
"""

import sys
import types
from functools import partial

import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces
from gymnasium.vector import AutoresetMode
from gymnasium.vector.utils import batch_space
from gymnasium.wrappers.vector import DictInfoToList
from tensordict import TensorDict
from torchrl.data import Binary, Bounded, Composite, Unbounded
from torchrl.envs import EnvBase, GymWrapper
from torchrl.envs.libs.isaac_lab import IsaacLabWrapper

COPIES = 4
SEEN, ACTION = spaces.Box(0, np.inf, (3,)), spaces.Box(-1, 1, (1,))
COUNTERS = []


def length_of(copy, episode, together):
    return 0 * copy + 3 if together else 1 + (copy + episode) % 4


class Counter:
    """Attributes:
    lengths: for each copy, the steps that it had taken at each reset, as a curriculum sees them.
    """

    def __init__(self, together, copies=range(COPIES), device="cpu"):
        self.together, self.lengths = together, [[] for _ in copies]
        self.seen = torch.tensor([[copy, 0.0, 0.0] for copy in copies], device=device)
        self.everyone = torch.ones(len(copies), dtype=torch.bool, device=device)
        COUNTERS.append(self)

    def restart(self, which):
        for index in which.nonzero().flatten().tolist():
            self.lengths[index].append(int(self.seen[index, 2]))
        self.seen[which, 1] += (self.seen[which, 2] > 0).float()
        self.seen[which, 2] = 0

    def advance(self):
        """The reward, and whether each copy terminated or was cut short."""
        self.seen[:, 2] += 1
        copy, episode, time = self.seen.unbind(-1)
        done = time >= length_of(copy, episode, self.together)
        return time.clone(), done & (episode % 2 == 1), done & (episode % 2 == 0)


def info_of(reward, terminated, truncated):
    return {"time": reward, "success": terminated}


class Single(gym.Env):
    observation_space, action_space = SEEN, ACTION

    def __init__(self, together, copy=None):
        self.counter = Counter(together, [len(COUNTERS) if copy is None else copy])

    def reset(self, *, seed=None, options=None):
        self.counter.restart(self.counter.everyone)
        return self.counter.seen[0].numpy().copy(), info_of(0.0, False, False)

    def step(self, action):
        outcome = [value.item() for value in self.counter.advance()]
        return self.counter.seen[0].numpy().copy(), *outcome, info_of(*outcome)


def vector(mode, together, kind=gym.vector.SyncVectorEnv, **options):
    makers = [partial(Single, together, copy) for copy in range(COPIES)]
    return kind(makers, autoreset_mode=mode, **options)


class NativeVector(gym.vector.VectorEnv):
    """As Gymnasium's own CartPole, it restarts a copy in the next step, and takes no reset mask."""

    num_envs, single_observation_space, single_action_space = COPIES, SEEN, ACTION
    observation_space, action_space = batch_space(SEEN, COPIES), batch_space(ACTION, COPIES)

    def __init__(self, together):
        self.counter = Counter(together)

    def reset(self, *, seed=None, options=None):
        self.counter.restart(self.counter.everyone)
        self.ended = ~self.counter.everyone
        return self.counter.seen.numpy(), {}

    def step(self, action):
        assert self.action_space.contains(action)
        outcome = [value.masked_fill(self.ended, 0) for value in self.counter.advance()]
        self.counter.seen[self.ended, 2] -= 1
        self.counter.restart(self.ended)
        self.ended = outcome[1] | outcome[2]
        return self.counter.seen.numpy(), *(value.numpy() for value in outcome), info_of(*outcome)


class UndeclaredVector(NativeVector):
    """It restarts a copy in the same step, and only its ``final_obs`` shows that."""

    def step(self, action):
        outcome = self.counter.advance()
        done = outcome[1] | outcome[2]
        info = {"final_obs": self.counter.seen.numpy().copy()} if done.any() else {}
        self.counter.restart(done)
        info |= info_of(*outcome)
        return self.counter.seen.numpy(), *(value.numpy() for value in outcome), info


class IsaacLike(gym.Env):
    """Its step restarts the copies that have ended, and then observes."""

    num_envs, single_action_space = COPIES, ACTION
    single_observation_space = spaces.Dict(policy=SEEN)
    observation_space = batch_space(single_observation_space, COPIES)
    action_space = batch_space(ACTION, COPIES)

    def __init__(self, together, device="cpu"):
        self.counter, self.device = Counter(together, device=device), device

    def reset(self, seed=None, options=None):
        self.counter.restart(self.counter.everyone)
        return {"policy": self.counter.seen}, {}

    def step(self, action):
        assert (action.shape, action.device) == ((COPIES, 1), self.counter.seen.device)
        reward, terminated, truncated = self.counter.advance()
        info = info_of(reward, terminated, truncated) | self.end(terminated | truncated)
        return {"policy": self.counter.seen}, reward, terminated, truncated, info

    def end(self, done):
        self.counter.restart(done)
        return {}


class BareTensors(gym.Env):
    """Only ``num_envs`` says that it has a batch, and it returns a TensorDict."""

    num_envs, observation_space, action_space = COPIES, spaces.Dict(policy=SEEN), ACTION

    def __init__(self, together):
        self.inner = IsaacLike(together)

    def reset(self, seed=None, options=None):
        return TensorDict(self.inner.reset()[0], COPIES), {}

    def step(self, action):
        observation, *rest = self.inner.step(action)
        return TensorDict(observation, COPIES), *rest


class ManiSkillLike(IsaacLike):
    """It restarts only the copies that it is asked to."""

    @property
    def elapsed_steps(self):
        return self.counter.seen[:, 2]

    def reset(self, seed=None, options=None):
        chosen = (options or {}).get("env_idx", torch.arange(COPIES))
        self.counter.restart(torch.isin(torch.arange(COPIES), chosen))
        return {"policy": self.counter.seen}, {}

    def end(self, done):
        return {}


class ManiSkillVectorLike(ManiSkillLike):
    def end(self, done):
        info = {"final_observation": {"policy": self.counter.seen.clone()}} if done.any() else {}
        self.counter.restart(done)
        return info


class Native(EnvBase):
    """TorchRL tells it which copies to restart."""

    def __init__(self, together, batch=(COPIES,)):
        super().__init__(batch_size=batch)
        self.observation_spec = Composite(seen=Unbounded((*batch, 3)), shape=batch)
        told = {"time": Unbounded((*batch, 1)), "success": Binary(1, (*batch, 1), dtype=torch.bool)}
        self.observation_spec["info"] = Composite(told, shape=batch)
        self.action_spec, self.reward_spec = Bounded(-1, 1, (*batch, 1)), Unbounded((*batch, 1))
        self.counter = Counter(together, range(COPIES) if batch else [len(COUNTERS)])

    def _set_seed(self, seed):
        pass

    def shown(self, **columns):
        time = self.counter.seen[:, 2].clone()
        told = {("info", "time"): time, ("info", "success"): columns.get("terminated", time < 0)}
        values = {"seen": self.counter.seen, **told, **columns}
        shaped = {key: value.reshape(*self.batch_size, -1) for key, value in values.items()}
        return TensorDict(shaped, self.batch_size)

    def _reset(self, state):
        which = None if state is None else state.get("_reset", None)
        self.counter.restart(self.counter.everyone if which is None else which.flatten())
        return self.shown()

    def _step(self, state):
        reward, terminated, truncated = self.counter.advance()
        return self.shown(reward=reward, terminated=terminated, done=terminated | truncated)


class SelfResetting(Native):
    def _step(self, state):
        after = super()._step(state)
        self.counter.restart(after["done"].flatten())
        return after.clone()


def natively_self_resetting(together):
    env = SelfResetting(together)
    env._torchrl_native_autoreset = True  # as the wrapper of mjlab sets it
    return env


class ManagerBased(IsaacLike):
    pass


class Direct(IsaacLike):
    pass


def install_isaac_lab(monkeypatch):
    """TorchRL's wrapper asks which of Isaac Lab's classes it has been given."""
    envs = types.ModuleType("isaaclab.envs")
    envs.ManagerBasedEnv, envs.DirectRLEnv, envs.DirectMARLEnv = ManagerBased, Direct, Direct
    monkeypatch.setitem(sys.modules, "isaaclab", types.ModuleType("isaaclab"))
    monkeypatch.setitem(sys.modules, "isaaclab.envs", envs)
    for module in ("gym", "isaac_lab"):
        monkeypatch.setattr(f"torchrl.envs.libs.{module}._has_isaaclab", True)


def wrapped_vector(mode, together):
    env = GymWrapper(vector(mode, together))
    for copy in env.unwrapped.envs:  # TorchRL has taken some steps to find the specs
        copy.counter.seen[:, 1:], copy.counter.lengths = 0, [[]]
    return env


def wrapped_isaac(kind, native, together):
    return IsaacLabWrapper(kind(together), device="cpu", native_autoreset=native)


# How each is made, and whether it gives an episode's last observation.
ROUTES = {
    "separate copies": (Single, True),
    "next step": (partial(vector, AutoresetMode.NEXT_STEP), True),
    "same step": (partial(vector, AutoresetMode.SAME_STEP, copy=False), True),
    "disabled": (partial(vector, AutoresetMode.DISABLED), True),
    "native vector": (NativeVector, True),
    "same step, undeclared": (UndeclaredVector, True),
    "infos in a list": (lambda x: DictInfoToList(vector(AutoresetMode.SAME_STEP, x)), True),
    "bare tensors": (BareTensors, False),
    "Isaac Lab": (IsaacLike, False),
    "Isaac Lab, wrapped by make": (lambda x: gym.wrappers.OrderEnforcing(IsaacLike(x)), False),
    "ManiSkill": (ManiSkillLike, True),
    "ManiSkill's vector": (ManiSkillVectorLike, True),
    "EnvBase": (Native, True),
    "auto_reset": (partial(SelfResetting, auto_reset=True), False),
    "auto_reset, with no batch": (partial(SelfResetting, batch=(), auto_reset=True), False),
    "native_autoreset": (natively_self_resetting, False),
    "GymWrapper, same step": (partial(wrapped_vector, AutoresetMode.SAME_STEP), True),
    "GymWrapper, disabled": (partial(wrapped_vector, AutoresetMode.DISABLED), True),
    "IsaacLabWrapper": (partial(wrapped_isaac, ManagerBased, False), False),
    "IsaacLabWrapper, Direct": (partial(wrapped_isaac, Direct, False), False),
    "IsaacLabWrapper, native": (partial(wrapped_isaac, Direct, True), False),
}
