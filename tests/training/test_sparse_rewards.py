"""The search for a sparse reward, which the user chooses, and which leaves the policy its turn."""

import numpy as np
import pytest
from commands import TINY, refusal, resume, run
from folders import by_environment, metric, replay
from guesses import QUICKER, Price
from toy_envs import Numbered

from torchrl_wpo import fit

FEW_UPDATES = [*TINY, "algo.updates_per_step=0.01", "eval.interval=1e6"]
UNJUDGED = ["eval.episodes=0", "eval.interval=auto"]
SUGGESTION = "algo.search_frames=auto looks for it"


class Sparse(Numbered):
    """Pays a constant less a charge for the action, and 1 more in each of the steps ``paid``."""

    def __init__(self, paid=(), charge=0.1, **options):
        super().__init__(length=25, truncate=True, **options)
        self.paid, self.charge = paid, charge

    def step(self, action):
        observation, _, *flags = super().step(action)
        charge = self.charge * float(np.square(action).sum())
        return observation, 10.0 - charge + (self.steps in self.paid), *flags


def searched_episodes(folder):
    """For each copy and episode, whether every action lay at a bound."""
    actions = by_environment(replay(folder))["action"]
    return (actions.abs() == 1).reshape(len(actions), -1, 25 * 2).all(-1).int().tolist()


def test_the_policy_and_the_search_take_turns_until_its_last_frame(tmp_path):
    fit(Sparse, *FEW_UPDATES, "algo.search_frames=400", total_frames=600, folder=tmp_path)
    assert searched_episodes(tmp_path) == [[0, 1, 0, 1, 0, 0], [1, 0, 1, 0, 0, 0]] * 2
    assert [share for _, share in metric(tmp_path, "train/random_actions")] == [0.5] * 3 + [0] * 2
    held = by_environment(replay(tmp_path))["action"][1, :25]
    assert (held.diff(dim=0) == 0).all(-1).float().mean() > 0.5


def test_workers_follow_the_search(quick_workers, tmp_path):
    workers = ["collector=sync", "collector.workers=1", "env.num_envs=2", "total_frames=200"]
    fit(Sparse, *FEW_UPDATES, "algo.search_frames=100", *workers, folder=tmp_path)
    assert searched_episodes(tmp_path) == [[0, 1, 0, 0], [1, 0, 0, 0]]


def test_a_run_that_has_seen_no_goal_suggests_it_and_can_be_resumed_with_it(tmp_path, capsys):
    run(tmp_path, *TINY, "env.name=MountainCarContinuous-v0")
    assert capsys.readouterr().out.count(SUGGESTION) == 1
    for total in (400, 600):  # its frames count from here, and only once
        resume(tmp_path, f"total_frames={total}", "algo.search_frames=200")
    assert [share for _, share in metric(tmp_path, "train/random_actions")][:4] == [0, 0, 0.5, 0.5]
    assert (replay(tmp_path)["action"][500:].abs() < 1).all()


def test_the_turn_changes_within_an_episode_that_never_ends(tmp_path):
    options = [
        "env.num_envs=1",
        "total_frames=2100",
        "algo.search_frames=auto",
        "algo.replay_size=3e3",
    ]
    fit(lambda: Numbered(length=10**6), *FEW_UPDATES, *options, folder=tmp_path)
    at_bounds = (replay(tmp_path)["action"].abs() == 1).all(-1)
    assert at_bounds.nonzero().flatten().tolist() == list(range(1000, 2000))


@pytest.mark.parametrize(
    ("make", "suggests"),
    [
        (Sparse, True),
        (lambda: Sparse([30], charge=0), True),
        (lambda: Sparse(range(0, 100, 5)), False),
        (Price, False),
        ("Pendulum-v1", False),
    ],
)
def test_it_is_suggested_only_where_nearly_all_rewards_are_alike(make, suggests, tmp_path, capsys):
    fit(make, *FEW_UPDATES, folder=tmp_path)
    assert (SUGGESTION in capsys.readouterr().out) == suggests
    assert (replay(tmp_path)["action"].abs() < 1).all()


@pytest.mark.parametrize("search", [0, 10_000])
def test_with_no_evaluation_the_result_describes_the_policy(search, tmp_path):
    """Random prices at the bounds would earn −2.5."""
    options = [*QUICKER, *UNJUDGED, f"algo.search_frames={search}", "algo.gamma=0.5"]
    assert fit(Price, *options, folder=tmp_path).eval_return > 3


def test_it_is_refused_where_a_mask_may_forbid_a_held_action(tmp_path):
    masked = ["env.factory=cue.Masked", "algo.search_frames=100"]
    assert "mask" in refusal(run, tmp_path, *TINY, *masked)
