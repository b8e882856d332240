"""What the trainer adds to the loss: its schedule, its average and its scale of rewards."""

import cue
import pytest
import torch
from commands import CLOCK, QUICK, TINY, resume, run, run_evaluate
from folders import actor_weights, chosen, config, flattened, metric, saved, starting_with
from gymnasium import spaces
from toy_envs import Clock

from torchrl_wpo import fit

# The first update comes at frame 200, and each is followed by a checkpoint.
ONE_BY_ONE = [*TINY, "algo.updates_per_step=0.01", "checkpoint.interval=100", "checkpoint.keep=9"]


def loss_state(folder, frames=None):
    return saved(folder, frames)["learner"]["loss"]


def test_a_step_of_the_critics_leaves_the_actor_its_target_and_alpha(tmp_path):
    """The first update is whole, so Adam has momentum in the second."""
    run(tmp_path, *ONE_BY_ONE, "algo.loss.alpha_init=1", "algo.loss.kl_mean_weight=1")
    before, after = (loss_state(tmp_path, frames) for frames in (200, 300))
    for part in ("actor_network_params", "target_actor_network_params", "log_alpha"):
        assert torch.equal(*(flattened(starting_with(state, part)) for state in (before, after)))
    critics = starting_with(after, "qvalue_network_params", "target_qvalue_network_params")
    assert len(critics) == 12
    for name, weight in critics.items():
        assert not torch.equal(weight, before[name]), name


def test_the_actor_moves_in_one_update_of_each_interval(tmp_path):
    run(tmp_path, *TINY, "algo.actor_interval=3")  # 5 updates in each of two batches
    adam = saved(tmp_path)["learner"]["update"]["optimizer"]["state"]
    assert {int(moments["step"]) for moments in adam.values()} == {4, 10}


@pytest.mark.parametrize(
    ("override", "rate"),
    [
        ("seed=0", 0.05),
        ("algo.many_actions=1 algo.critic_normalization=layer", 0.01),
        ("algo.critic_normalization=batch", None),
        ("algo.tau=0.5 algo.critic_normalization=batch", 0.5),
    ],
)
def test_which_critics_have_targets(override, rate, tmp_path):
    run(tmp_path, *ONE_BY_ONE, "total_frames=200", "algo.lr=0.1", *override.split())
    before, after = (loss_state(tmp_path, frames) for frames in (0, 200))
    key = "qvalue_network_params.module.output.bias"
    assert chosen(tmp_path)["algo"]["tau"] == rate
    if rate is None:
        assert f"target_{key}" not in after
    else:
        torch.testing.assert_close(after[f"target_{key}"], before[key].lerp(after[key], rate))


@pytest.mark.parametrize(
    ("actions", "expected"), [(15, ("layer", 1, 3, 0, 3000)), (16, ("batch", 3, 2, 1, 1000))]
)
def test_the_recipe_follows_the_number_of_actions(actions, expected, tmp_path):
    def make():
        env = Clock()
        env.action_space = spaces.Box(-1, 1, (actions,))
        return env

    fit(make, *QUICK, total_frames=30_000, callbacks=lambda _: True, folder=tmp_path)
    algo = config(tmp_path)["algo"] | chosen(tmp_path)["algo"]
    keys = "critic_normalization n_steps actor_interval replay_recency warmup_frames"
    assert tuple(map(algo.get, keys.split())) == expected


class Falling(Clock):
    """Its episodes end by a time limit, until the step ``falls_from``."""

    def __init__(self, falls_from):
        super().__init__(truncate=True)
        self.falls_from = falls_from

    def step(self, action):
        self.truncate = self.steps < self.falls_from
        return super().step(action)


@pytest.mark.parametrize("compiles", [False, True])
def test_the_critics_mean_gives_way_to_their_minimum_at_the_first_termination(
    compiles, compiled, tmp_path
):
    def weights(name, falls_from, ensemble):
        options = [f"update.compile={compiles}", f"algo.loss.ensemble={ensemble}", "env.num_envs=1"]
        options += ["checkpoint.interval=100", "algo.actor_interval=1"]
        fit(lambda: Falling(falls_from), *TINY, *options, folder=tmp_path / name)
        return [actor_weights(tmp_path / name, frames) for frames in (200, 300)]

    automatic, mean = weights("auto", 250, "auto"), weights("mean", 250, "mean")
    assert torch.equal(automatic[0], mean[0])
    assert not torch.equal(automatic[1], mean[1])
    assert torch.equal(weights("early", 0, "auto")[1], weights("min", 0, "min")[1])


def test_the_unit_of_the_rewards_does_not_change_what_is_learned(tmp_path):
    moves = []
    for unit in (1e2, 1e7):
        folder, env = tmp_path / str(unit), "env.factory=toy_envs.pendulum"
        run(folder, *TINY, env, f"+env.kwargs.unit={unit}", "update.bfloat16=false")
        moves.append(actor_weights(folder) - actor_weights(folder, 0))
    assert (moves[0] - moves[1]).norm() < 0.01 * moves[0].norm()


@pytest.mark.parametrize(("alpha", "expected"), [("0.2", 0.2), ("auto", 0.004 * 2 / 0.6 / 6)])
def test_alpha_is_in_the_rewards_units(alpha, expected, tmp_path):
    """The horizon is 1/0.6, and a fifth of the steps terminate, at a loss of half of that."""
    fixed = [f"algo.loss.alpha_init={alpha}", "algo.loss.fixed_alpha=true", "algo.gamma=0.5"]
    run(tmp_path, *TINY, CLOCK, *fixed)
    assert metric(tmp_path, "train/alpha")[-1][1] == pytest.approx(expected, rel=1e-4)


def test_alpha_does_not_sink_while_a_task_pays_nothing(tmp_path):
    unpaid = ["env.factory=toy_envs.pendulum", "+env.kwargs.unit=0", "total_frames=1000"]
    run(tmp_path, *TINY, *unpaid, "algo.lr=1", "algo.loss.target_entropy=-1e3")
    scale = saved(tmp_path)["learner"]["rewards"]["scale"]
    assert loss_state(tmp_path)["log_alpha"].exp() / scale > 1e-7


def test_the_policy_that_is_evaluated_is_the_running_average(tmp_path, capsys):
    averaged, latest, returns = tmp_path / "averaged", tmp_path / "latest", {}
    for folder, steps in ((averaged, 400), (latest, 0)):
        run(folder, *TINY, f"algo.averaging_steps={steps}", "algo.lr=0.1")
        returns[folder] = resume(folder, "total_frames=400")["eval_return"]
    before, after = (saved(averaged, frames)["agent"] for frames in (300, 400))
    old, new = (flattened(starting_with(agent, "network.")) for agent in (before, after))
    torch.testing.assert_close(new, 0.75 * old + 0.25 * actor_weights(averaged))
    assert after["normalizer.count"] == 400
    # The two runs would differ if the average also collected.
    assert torch.equal(actor_weights(averaged), actor_weights(latest))
    assert returns[averaged] != returns[latest]

    capsys.readouterr()
    run_evaluate(averaged)
    assert float(capsys.readouterr().out.split()[1]) == pytest.approx(returns[averaged], abs=0.02)


@pytest.mark.parametrize(
    "paid",
    [{"shift": 1e3}, {"shift": -1e3}, {"scale": 1e6}, {"scale": 1e-6}],
    ids=str,
)
def test_learning_does_not_depend_on_how_rewards_are_paid(paid, tmp_path):
    overrides = [*cue.WPO, *cue.with_form("Paid", **paid)]
    score = run(tmp_path, *overrides)["eval_return"]
    assert (score - paid.get("shift", 0)) / paid.get("scale", 1) > -0.02
