"""What the trainer adds to the loss: its replay, its schedule and its scale of rewards."""

import cue
import pytest
import torch
from commands import CLOCK, TINY, build, metric, reopened, resume, run, run_evaluate
from hypothesis import given
from hypothesis import strategies as st
from pipelines import transitions, weights
from tensordict import TensorDict

from torchrl_wpo.collectors.evaluation import episode_returns
from torchrl_wpo.data.replay import Replay
from torchrl_wpo.modules.normalizers import ReturnRange


@pytest.mark.parametrize("written", [3, 4, 10])
@pytest.mark.parametrize(
    ("recency", "odds"), [(0, [1, 1, 1, 1]), (1, [1, 3, 5, 7]), (2, [1, 7, 19, 37])]
)
def test_newer_rows_are_drawn_more_often(written, recency, odds):
    replay = Replay(4, 1, torch.device("cpu"), recency)
    for number in range(written):
        replay.extend(TensorDict(action=[number], batch_size=[1]))
    counts = replay.draw(100_000)["action"].bincount()[-4:]
    expected = torch.tensor(odds[:written])
    torch.testing.assert_close(counts / 100_000, expected / expected.sum(), atol=0.006, rtol=0)


def test_a_step_of_the_critics_leaves_the_actor_and_alpha(tmp_path):
    learner = build(tmp_path, *TINY).learner
    batch = transitions(16).set("action", torch.rand(16, 1))
    learner.update(batch)  # so that Adam has momentum
    before = {name: weight.clone() for name, weight in learner.loss.named_parameters()}
    learner.update.critics(batch)
    for name, weight in learner.loss.named_parameters():
        assert torch.equal(weight, before[name]) != name.startswith("qvalue")


def test_the_actor_moves_in_one_update_of_each_interval(tmp_path):
    run(tmp_path, *TINY, "algo.actor_interval=3")  # 5 updates in each of two batches
    state = reopened(tmp_path).learner.update.optimizer.state
    assert {int(moments["step"]) for moments in state.values()} == {4, 10}


@pytest.mark.parametrize(
    ("override", "rate"),
    [
        ("seed=0", 0.05),
        ("algo.tau=auto", 0.01),
        ("algo.tau=auto algo.critic_normalization=batch", None),
        ("algo.tau=0.5 algo.critic_normalization=batch", 0.5),
    ],
)
def test_which_critics_have_targets(override, rate, tmp_path):
    learner, key = build(tmp_path, *TINY, *override.split()).learner, ("module", "output", "bias")
    before = learner.loss.qvalue_network_params[key].clone()
    learner.update(transitions(16).set("action", torch.rand(16, 1)))
    expected = before.lerp(learner.loss.qvalue_network_params[key], rate or 1)
    torch.testing.assert_close(learner.loss.target_qvalue_network_params[key], expected)
    assert learner.loss.delay_qvalue == (rate is not None)


def test_the_unit_of_the_rewards_does_not_change_what_is_learned(tmp_path):
    moves = []
    for unit in (1e2, 1e7):
        overrides = [*TINY, "env.factory=toy_envs.pendulum", f"+env.kwargs.unit={unit}"]
        before = weights(build(tmp_path, *overrides).agent)
        run(tmp_path / str(unit), *overrides, "update.bfloat16=false")
        moves.append(weights(reopened(tmp_path / str(unit)).agent) - before)
    assert (moves[0] - moves[1]).norm() < 0.01 * moves[0].norm()


@pytest.mark.parametrize(("alpha", "expected"), [("0.2", 0.2), ("auto", 0.002 * (1.9375 - 1))])
def test_alpha_is_in_the_rewards_units(alpha, expected, tmp_path):
    """The largest return is 1.9375, and no return is below the reward of 1."""
    fixed = [f"algo.loss.alpha_init={alpha}", "algo.loss.fixed_alpha=true", "algo.gamma=0.5"]
    run(tmp_path, *TINY, CLOCK, *fixed)
    assert metric(tmp_path, "train/alpha")[-1][1] == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize(
    ("override", "largest_value"),
    [
        ("+env.kwargs.truncate=true", 1 / (1 - 0.8)),
        ("algo.loss.alpha_init=30", 1 + 30 * 2 / (1 - 0.8)),
    ],
)
def test_the_support_covers_time_limits_and_a_large_entropy_bonus(
    override, largest_value, tmp_path
):
    run(tmp_path, *TINY, CLOCK, "algo.gamma=0.8", override)
    returns = reopened(tmp_path).learner.reward_scaler
    assert (returns.center + returns.scale).item() == pytest.approx(largest_value)


def test_alpha_does_not_sink_while_a_task_pays_nothing(tmp_path):
    run(
        tmp_path,
        *TINY,
        "env.factory=toy_envs.pendulum",
        "+env.kwargs.unit=0",
        "algo.lr=1",
        "algo.loss.target_entropy=-1e3",
        "total_frames=1000",
    )
    learner = reopened(tmp_path).learner
    assert learner.loss.log_alpha.exp() / learner.reward_scaler.scale > 1e-7


def test_the_policy_that_is_evaluated_is_the_running_average(tmp_path, capsys):
    run(tmp_path, *TINY, "algo.averaging_steps=400", "algo.lr=0.1")
    before = reopened(tmp_path)
    reported = resume(tmp_path, "total_frames=400")["eval_return"]
    after = reopened(tmp_path)
    expected = 0.75 * weights(before.evaluated) + 0.25 * weights(after.agent)
    torch.testing.assert_close(weights(after.evaluated), expected)
    assert torch.equal(weights(after.acting), weights(after.agent))
    assert after.evaluated.normalizer.count == 400

    capsys.readouterr()
    run_evaluate(tmp_path)
    assert float(capsys.readouterr().out.split()[1]) == pytest.approx(reported, abs=0.02)
    returns = [
        episode_returns(a, after.eval_env, after.envs.episodes())
        for a in (after.evaluated, after.agent)
    ]
    assert returns[0].mean() == reported != returns[1].mean()


@pytest.mark.parametrize(
    "paid",
    [{"shift": 1e3}, {"shift": -1e3}, {"scale": 1e6}, {"scale": 1e-6}, {"freak": 1e4}],
    ids=str,
)
def test_learning_does_not_depend_on_how_rewards_are_paid(paid, tmp_path):
    score = run(tmp_path, *cue.WPO, *cue.with_form("Paid", **paid), "env.num_envs=1")["eval_return"]
    assert (score - paid.get("shift", 0)) / paid.get("scale", 1) > -0.02


@given(
    st.lists(st.floats(-100, 100, width=32), min_size=3, max_size=12),
    st.sampled_from([-1e3, 0, 1e3]),
)
def test_a_range_holds_every_return_of_an_episode_whose_rewards_have_one_sign(rewards, shift):
    rewards, returns = torch.tensor(rewards * 2).abs().add(abs(shift)), ReturnRange(gamma=1)
    rewards = rewards * (-1 if shift < 0 else 1)
    for part in rewards.view(-1, 1).split(3):
        returns.update(part, torch.zeros_like(part, dtype=torch.bool))
    for _ in range(2):
        returns.update(rewards.view(-1, 1), torch.arange(len(rewards)).flip(0).view(-1, 1) == 0)
    to_go = rewards.flip(0).cumsum(0)
    assert (to_go - returns.center).abs().max() <= 1.001 * returns.scale
    assert returns.center.abs() == rewards.abs().min()


def test_a_freak_among_the_very_first_rewards_is_left_out():
    returns = ReturnRange()
    for rewards in ([1e6, 1.0], [1.0, 2.0, 2.0, 1.0]):
        returns.update(torch.tensor(rewards)[:, None], torch.ones(len(rewards), 1).bool())
    assert (returns.center, returns.scale) == (1, pytest.approx(1))
