"""Each form in which Gymnasium and sb3-contrib give a mask."""

from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from commands import QUICK, TINY, TINY_TRPO
from cue import box
from folders import metric, replay
from gymnasium import spaces
from gymnasium.vector import AutoresetMode
from torch.utils._pytree import tree_leaves, tree_map
from torchrl.envs import GymWrapper, SerialEnv

from torchrl_wpo import RunError, fit, load


def flags(random, count):
    return (random.permutation(count) == 0).astype(np.int8)


# Each action space, and a draw of Gymnasium's mask for it that allows only one action.
FORMS = {
    "one choice": (spaces.Discrete(4, start=-1), lambda x: flags(x, 4)),
    "a tuple": (spaces.MultiDiscrete([2, 5]), lambda x: (flags(x, 2), flags(x, 5))),
    "nested tuples": (
        spaces.MultiDiscrete([[2], [3]]),
        lambda x: ((flags(x, 2),), (flags(x, 3),)),
    ),
    "bits": (spaces.MultiBinary(3), lambda x: x.integers(2, size=3, dtype=np.int8)),
    "by name": (
        spaces.Dict([("turn", spaces.Discrete(3)), ("gear", spaces.Discrete(3))]),
        lambda x: {"gear": flags(x, 3), "turn": flags(x, 3)},
    ),
    "beside a vector": (
        spaces.Tuple([box(0.5, 0.5), spaces.Discrete(3)]),
        lambda x: (None, flags(x, 3)),
    ),
}


class Forced(gym.Env):
    """Its mask leaves one action, which Gymnasium's ``sample`` finds. Any other is an error."""

    observation_space = box()

    def __init__(self, form, source):
        (self.action_space, self.draw), self.source = FORMS[form], source
        if source == "observation":
            example = self.draw(np.random.default_rng())
            self.observation_space = spaces.Dict(x=box(), action_mask=space_of(example))
        if source == "method":  # sb3-contrib joins the flags
            self.action_masks = lambda: np.concatenate(tree_leaves(self.mask)).astype(bool).tolist()

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return self.observe()

    def observe(self):
        self.mask, x = self.draw(self.np_random), np.float32([self.time / 3])
        if self.source == "observation":
            return {"x": x, "action_mask": self.mask}, {}
        return x, {"action_mask": self.mask} if self.source == "info" else {}

    def check(self, action):
        wanted = self.action_space.sample(mask=self.mask)
        assert all(tree_leaves(tree_map(np.array_equal, wanted, action))), (wanted, action)

    def step(self, action):
        self.check(action)
        self.time += 1
        observation, info = self.observe()
        return observation, 1.0, False, self.time == 3, info


def space_of(mask):
    if isinstance(mask, dict):
        return spaces.Dict({key: space_of(inner) for key, inner in mask.items()})
    if isinstance(mask, tuple):
        return spaces.Tuple(map(space_of, mask))
    return spaces.Box(0, 2, mask.shape, np.int8)


SHORT = ["total_frames=200", "eval.interval=1e6"]
CASES = [(form, "info") for form in FORMS]
CASES += [(form, "observation") for form in ("a tuple", "bits", "by name")]
CASES += [("one choice", "method"), ("a tuple", "method")]


@pytest.mark.parametrize(("form", "source"), CASES)
def test_training_evaluation_predict_and_the_export_obey(form, source, tmp_path):
    env = Forced(form, source)
    fit(partial(Forced, form, source), *TINY, *SHORT, folder=tmp_path)
    policy = load(tmp_path)
    names = policy.export(tmp_path / "policy.pt2")
    exported = torch.export.load(tmp_path / "policy.pt2").module()
    for seed in range(5):
        observation, info = env.reset(seed=seed)
        given = env.action_masks() if source == "method" else info.get("action_mask")
        env.check(policy.predict(observation, action_masks=given, deterministic=False))
        whole = (
            {"observation": observation, "action_mask": given} if given is not None else observation
        )
        inputs = []
        for name in names:
            value = whole
            for part in name.split("."):
                value = value[int(part) if part.isdigit() else part]
            inputs.append(torch.as_tensor(value))
        env.check(tree_map(lambda x: x.detach().numpy(), exported(*inputs)))


@pytest.mark.parametrize("mode", AutoresetMode)
@pytest.mark.parametrize(
    ("form", "source"), [("a tuple", "info"), ("by name", "info"), ("one choice", "method")]
)
def test_a_vector_environment_gives_each_copys_mask(form, source, mode, tmp_path):
    env = gym.vector.SyncVectorEnv([partial(Forced, form, source)] * 3, autoreset_mode=mode)
    assert fit(env, *TINY, *SHORT, folder=tmp_path).eval_return == 3
    allowed = replay(tmp_path)["next", "observation"][:, 1:].sum(-1)
    assert (allowed == (1 if form == "one choice" else 2)).all()


@pytest.mark.parametrize("source", ["info", "method"])
def test_a_mask_is_obeyed_behind_torchrls_transforms(source, tmp_path):
    class FromZero(Forced):
        def __init__(self):
            super().__init__("one choice", source)
            self.action_space = spaces.Discrete(4)

    wrappers = "env.wrappers=[torchrl.envs.RewardSum]"
    assert fit(FromZero, *TINY, *SHORT, wrappers, folder=tmp_path).eval_return == 3


def test_a_part_may_have_no_mask(tmp_path):
    class Partly(Forced):
        def observe(self):
            observation, info = super().observe()
            return observation, {"action_mask": info["action_mask"] | {"turn": None}}

        def check(self, action):
            assert self.mask["gear"][action["gear"]]
            turns.add(int(action["turn"]))

    turns = set()
    fit(partial(Partly, "by name", "info"), *TINY_TRPO, folder=tmp_path)
    assert turns == {0, 1, 2}


def test_a_mask_that_is_left_out_is_asked_for(tmp_path):
    policy = fit(Forced("one choice", "method"), *TINY_TRPO, *SHORT, folder=tmp_path).policy
    with pytest.raises(RunError, match="action_masks="):
        policy.predict([0.0])


class StrictTaxi(gym.Wrapper):
    def step(self, action):
        assert self.unwrapped.action_mask(self.unwrapped.s)[action]
        return super().step(action)


@pytest.mark.parametrize("algo", ["trpo", "q_npg"])
def test_taxi_is_masked(algo, tmp_path):
    sizes = [f"algo={algo}", *QUICK, "total_frames=400", "algo.frames_per_batch=400"]
    fit(lambda: StrictTaxi(gym.make("Taxi-v4")), *sizes, "env.num_envs=2", folder=tmp_path)
    assert metric(tmp_path, "eval/return") == [(400, -10)]  # a forbidden drop would cost more


def test_taxi_keeps_its_optimality_gap_and_looks_its_mask_up(tmp_path):
    result = fit("Taxi-v4", *TINY_TRPO, *SHORT, folder=tmp_path)
    assert 0 < result.optimality_gap < 110  # at most 1 is lost in each step, and 10 if unmasked
    states, mask_of = np.arange(500), gym.make("Taxi-v4").unwrapped.action_mask
    masks = np.array([mask_of(state) for state in states])
    actions = load(tmp_path).predict(states)
    assert masks[states, actions].all()
    assert np.array_equal(actions, result.policy.predict(states, action_masks=masks))


class LateMask(gym.Env):
    """Only its steps give a mask."""

    observation_space, action_space = box(), spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        return np.zeros(1, np.float32), {}

    def step(self, action):
        return np.zeros(1, np.float32), 1.0, False, True, {"action_mask": np.int8([1, 0, 1])}


@pytest.mark.parametrize("algo", [TINY, TINY_TRPO], ids=["wpo", "trpo"])
@pytest.mark.parametrize(
    "make",
    [
        LateMask,
        lambda: GymWrapper(LateMask()),
        lambda: SerialEnv(2, lambda: GymWrapper(LateMask())),
        lambda: gym.vector.SyncVectorEnv([LateMask] * 2),
        lambda: GymWrapper(
            gym.vector.SyncVectorEnv([LateMask] * 2, autoreset_mode=AutoresetMode.DISABLED)
        ),
    ],
)
def test_a_mask_that_the_reset_does_not_give_is_refused(make, algo, tmp_path):
    with pytest.raises(RunError, match="A step's info holds an action mask"):
        fit(make, *algo, folder=tmp_path)
