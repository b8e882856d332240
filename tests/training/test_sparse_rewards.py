"""The search for a sparse reward, in which random actions are held for several steps."""

import numpy as np
import pytest
from commands import TINY, resume, run
from folders import by_environment, replay
from toy_envs import Numbered

from torchrl_wpo import fit

FEW_UPDATES = [*TINY, "algo.updates_per_step=0.001", "eval.interval=1e6"]


class Sparse(Numbered):
    """Pays a constant less a charge for the action, and 1 more in the step ``paid``."""

    def __init__(self, paid=None, actions="box"):
        super().__init__(length=10**6, actions=actions)
        self.paid = paid

    def step(self, action):
        observation, _, *flags = super().step(action)
        reward = 1000.0
        if self.action_space.shape:
            reward -= 0.1 * float(np.square((action - [1, 2.25]) / [2, 0.25]).sum())
        if self.steps == self.paid:
            reward += 1
        return observation, reward, *flags


def repeated_shares(folder):
    """For each batch of 100 frames, the share of the actions that repeat the one before."""
    actions = by_environment(replay(folder))["action"]
    batches = actions.reshape(4, actions.shape[1] // 25, 25, -1)
    return (batches.diff(dim=2) == 0).all(-1).float().mean((0, 2))


@pytest.mark.parametrize(("paid", "end"), [(0, 0), (100, 0), (400, 800), (700, 1100), (None, 1100)])
def test_it_lasts_to_twice_the_frame_of_the_first_reward(paid, end, tmp_path):
    """The state first earns a reward in the batch that starts at the frame ``paid``."""
    step = None if paid is None else paid // 4 + 12
    algo = {"warmup_frames": 300, "search_frames": 800, "replay_size": 2000}
    fit(lambda: Sparse(step), *FEW_UPDATES, algo=algo, total_frames=1300, folder=tmp_path)
    shares = repeated_shares(tmp_path)
    searched = [100 * batch for batch, share in enumerate(shares) if share > 0]
    assert searched == list(range(300, end, 100))
    assert (shares[shares > 0] > 0.5).all()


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
