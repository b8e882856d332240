"""One reading cannot blind a policy, and a rare value still carries its information."""

import pickle

import gymnasium as gym
import numpy as np
import pytest
import torch
from guesses import QUICKER, SMALL, Aim, error_of
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st

from torchrl_wpo import fit
from torchrl_wpo.modules import Normalizer

WPO = [*QUICKER, "env.num_envs=1"]
TRPO = [*SMALL, "algo=trpo", "env.num_envs=4", "algo.frames_per_batch=400", "total_frames=4800"]
faults = st.sampled_from([65535.0, -9999.0, 1e30])


def updated(rows, size):
    normalizer = Normalizer(rows.shape[1])
    for part in rows.split(size):
        normalizer.update(part)
    return normalizer


@given(st.sets(st.integers(0, 499), min_size=1, max_size=4), faults, st.sampled_from([9, 100, 500]))
def test_faulty_readings_leave_the_scale_of_the_others(steps, fault, size):
    rows = 3 + torch.randn(500, 2, generator=torch.Generator().manual_seed(0))
    clean = rows.clone()
    rows[list(steps), 0] = fault
    normalizer = updated(rows, size)
    scores = normalizer(clean)
    assert scores.std(0).tolist() == pytest.approx([1, 1], abs=0.15)
    assert scores.mean(0).abs().max() < 0.3
    assert 10 < normalizer(rows)[:, 0].abs().max() < 100


def test_a_fault_in_one_reading_of_twenty_is_still_no_part_of_the_bulk():
    rows = torch.randn(2000, 1)
    rows[::20] = 65535
    assert updated(rows, 100).scale.item() == pytest.approx(1, abs=0.1)


@pytest.mark.parametrize("period", [100, 1000])
@pytest.mark.parametrize("fault_at", [None, 5, 12_345])
def test_a_rare_flag_has_a_scale_whenever_a_fault_comes(period, fault_at):
    rows = torch.zeros(20_000, 1)
    rows[50::period] = 1
    if fault_at is not None:
        rows[fault_at] = 65535
    unset, is_set = updated(rows, 100)(torch.tensor([[0.0], [1.0]]))
    assert unset.abs() < 0.2
    assert 5 < is_set < 40


@pytest.mark.parametrize(("start", "length"), [(200, 30), (1000, 150), (5, 40)])
def test_a_burst_of_faults_is_forgotten_once_it_is_rare(start, length):
    rows = torch.randn(start + 30 * length, 1)
    rows[start : start + length] = 65535
    assert updated(rows, 100).scale.item() == pytest.approx(1, abs=0.2)


@pytest.mark.parametrize("unit", [1e-30, 1e22, 1e30])
def test_no_unit_makes_every_reading_an_outlier(unit):
    normalizer, rows = Normalizer(1, epsilon=1e-70), unit * torch.randn(200, 1)
    normalizer.update(rows)
    assert normalizer(rows).std().item() == pytest.approx(1, abs=0.01)


def test_a_feature_whose_values_grow_for_good_gets_their_scale():
    rows = torch.cat([1e-3 * torch.randn(1000, 1), torch.randn(3000, 1)])
    assert updated(rows, 100).scale.item() == pytest.approx(0.85, abs=0.1)


def test_a_normaliser_from_before_the_counts_acts_as_it_did_and_goes_on():
    rows = 5 + 2 * torch.randn(1000, 2)
    old, loaded = updated(rows, 100), Normalizer(2)
    del old.origin, old.distances, old.flattens
    scores = (100 * rows - old.mean.float()) / old.scale
    expected = torch.where(
        scores.abs() > 10, 10 * scores.sign() * (1 + (scores.abs() / 10).log()), scores
    )
    loaded.load_state_dict(old.state_dict())
    for normalizer in (loaded, pickle.loads(pickle.dumps(old))):
        torch.testing.assert_close(normalizer(100 * rows), expected)
        normalizer.update(torch.tensor([[5.0, 65535.0], [5.001, 5.0]]))
        torch.testing.assert_close(normalizer.scale, old.scale, rtol=0.01, atol=0)


@pytest.mark.parametrize(
    ("algo", "readings", "dtype"),
    [
        (WPO, {30: 65535}, np.float32),
        (TRPO, {30: 65535}, np.float32),
        (WPO, {2: 1e12}, np.float64),  # the observation from which the others are measured
    ],
)
def test_one_faulty_reading_does_not_blind_the_policy(algo, readings, dtype, tmp_path):
    result = fit(lambda: Aim(readings=readings, dtype=dtype), *algo, folder=tmp_path)
    assert error_of(result.policy) < 0.12


class Signalled(gym.Env):
    """In a ``share`` of the steps, one element is set, and the best action is then 0.5."""

    action_space = spaces.Box(-1, 1, (1,))

    def __init__(self, space, share):
        self.observation_space, self.share = space, share

    def shown(self, is_set):
        seen = np.zeros(self.observation_space.shape, self.observation_space.dtype)
        seen.flat[seen.size // 3] = is_set * self.observation_space.high.max()
        return seen

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.is_set = self.np_random.random() < self.share
        return self.shown(self.is_set), {}

    def step(self, action):
        return self.shown(False), -(float(action[0] + 0.5 - self.is_set) ** 2), True, False, {}


@pytest.mark.parametrize(
    ("space", "share", "options"),
    [
        (spaces.Box(0, 1, (3,)), 0.01, ["total_frames=3000", "algo.warmup_frames=2000"]),
        (spaces.Box(0, 1, (16, 16, 1)), 0.5, ["network.channels=[4]"]),
        (
            spaces.Box(0, 255, (16, 16, 1), np.uint8),
            0.5,
            ["network.channels=[4]"],
        ),
    ],
)
def test_a_rare_flag_and_one_lit_pixel_are_learned(space, share, options, tmp_path):
    env = Signalled(space, share)
    policy = fit(lambda: Signalled(space, share), *QUICKER, *options, folder=tmp_path).policy
    assert policy.predict(env.shown(True)) - policy.predict(env.shown(False)) > 0.6
