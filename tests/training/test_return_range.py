"""The range of the categorical critics, under offsets and freak rewards."""

import tempfile
from pathlib import Path

import numpy as np
import pytest
from commands import NO_UPDATES
from folders import saved
from hypothesis import Phase, example, given, settings
from hypothesis import strategies as st
from toy_envs import Clock

from torchrl_wpo import fit

few_examples = settings(max_examples=6, phases=[Phase.explicit, Phase.generate])  # each is a run
NOISE = np.random.default_rng(0).uniform(-1, 0, 4000)


class Scripted(Clock):
    """Pays the given rewards in turn."""

    def __init__(self, rewards, **options):
        super().__init__(**options)
        self.rewards = rewards

    def step(self, action):
        observation, _, *flags = super().step(action)
        return observation, float(self.rewards[(self.steps - 1) % len(self.rewards)]), *flags


def range_after(rewards, length=50, truncate=True, **algo):
    """The centre of the critics' values, and the distance from it that they cover."""
    overrides = [*NO_UPDATES, "env.num_envs=1", f"total_frames={len(rewards)}", "eval.episodes=1"]
    make = lambda: Scripted(rewards, length=length, truncate=truncate)  # noqa: E731
    with tempfile.TemporaryDirectory() as folder:
        fit(make, *overrides, algo={"gamma": 0.9} | algo, folder=folder)
        state = saved(Path(folder))["learner"]["loss"]
    return np.array([state[f"critic_objective.scaler.{x}"].item() for x in ("center", "scale")])


def with_freaks(rewards, steps, size):
    rewards = rewards.copy()
    rewards[list(steps)] = size
    return rewards


@pytest.fixture(scope="module")
def plain():
    return range_after(NOISE[:400])


@few_examples
@given(st.lists(st.floats(1, 2, width=32), min_size=3, max_size=12), st.sampled_from([1, -100]))
@example([1.0, 1.09, 1.003, 1.05], 1000)
def test_it_holds_the_return_from_every_step_of_an_episode(sizes, unit):
    rewards = unit * np.array(sizes)
    center, scale = range_after(np.tile(rewards, 3), len(sizes), False, gamma=1, frames_per_batch=3)
    assert np.abs(rewards[::-1].cumsum() - center).max() <= 1.001 * scale


@pytest.mark.parametrize("offset", [100, -3])
def test_an_offset_moves_only_the_centre(offset, plain):
    assert range_after(NOISE[:400] + offset) - plain == pytest.approx([10 * offset, 0], abs=1e-3)


@few_examples
@given(st.sets(st.integers(0, 399), min_size=1, max_size=4), st.sampled_from([-1e4, 1e6]))
@example({0, 1, 2}, -1e4)
@example({0, 65, 236}, 1e6)
def test_a_few_freaks_are_left_out(plain, steps, size):
    assert range_after(with_freaks(NOISE[:400], steps, size)) == pytest.approx(plain, rel=0.2)


def test_a_large_reward_counts_while_it_recurs_and_the_range_then_shrinks(plain):
    rewards = with_freaks(NOISE, range(50, 400, 30), -1e4)
    center, scale = range_after(rewards[:400])
    assert center - scale <= -1e4
    assert range_after(rewards[:1000]) == pytest.approx(plain, rel=0.3)


@pytest.mark.parametrize("cost", [0, 1e-3])
def test_a_goal_that_has_paid_once_counts(cost):
    center, scale = range_after(with_freaks(np.full(400, -cost), [250], 100))
    assert center + scale >= 100


def test_a_goal_that_ends_an_episode_counts_beside_a_dense_reward():
    center, scale = range_after(with_freaks(NOISE[:400], [249], 1000), truncate=False)
    assert center + scale >= 1000


def test_a_reward_that_has_counted_goes_on_counting_as_it_grows_rarer():
    center, scale = range_after(with_freaks(NOISE[:700], [200, 210, 220, 230, 240, 390], -1e4))
    assert center - scale <= -1e4


def test_a_saved_runs_range_leaves_out_one_freak_and_the_reward_nearest_to_zero():
    rewards, algo = [1e6, 1, 1, 2, 2, 1], {"gamma": 1e-9, "frames_per_batch": 2}
    assert range_after(rewards, 6, False, reward_rules="extremes", **algo) == pytest.approx([1, 1])
