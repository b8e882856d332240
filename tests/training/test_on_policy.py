"""The advantages and the trust region of the algorithms that learn from each batch once."""

import counting
import cue
import pytest
import torch
from commands import CLOCK, TINY_ON_POLICY, TINY_TRPO, run
from folders import chosen, metric, result, saved
from torch import nn
from torchrl.objectives import ClipPPOLoss

from torchrl_wpo import NPGLoss, fit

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


COUNTED = [*TINY_TRPO, "algo.normalize_observations=false", "algo.frames_per_batch=24"]
COUNTED += ["total_frames=96", "eval.share_env=false"]


def test_centred_targets_stand_for_the_true_returns(before_each_call, tmp_path):
    """Each batch holds two whole episodes of each copy, and the second terminates."""
    batches = []
    before_each_call(NPGLoss, "forward", lambda _, batch: batches.append(batch[:24].clone()))
    fit(lambda: counting.Native(True), *COUNTED, "algo.gae_lambda=1", folder=tmp_path)
    moments, rows = saved(tmp_path)["learner"]["returns"], batches[-1]
    targets = moments["mean"] + moments["variance"].sqrt() * rows["value_target"][:, 0]
    _, episode, time = rows["observation"].unbind(-1)
    returns = torch.tensor([1 + 0.99 * 2 + 0.99**2 * 3, 2 + 0.99 * 3, 3])[time.long()]
    ends = episode % 2 == 1
    torch.testing.assert_close(targets[ends].float(), returns[ends])
    assert abs(rows["value_target"].mean()) < 1 < moments["mean"]


def test_a_far_mean_does_not_hide_the_differences_between_states(tmp_path):
    fit(lambda: cue.Paid(shift=1e4), *cue.TRPO, "log_interval=400", folder=tmp_path)
    assert metric(tmp_path, "train/loss_critic")[-1][1] < 2
    assert result(tmp_path)["eval_return"] - 1e4 > -0.05


def test_earlier_states_join_the_batch_with_no_advantage(before_each_call, tmp_path):
    batches = []
    before_each_call(NPGLoss, "forward", lambda _, batch: batches.append(batch.clone()))
    fit(lambda: counting.Native(True), *COUNTED, folder=tmp_path)
    new, earlier = batches[-1].split([24, 12])
    assert earlier["observation"][:, 1].max() < new["observation"][:, 1].min()
    torch.testing.assert_close(earlier["advantage"], batches[-1]["advantage"].mean().expand(12, 1))


def test_the_critic_takes_its_later_steps_on_some_rows(before_each_call, tmp_path):
    sizes = []
    before_each_call(NPGLoss, "critic_loss", lambda _, batch: sizes.append(len(batch)))
    options = ["algo.critic_steps=4", "algo.critic_batch_size=7", "total_frames=100"]
    fit(*TINY_TRPO, *options, folder=tmp_path)
    assert sizes[-3:] == [7, 7, 7]


@pytest.mark.parametrize("algo", ["trpo", "npg"])
@pytest.mark.parametrize(("size", "steps"), [("30", 12), ("null", 3)])
def test_several_natural_steps_share_the_limit_and_are_clipped(
    algo, size, steps, before_each_call, tmp_path
):
    seen = []
    before_each_call(NPGLoss, "forward", lambda loss, rows: seen.append((loss.chosen_clip(), rows)))
    clip = 0.3 if algo == "npg" else 0.2
    passes = ["algo.epochs=3", f"algo.batch_size={size}", "algo.recent_share=0.5"]
    run(tmp_path, *TINY_TRPO, f"algo={algo}", "total_frames=200", *passes)
    assert [float(x) for x, _ in seen] == pytest.approx([clip] * 2 * steps)
    _, uses = torch.cat([rows["action"] for _, rows in seen[steps:]]).unique(return_counts=True)
    assert uses.tolist() == [3] * 150  # with the states of the earlier batch
    limit = 0.003 if algo == "npg" else max(0.01 / steps, 0.003)
    assert chosen(tmp_path)["algo"]["loss"]["max_kl"] == pytest.approx(limit)
    assert algo == "npg" or limit / 3 < metric(tmp_path, "train/kl")[0][1] < 1.3 * limit
