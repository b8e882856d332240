"""The search for a sparse reward, in which random actions are held for several steps."""

import numpy as np
import pytest
from commands import TINY, resume, run
from folders import by_environment, metric, replay
from gymnasium import spaces
from toy_envs import Numbered

from torchrl_wpo import fit

FEW_UPDATES = [*TINY, "algo.updates_per_step=0.001", "eval.interval=1e6"]


CHARGES = {
    "square, in the policy's units": lambda x: np.square((x - [1, 2.25]) / [2, 0.25]).sum(),
    "square": lambda x: np.square(x).sum(),
    "length": np.linalg.norm,
    "sum of sizes": lambda x: np.abs(x).sum(),
}


class Sparse(Numbered):
    """Pays a constant less a charge for the action, and 1 more in each of the steps ``paid``."""

    def __init__(self, paid=(), actions="box", charge="square", space=None):
        super().__init__(length=10**6, actions=actions)
        self.paid, self.charge = paid, CHARGES[charge]
        self.action_space = space or self.action_space

    def step(self, action):
        observation, _, *flags = super().step(action)
        charge = 0.1 * float(self.charge(action)) if self.action_space.shape else 0
        return observation, 1000.0 - charge + (self.steps in self.paid), *flags


def repeated_shares(folder):
    """For each batch of 100 frames, the share of the actions that repeat the one before."""
    actions = by_environment(replay(folder))["action"]
    batches = actions.reshape(4, actions.shape[1] // 25, 25, -1)
    return (batches.diff(dim=2) == 0).all(-1).float().mean((0, 2))


def searched_batches(make, folder, **algo):
    """The frame at which each batch of held actions began. Four copies share the frames."""
    algo = {"warmup_frames": 300, "search_frames": 800, "replay_size": 2000} | algo
    fit(make, *FEW_UPDATES, algo=algo, total_frames=1300, folder=folder)
    shares = repeated_shares(folder)
    assert (shares[shares > 0] > 0.5).all()
    return [100 * batch for batch, share in enumerate(shares) if share > 0]


@pytest.mark.parametrize(
    ("paid", "end"),
    [
        pytest.param((), 1100, id="never"),
        pytest.param([30], 1100, id="one lucky step in the warm-up"),
        pytest.param(range(0, 400, 10), 0, id="a tenth of the steps"),
        pytest.param(range(130, 140), 600, id="a long stay at the goal"),
        pytest.param([110, 160, 210, 235, 260], 1100, id="too few in all"),
    ],
)
def test_it_lasts_while_rewards_are_rare(paid, end, tmp_path, capsys):
    assert searched_batches(lambda: Sparse(paid), tmp_path) == list(range(300, end, 100))
    said = capsys.readouterr().out
    assert ("from frame 300 random actions search" in said) == bool(end)
    assert (f"from frame {end:,} the policy acts again" in said) == bool(end)
    logged = [frames for frames, share in metric(tmp_path, "train/random_actions") if share]
    assert logged == list(range(400, end + 1, 100))


@pytest.mark.parametrize("charge", CHARGES)
def test_a_charge_for_the_action_is_no_reward_and_held_actions_lie_at_the_bounds(charge, tmp_path):
    space = None if "units" in charge else spaces.Box(0, 1, (2,))
    assert searched_batches(lambda: Sparse(charge=charge, space=space), tmp_path)
    actions = by_environment(replay(tmp_path))["action"][:, 75:275]
    assert sorted(actions.round(decimals=3).unique().tolist()) == [-1, 1]


@pytest.mark.parametrize(("paid", "end"), [(100, 0), (400, 800), (700, 1100)])
def test_a_saved_runs_search_lasts_to_twice_the_frame_of_the_first_reward(paid, end, tmp_path):
    make = lambda: Sparse([paid // 4 + 12], charge="square, in the policy's units")  # noqa: E731
    assert searched_batches(make, tmp_path, reward_rules="extremes") == list(range(300, end, 100))


@pytest.mark.parametrize(
    ("name", "holds"), [("MountainCarContinuous-v0", True), ("Pendulum-v1", False)]
)
def test_only_a_sparse_task_is_given_held_actions_even_after_a_resume(name, holds, tmp_path):
    run(tmp_path, *TINY, f"env.name={name}")
    resume(tmp_path, "total_frames=400")
    distinct = len(replay(tmp_path)["action"][300:].unique())
    assert (distinct < 50) == holds


def test_workers_follow_the_search(quick_workers, tmp_path):
    """Of three choices that are drawn afresh, a third repeat the one before."""
    workers = ["collector=sync", "collector.workers=1"]
    fit(Sparse, *FEW_UPDATES, "+env.kwargs.actions=discrete", *workers, folder=tmp_path)
    warm_up, *searched = repeated_shares(tmp_path)
    assert warm_up < 0.6 < min(searched)
