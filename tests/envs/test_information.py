"""Observations keep their information, and gain none."""

import shutil
from functools import partial
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from commands import NO_UPDATES, TINY, TINY_TRPO
from cue import TRPO, WPO, Cue, box
from folders import replay
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st

from torchrl_wpo import RunError, fit, load
from torchrl_wpo.modules import Normalizer

CONSTANTS = np.array([9.8, 0.1, 1e-3 / 3])


class Shown(Cue):
    def __init__(self, space, show):
        super().__init__()
        self.observation_space, self.show = space, show


def with_constants(jitter):
    def show(c):
        return np.append(c, CONSTANTS + jitter * np.random.randn(3))

    return Shown(box(-np.inf, np.inf, (4,), np.float64), show)


@pytest.mark.parametrize("jitter", [0, 1e-14])
def test_constant_features_survive_float32(jitter, tmp_path):
    policy = fit(partial(with_constants, jitter), *TRPO, folder=tmp_path).policy
    cues = np.linspace(-0.8, 0.8, 9)
    seen = np.array([np.append(c, CONSTANTS) for c in cues])
    policy.export(tmp_path / "policy.pt2")
    exported = torch.export.load(tmp_path / "policy.pt2").module()
    for actions in (
        policy.predict(seen.astype("float32")),
        policy.predict(seen.astype("float32").tolist()),
        exported(torch.tensor(seen).float()).detach(),
    ):
        assert np.square(np.array(actions[:, 0].tolist()) - cues).mean() < 0.04
    rounded = Shown(box(-np.inf, np.inf, (4,)), lambda c: np.float32([c, *CONSTANTS]))
    assert policy.evaluate(rounded).mean() > -0.04
    if not jitter:
        assert np.array_equal(policy.predict(seen * [1, 5, -1, 1e9]), policy.predict(seen))


@given(st.floats(1, 1e30), st.floats(1.01, 100), st.floats(1e-6, 1e6))
def test_a_larger_value_stays_larger(score, factor, scale):
    normalizer = Normalizer(2, epsilon=1e-70)
    normalizer.update(torch.tensor([[-scale, 3.0], [scale, 3.0]]))
    lower, upper = normalizer(torch.tensor([[score * scale, 4], [factor * score * scale, -1e30]]))
    assert 0 < lower[0] < upper[0] < 1000
    assert lower[0] == pytest.approx(score, rel=1e-5) or score > 10
    assert lower[1] == upper[1] == 0


def test_an_older_normaliser_still_clips_but_drops_a_constant():
    state = {"count": 9, "mean": [0, 9.8], "variance": [1, 0]}
    normalizer = Normalizer(2)
    normalizer.load_state_dict({key: torch.tensor(value) for key, value in state.items()})
    assert normalizer(torch.tensor([50.0, 9.9])).tolist() == [10, 0]
    later = Normalizer(2)
    later.load_state_dict(normalizer.state_dict())
    assert later(torch.tensor([50.0, 9.9])).tolist() == [10, 0]


@pytest.mark.parametrize("key", ["resume", "init_from"])
def test_a_stored_run_goes_on_clipping(key, tmp_path):
    old = shutil.copytree(Path(__file__).parents[1] / "fixtures/format_1/wpo", tmp_path / "old")
    if key == "resume":
        policy = fit(resume=old, total_frames=400).policy
    else:
        policy = fit(*NO_UPDATES, init_from=str(old), folder=tmp_path / "new").policy
    assert policy.predict([0, 1, 1e3]) == policy.predict([0, 1, 1e6])


def one_pixel(c):
    image = np.zeros((16, 16, 3), np.uint8)
    image[5, 9] = round(190 + 80 * c)
    return image


def table(c):
    rows = np.zeros((32, 32), np.float32)
    rows[:, 0], rows[:, 7] = 5e4 + np.random.randn(32), c
    return rows


def fading(c):
    return np.full((16, 16, 3), max(c + 0.8, 0) / 1.6)


@pytest.mark.parametrize(
    ("space", "show"),
    [
        (box(0, 255, (16, 16, 3), np.uint8), one_pixel),
        (box(-np.inf, np.inf, (32, 32)), table),
        (box(0, 2e9, (32, 32), np.float64), lambda c: table(c).astype(float) + 1.7e9),
        (box(0, 255, (16, 16, 3), np.uint8), fading),
    ],
)
def test_the_cue_is_learned_from_an_image(space, show, tmp_path):
    class BlackAtFirst(Shown):
        has_begun = False

        def step(self, action):
            self.has_begun = True
            return super().step(action)

        def draw(self):
            return super().draw() if self.has_begun else -0.8

    small = ["network.channels=[4]", "network.image_features=8", "algo.lr=3e-3"]
    task = partial(BlackAtFirst, space, show)
    policy = fit(task, *WPO, *small, total_frames=1200, folder=tmp_path).policy
    assert policy.evaluate(Shown(space, show)).mean() > -0.08


def test_fractions_after_bytes_are_refused(tmp_path):
    class Changing(Shown):
        def step(self, action):
            self.show = fading
            return super().step(action)

    make = partial(Changing, box(0, 255, (16, 16, 3), np.uint8), one_pixel)
    with pytest.raises(RunError, match=r"was uint8.*floating-point"):
        fit(make, *NO_UPDATES, folder=tmp_path)


class Sampling(Cue):
    def __init__(self):
        super().__init__()
        self.observation_space = box(-0.8, 0.8)

    def draw(self):
        return self.observation_space.sample()[0]


@pytest.mark.parametrize("make", [Sampling, lambda: gym.vector.SyncVectorEnv([Sampling] * 2)])
def test_a_task_that_samples_its_space_follows_the_seed(make, tmp_path):
    for name, seed in zip("abc", (0, 0, 1), strict=True):
        fit(make, *NO_UPDATES, total_frames=100, seed=seed, folder=tmp_path / name)
    first, again, other = (replay(tmp_path / name)["observation"] for name in "abc")
    assert torch.equal(first, again)
    assert not torch.equal(first, other)
    assert len(first.unique()) == len(first)


class Keyed(Cue):
    def __init__(self, order):
        super().__init__()
        parts = {
            "arm": box(),
            "leg": box(0, 5),
            "gear": spaces.Discrete(3),
            "lock": spaces.Discrete(3),
        }
        self.action_space = spaces.Dict([(key, parts[key]) for key in order.split()])
        self.guess = lambda action: action["arm"][0]


def test_a_warm_start_finds_each_part_of_the_action_by_its_key(tmp_path):
    old = fit(Keyed("arm leg gear lock"), *TINY, folder=tmp_path / "old").policy
    frozen = [*NO_UPDATES, "algo.averaging_steps=1e9", f"init_from={tmp_path / 'old'}"]
    fit(Keyed("lock leg gear arm"), *frozen, folder=tmp_path / "new")
    fit(Keyed("lock leg gear arm"), resume=tmp_path / "new", total_frames=400)
    cues = np.linspace(-0.8, 0.8, 9).reshape(-1, 1)
    before, after = old.predict(cues), load(tmp_path / "new").predict(cues)
    for key in ("arm", "leg"):
        np.testing.assert_allclose(after[key], before[key], atol=0.02)


class Varied(Cue):
    observed = spaces.Dict(
        camera=box(0, 255, (16, 16, 3), np.uint8),
        index=spaces.Discrete(3, start=4),
        action_mask=spaces.MultiBinary(2),
        x=box(shape=(2,)),
    )

    def __init__(self):
        super().__init__()
        self.observation_space, self.action_space = self.observed, spaces.Discrete(2)
        self.show, self.guess = lambda c: self.observed.sample() | {"action_mask": [1, 1]}, float


GOOD = {
    "camera": np.zeros((2, 16, 16, 3), np.uint8),
    "index": np.array([4, 6]),
    "action_mask": np.array([[True, False], [False, True]]),
    "x": np.zeros((2, 2), np.float32),
}
BAD_VALUES = [
    {"x": np.float32([[0, 0], [0, np.nan]])},
    {"index": np.array([4, 7])},
    {"action_mask": np.array([[True, False], [False, False]])},
]
BAD_FORMS = [
    {"camera": np.zeros((2, 3, 16, 16), np.uint8)},
    {"camera": np.full((2, 16, 16, 3), 0.5)},
    {"index": np.array([4, 4.5])},
    {"x": np.zeros(4, np.float32)},
    {"x": np.zeros((1, 2, 2), np.float32)},
    {"x": np.full((2, 2), 1e300)},
]


@pytest.mark.parametrize("suffix", [".pt2", ".onnx"])
def test_an_export_accepts_and_refuses_what_predict_does(suffix, tmp_path):
    policy = fit(Varied, *TINY_TRPO, "network.channels=[2]", folder=tmp_path).policy
    path = tmp_path / f"policy{suffix}"
    if suffix == ".onnx":
        onnxruntime = pytest.importorskip("onnxruntime")
        policy.export(path)
        exported = partial(onnxruntime.InferenceSession(path).run, None)
        accepted = [{}]
    else:
        names, module = policy.export(path), torch.export.load(path).module()
        accepted = [{}, {"camera": np.full((2, 16, 16, 3), 7.0)}, {"x": np.ones((2, 2), int)}]

        def exported(arrays):
            return [module(*(torch.tensor(arrays[name]) for name in names))]

    for change in accepted:
        assert (
            exported(GOOD | change)[0].tolist() == policy.predict(GOOD | change).tolist() == [0, 1]
        )
    for change in BAD_VALUES + BAD_FORMS:
        with pytest.raises(RunError):
            policy.predict(GOOD | change)
        with pytest.raises(Exception, match=r"(?i)observation|mask|size|invalid|out of"):
            exported(GOOD | change)


class Scaled(Cue):
    def __init__(self, guess):
        super().__init__()
        self.action_space, self.guess = box(-np.inf, np.inf), guess


def test_an_unbounded_action_stays_of_order_one_where_more_does_nothing(tmp_path):
    fit(partial(Scaled, lambda a: np.clip(a[0], -0.5, 0.5)), *WPO, folder=tmp_path)
    actions = load(tmp_path).predict(np.linspace(-0.8, 0.8, 50).reshape(-1, 1))[:, 0]
    assert (
        np.abs(np.clip(actions, -0.5, 0.5) - np.linspace(-0.8, 0.8, 50).clip(-0.5, 0.5)).mean()
        < 0.15
    )
    assert np.abs(actions).mean() < 3


def test_an_unbounded_action_reaches_far(tmp_path):
    steady = ["total_frames=3000", "algo.lr=3e-3"]
    policy = fit(partial(Scaled, lambda a: a[0] / 20), *WPO, *steady, folder=tmp_path).policy
    assert policy.predict([0.8])[0] > 8
