"""A counting task for Brax and for MuJoCo Playground, behind TorchRL's real wrappers.

An episode draws its length from 1 to 9, shows it beside the time, and pays the time. It terminates
at that length, unless the time limit comes first.
"""

import jax
from brax import envs
from jax import numpy as jnp
from ml_collections import ConfigDict
from mujoco_playground import MjxEnv, State
from torchrl.envs import BraxWrapper, MujocoPlaygroundWrapper

COPIES, LIMIT = 8, 6


def first(key):
    return jnp.stack([jax.random.randint(key, (), 1, 10), 0]).astype(jnp.float32)


def outcome(seen):
    return {"reward": seen[1], "done": (seen[1] >= seen[0]).astype(jnp.float32)}


class BraxTask(envs.Env):
    observation_size, action_size, backend = 2, 1, "none"

    def __init__(self, ends=True):
        self.extra = 0 if ends else 10**6

    def reset(self, rng):
        seen = first(rng).at[0].add(self.extra)
        return envs.State({"seen": seen}, seen, **outcome(seen))

    def step(self, state, action):
        seen = state.pipeline_state["seen"].at[1].add(1)
        return state.replace(pipeline_state={"seen": seen}, obs=seen, **outcome(seen))


class PlaygroundTask(MjxEnv):
    action_size, xml_path, mj_model, mjx_model = 1, None, None, None

    def __init__(self):
        super().__init__(ConfigDict({"ctrl_dt": 1.0, "sim_dt": 1.0, "episode_length": LIMIT}))

    def shown(self, seen):
        groups = {"state": seen, "privileged_state": jnp.tile(seen, 2)}
        return State(seen, groups, **outcome(seen), metrics={}, info={})

    def reset(self, rng):
        return self.shown(first(rng))

    def step(self, state, action):
        return self.shown(state.data.at[1].add(1))


def playground(batch=(COPIES,)):
    return MujocoPlaygroundWrapper(PlaygroundTask(), batch_size=batch, device="cpu")


def brax(task=None, batch=(COPIES,)):
    return BraxWrapper(task or BraxTask(), batch_size=batch, device="cpu")


def limited_brax(restarts=False, batch=(COPIES,)):
    """With the wrappers that ``brax.envs.create`` gives a task."""
    task = envs.training.EpisodeWrapper(BraxTask(), LIMIT, 1)
    return brax(envs.training.AutoResetWrapper(task) if restarts else task, batch)
