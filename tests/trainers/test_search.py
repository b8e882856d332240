"""The search for a sparse reward."""

import pytest
import torch
from commands import TINY, build, reopened, run

from torchrl_wpo.collectors.explorer import CHOICE
from torchrl_wpo.collectors.search import Search


def searched(paid):
    """The frames after which the search is on, if the state first earns a reward at ``paid``."""
    search, found = Search(start=300, limit=1500), []
    for start in range(0, 3000, 100):
        action = torch.rand(4, 25, 3) - 0.5
        reward = 1000 - 0.1 * action.square().sum(-1, keepdim=True).double()
        reward[0, 0] += start == paid
        search.update(reward, action, torch.tensor(False), range(start, start + 100))
        found += [start + 100] * bool(search.active)
    return found


@pytest.mark.parametrize(("paid", "end"), [(0, 0), (100, 0), (500, 1000), (1200, 1800), (-1, 1800)])
def test_it_lasts_to_twice_the_frame_of_the_first_reward(paid, end):
    assert searched(paid) == list(range(300, end, 100))


@pytest.mark.parametrize(
    ("name", "holds"), [("MountainCarContinuous-v0", True), ("Pendulum-v1", False)]
)
def test_only_a_sparse_task_is_given_held_actions_even_after_a_resume(name, holds, tmp_path):
    run(tmp_path, *TINY, f"env.name={name}")
    actions = reopened(tmp_path).make_collector(0).sample()[CHOICE]
    assert ((actions[:, 1:] == actions[:, :-1]).float().mean() > 0.5) == holds


def test_workers_follow_the_search(tmp_path):
    built = build(tmp_path, *TINY, "env.name=Acrobot-v1", "collector=sync", "collector.workers=1")
    collector = built.make_collector(0)
    try:
        batches, repeats = iter(collector), []
        for active in (False, True):
            built.learner.search.active.fill_(active)
            collector.update_policy_weights_()
            actions = next(batches)[CHOICE]
            repeats.append((actions[..., 1:] == actions[..., :-1]).float().mean())
    finally:
        collector.shutdown()
    assert repeats[0] < 0.6 < repeats[1]
