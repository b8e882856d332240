"""The advantages and the trust region of the algorithms that learn from each batch once."""

import pytest
import torch
from commands import CLOCK, TINY_ON_POLICY, TINY_TRPO, run
from folders import chosen, metric
from torch import nn
from torchrl.objectives import ClipPPOLoss

from torchrl_wpo import fit

SIGNS = "env.factory=action_envs.Signs"


@pytest.mark.parametrize(
    ("overrides", "limit"),
    [
        (["env.name=Acrobot-v1"], 0.01),  # one choice, of three classes
        (["env.name=Pendulum-v1"], 0.01),
        ([SIGNS, "+env.kwargs.kind=hybrid"], 0.02),
        ([SIGNS, "+env.kwargs.kind=nested"], 0.025),
        ([SIGNS, "+env.kwargs.kind=nested", "algo.loss.max_kl=0.004"], 0.004),
    ],
)
def test_the_automatic_kl_limit_grows_with_the_actions_entries(overrides, limit, tmp_path):
    run(tmp_path, *TINY_TRPO, *overrides)
    assert chosen(tmp_path)["algo"]["loss"]["max_kl"] == limit
    assert limit / 2 < max(kl for _, kl in metric(tmp_path, "train/kl")) <= limit


class KnownValues(nn.Module):
    """A value of 1 at time 0, and of 100 afterwards."""

    def __init__(self):
        super().__init__()
        self.offset = nn.Parameter(torch.zeros(1))

    def forward(self, time):
        return 1 + 99 * time.sign() + self.offset


def test_advantages_stop_at_a_truncation(before_each_call, tmp_path):
    """The last of an episode's two steps still counts the value of the state that it reaches."""
    batches = []
    before_each_call(ClipPPOLoss, "forward", lambda _, batch: batches.append(batch.clone()))
    env = [CLOCK, "+env.kwargs.length=2", "+env.kwargs.truncate=true", "env.num_envs=2"]
    algo = {"gamma": 0.5, "gae_lambda": 1, "epochs": 1, "normalize_observations": False}
    overrides = ["algo=ppo", *TINY_ON_POLICY, *env, "total_frames=100"]
    fit(*overrides, algo=algo, critic=KnownValues(), folder=tmp_path)
    (batch,) = batches
    last = 1 + 0.5 * 100 - 100
    first = 1 + 0.5 * 100 - 1 + 0.5 * last
    assert torch.equal(batch["advantage"], torch.where(batch["observation"] == 0, first, last))


def test_the_logged_kl_of_trpo_is_within_its_limit(tmp_path):
    run(tmp_path, *TINY_TRPO)
    assert all(0.002 < kl <= 0.01 for _, kl in metric(tmp_path, "train/kl"))
