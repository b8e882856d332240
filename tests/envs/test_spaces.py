"""Whatever an environment's spaces, the policy sees all that they hold and acts within them."""

import tempfile
from pathlib import Path

import cue
import gymnasium as gym
import numpy as np
import pytest
import torch
from commands import NO_UPDATES, TINY, TINY_ON_POLICY, TINY_TRPO, refusal, resume, run, run_evaluate
from cue import TRPO, WPO, with_form
from gymnasium import spaces
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from raw_observations import arrays_by_name
from torch import nn

from torchrl_wpo import fit, load
from torchrl_wpo.modules import Normalizer

LEARNED = -0.05  # a blind policy gets −0.22


@pytest.mark.parametrize("seen", cue.SEEN)
def test_every_form_of_observation_is_learned_from(seen, tmp_path):
    assert run(tmp_path, *TRPO, *with_form("Cue", seen=seen))["eval_return"] > LEARNED


@pytest.mark.parametrize("done", cue.DONE)
def test_every_form_of_action_is_learned(done, tmp_path):
    assert run(tmp_path, *TRPO, *with_form("Cue", done=done))["eval_return"] > LEARNED


@pytest.mark.parametrize("form", [{"seen": "timestamp", "done": "above 5"}, {"done": "mixed"}])
def test_replay_and_unsquashed_actions_learn_too(form, tmp_path):
    assert (
        run(tmp_path, *WPO, "total_frames=1200", *with_form("Cue", **form))["eval_return"] > LEARNED
    )


def test_info_is_ignored_and_a_reward_may_be_an_array(tmp_path):
    assert run(tmp_path, *TRPO, *with_form("Cue", untidy=True))["eval_return"] > LEARNED


def test_text_is_left_out_by_name(tmp_path, capfd):
    run(tmp_path, *TINY, *with_form("Cue", seen="index from 1"))
    assert "does not read the observation 'note'" in capfd.readouterr().err


@pytest.mark.parametrize(
    "form", [with_form("counted"), with_form("counted", batch=[4, 5]), with_form("serial")]
)
def test_counters_and_info_are_not_observations(form, tmp_path):
    run(tmp_path, *TINY, *form)
    assert load(tmp_path).in_keys == ["c"]


def test_a_batch_of_the_environments_own_learns(tmp_path):
    assert run(tmp_path, *TRPO, *with_form("counted", batch=[4, 5]))["eval_return"] > LEARNED


@pytest.mark.parametrize("mask_space", ["binary", "float", "indices"])
def test_a_mask_masks_in_training_evaluation_and_the_export(mask_space, tmp_path):
    assert run(tmp_path, *TRPO, *with_form("Masked", mask_space=mask_space))["eval_return"] == 0
    run_evaluate(tmp_path, "export=true", "trust=true")
    exported = torch.export.load(tmp_path / "policy.pt2").module()
    assert exported(torch.eye(3), torch.zeros(3, 1)).tolist() == [0, 1, 2]


@pytest.mark.parametrize(
    "overrides",
    [
        ["algo=ppo", *with_form("Masked")],
        ["algo=log_linear_npg", *with_form("Masked")],
        ["algo=q_npg", "algo.sampler=paper", "algo.gamma=0.3", *with_form("Masked")],
        ["algo=npg", *with_form("torch_masked")],
    ],
)
def test_no_algorithm_takes_a_forbidden_choice(overrides, tmp_path):
    assert run(tmp_path, *overrides, *TINY_ON_POLICY)["frames"] >= 300  # the task asserts it


@pytest.mark.parametrize(
    ("form", "named"),
    [({"mask_space": "short"}, "'action_mask' has 2 flags"), ({"allowed": 0}, "every choice")],
)
def test_a_bad_mask_is_refused(form, named, tmp_path):
    assert named in refusal(run, tmp_path, *TRPO, *with_form("Masked", **form))


@pytest.mark.parametrize(
    ("form", "named"),
    [
        ((cue.box(shape=(3,)), lambda c: c), "does not have its space's shape, [3]"),
        ((spaces.Dict(x=cue.box()), lambda c: {"y": [c]}), "has no 'x'"),
        ((spaces.Discrete(3), lambda c: 3), "an index outside its space"),
        ((spaces.Sequence(cue.box()), lambda c: ()), "no numeric observation"),
    ],
)
def test_an_observation_that_breaks_its_space_is_named(form, named, tmp_path, monkeypatch):
    monkeypatch.setitem(cue.SEEN, "plain", form)
    assert named in refusal(run, tmp_path, *TRPO, *with_form("Cue"))


def test_an_environment_that_changed_since_the_run_is_refused(tmp_path, monkeypatch):
    run(tmp_path, *TINY, *with_form("Cue"))
    with monkeypatch.context() as patch:
        patch.setitem(cue.SEEN, "plain", cue.under("x"))
        assert "'observation' with shape [1]" in refusal(resume, tmp_path)
    monkeypatch.setitem(cue.DONE, "plain", cue.DONE["mixed"])
    assert "shape [2]" in refusal(run_evaluate, tmp_path, "trust=true")


shapes = st.lists(st.integers(1, 3), max_size=2).map(tuple)
names = st.sampled_from(["action", "reward", "done", "next", "state", "observation", "é", "a.b"])
dtypes = st.sampled_from([np.float16, np.float32, np.float64, np.uint8, np.int16, np.uint32])
arrays = st.one_of(
    st.builds(spaces.Box, st.just(0), st.integers(1, 200), shapes, dtypes),
    st.builds(spaces.Box, st.just(0), st.just(1), shapes, st.just(bool)),
    st.builds(spaces.Discrete, st.integers(1, 4), start=st.integers(-3, 3)),
    st.builds(spaces.MultiBinary, st.integers(1, 3)),
    st.builds(spaces.MultiDiscrete, st.just([[2, 3], [4, 1]]), start=st.just([[0, -1], [5, 0]])),
)
nested = st.recursive(
    arrays,
    lambda inner: (
        st.dictionaries(names, inner, min_size=1, max_size=3).map(spaces.Dict)
        | st.lists(inner, min_size=1, max_size=3).map(spaces.Tuple)
    ),
    max_leaves=6,
)
actions = st.one_of(
    st.builds(spaces.Discrete, st.integers(1, 4), start=st.integers(-3, 3)),
    st.builds(
        spaces.Box,
        st.sampled_from([-np.inf, -2.0, 1.0]),
        st.sampled_from([np.inf, 3.0]),
        shapes,
        st.sampled_from([np.float32, np.float64]),
    ),
)


class Generated(gym.Env):
    """Shows samples of any space, and notes the action that met each."""

    observation_space = action_space = met = None

    def reset(self, *, seed=None, options=None):
        self.shown = self.observation_space.sample()
        return self.shown, {}

    def step(self, action):
        assert self.action_space.contains(action), action
        self.met.append((self.shown, action))
        return self.reset()[0], float(np.sum(action)), True, False, {}


def generated(observation_space, action_space):
    observation_space.seed(0)
    Generated.observation_space, Generated.action_space = observation_space, action_space
    Generated.met = []
    return Generated()


class Watching(nn.Module):
    """An encoder that keeps the features that it was last given."""

    def forward(self, features):
        self.given = features
        return features


# Each example is a run, so one holds many spaces, and a failing one is not shrunk.
RUNS = {"phases": [Phase.generate], "suppress_health_check": list(HealthCheck)}


@settings(max_examples=10, **RUNS)
@given(st.lists(nested, min_size=12, max_size=12).map(spaces.Tuple))
def test_the_features_are_gymnasiums_in_another_order(space):
    overrides = [*NO_UPDATES, "total_frames=4", "algo.frames_per_batch=4"]
    overrides.append("algo.normalize_observations=false")
    generated(space, cue.box())
    with tempfile.TemporaryDirectory() as folder:
        fit(Generated, *overrides, encoder=Watching(), folder=folder)
        policy = load(folder, trust=True)
    (encoder,) = (module for module in policy.modules() if isinstance(module, Watching))
    ours, theirs = [], []
    for _ in range(8):
        policy.predict(sample := space.sample())
        ours.append(encoder.given[0])
        theirs.append(spaces.flatten(space, sample).astype(np.float32))
    assert sorted(np.stack(ours).T.tolist()) == sorted(np.stack(theirs).T.tolist())


@settings(max_examples=9, **RUNS)
@given(nested, actions, st.booleans())
def test_the_export_acts_as_the_evaluation_did(observation_space, action_space, off_policy):
    generated(observation_space, action_space)
    base = [*TINY_TRPO, "algo.frames_per_batch=40", "total_frames=80"]
    base = TINY if off_policy and isinstance(action_space, spaces.Box) else base
    with tempfile.TemporaryDirectory() as name:
        fit(Generated, *base, "eval.interval=1e6", folder=name)
        Generated.met.clear()
        policy, path = load(name, trust=True), Path(name) / "policy.pt2"
        policy.evaluate(episodes=3)
        inputs, exported = policy.export(path), torch.export.load(path).module()
    named = [arrays_by_name(shown) for shown, _ in Generated.met]
    rows = [[torch.as_tensor(arrays[name]) for name in inputs] for arrays in named]
    taken = torch.as_tensor(np.stack([action for _, action in Generated.met]))
    torch.testing.assert_close(exported(*map(torch.stack, zip(*rows, strict=True))), taken)
    torch.testing.assert_close(exported(*rows[0]), taken[0])


def test_the_export_takes_any_float_type_and_any_batch(tmp_path):
    run(tmp_path, *TINY, "env.name=toy_envs:Clock-v0")  # which observes in float64
    run_evaluate(tmp_path, "export=true", "trust=true")
    exported = torch.export.load(tmp_path / "policy.pt2").module()
    times = torch.arange(6.0).view(2, 3, 1)
    expected = torch.as_tensor(load(tmp_path).predict(times.double()))
    for dtype in (torch.float16, torch.float32, torch.float64):
        torch.testing.assert_close(exported(times.to(dtype)), expected)
        torch.testing.assert_close(exported(times.to(dtype)[1, 2]), expected[1, 2])
    with pytest.raises(RuntimeError):
        exported(torch.zeros(2, 3))


def test_the_normaliser_has_the_moments_of_all_its_batches():
    normalizer, data = Normalizer(2), 1e4 + torch.randn(50, 2, dtype=torch.float64)
    for part in data.split([1, 19, 30]):
        normalizer.update(part)
    assert_allclose(
        [normalizer.mean, normalizer.variance], [data.numpy().mean(0), data.numpy().var(0)]
    )
