"""The best checkpoint, stopping at a goal, and starting from another run."""

import shutil
from pathlib import Path

import cue
import gymnasium as gym
import numpy as np
import pytest
import torch
from commands import TINY, TINY_ON_POLICY, TINY_TRPO, run, run_evaluate
from folders import copy_at, metadata, metric, saved, starting_with

from torchrl_wpo import RunError, fit, load

TRPO = [*TINY_TRPO, "eval.interval=100"]
GRU = ["network=gru", "network.sequence_length=4"]


def paying(bonus, first=0):
    """``Cue``, and a callback after which its reward is ``bonus[frames]`` higher."""
    now = [first]

    class Paying(cue.Cue):
        def step(self, action):
            observation, reward, *rest = super().step(action)
            return observation, reward + now[0], *rest

    return Paying, lambda report: now.__setitem__(0, bonus.get(report.frames, 0))


def test_the_best_policy_is_kept_beside_the_last_and_through_a_resume(tmp_path):
    make, change = paying({100: 10})
    policies = {}
    keep = lambda report: policies.update({report.frames: report.policy})  # noqa: E731
    fit(make, *TRPO, callbacks=[change, keep], folder=tmp_path)
    fit(make, resume=tmp_path, total_frames=400, callbacks=keep)
    actions = {frames: policy.predict([0.5]) for frames, policy in policies.items()}
    assert load(tmp_path, checkpoint="best").predict([0.5]) == actions[200] != actions[400]
    assert load(tmp_path).predict([0.5]) == actions[400]
    with pytest.raises(RunError, match="'last' or 'best'"):
        load(tmp_path, "first")
    (tmp_path / "best.torchrl").write_bytes(b"PK")
    with pytest.raises(RunError, match="is damaged"):
        load(tmp_path, "best")
    fit(make, resume=tmp_path, total_frames=500, callbacks=keep)
    assert load(tmp_path, "best").predict([0.5]) == policies[500].predict([0.5])


def test_evaluate_may_choose_the_best(tmp_path, capsys):
    fit(*TRPO, "algo.loss.max_kl=5", "total_frames=600", folder=tmp_path)
    frames, best = max(metric(tmp_path, "eval/return"), key=lambda row: row[::-1])
    run_evaluate(tmp_path, "checkpoint=best")
    said = capsys.readouterr().out
    assert f"return {best:.2f}" in said
    assert f"after {frames} frames" in said


def test_a_callbacks_metric_outlives_a_resume(tmp_path):
    def falling(report):
        if "eval/return" in report.metrics:
            report.metrics["eval/mine"] = 1000 - report.frames

    options = {"callbacks": falling, "eval.metric": "mine"}
    first = fit(cue.Cue, *TRPO, **options, folder=tmp_path)
    assert fit(cue.Cue, **options, resume=tmp_path).metrics["eval/mine"] == 1000 - first.frames
    fit(cue.Cue, "eval.episodes=3", "total_frames=500", **options, resume=tmp_path)
    assert metadata(tmp_path / "best.torchrl")["best"]["metrics"]["mine"] == 900


def test_another_eval_env_judges_the_best_policy_again(tmp_path):
    fit(cue.Cue, *TRPO, eval_env=paying({}, first=100)[0], folder=tmp_path)
    make, change = paying({300: 0, 400: 7})
    fit(cue.Cue, eval_env=make, callbacks=change, total_frames=500, resume=tmp_path)
    assert 5 < metadata(tmp_path / "best.torchrl")["best"]["metrics"]["return"] < 8


def test_a_run_that_has_reached_its_goal_goes_on_only_to_a_higher_one(tmp_path):
    command = [*TRPO, "stop.eval_return=-1e4"]
    assert fit(*command, folder=tmp_path).frames == fit(*command, resume=tmp_path).frames == 100
    assert fit("stop.eval_return=1e4", resume=tmp_path).frames == 300


def test_returns_of_other_episodes_are_not_compared(tmp_path):
    """The best policy got about 0 in the old episodes, and gets about 100 in the new ones."""
    fit(paying({})[0], *TRPO, total_frames=200, folder=tmp_path)
    best, kept = tmp_path / "best.torchrl", {}
    before = best.read_bytes()
    make, change = paying({300: 50, 500: 150}, first=100)
    keep = lambda report: kept.update({report.frames: best.read_bytes()})  # noqa: E731
    other = ["eval.seed=5", "eval.interval=200", "total_frames=600"]
    done = fit(make, *other, resume=tmp_path, callbacks=[change, keep])
    assert dict(metric(tmp_path, "eval/return"))[400] == pytest.approx(50, abs=3)
    assert kept[500] == before
    assert metadata(best)["best"]["metrics"]["return"] == done.eval_return > 140


def test_a_run_ends_at_its_goal(tmp_path):
    make, change = paying({200: 10})
    done = fit(
        make, *TRPO, "stop.eval_return=5", total_frames=900, callbacks=change, folder=tmp_path
    )
    assert done.frames == 300
    assert done.eval_return > 5
    assert fit(make, "stop.eval_return=null", resume=tmp_path).frames == 900


def offset():
    """Its observations are float64 and far from zero, so each run measures them from its first."""
    shift = lambda x: x.astype(float) + 1e9  # noqa: E731
    return gym.wrappers.TransformObservation(cue.Cue(), shift, cue.box(0, 2e9, dtype=float))


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (
            [*TINY, *GRU],
            [*TINY, *GRU, "algo=sac", "policy=gaussian", "algo.tau=0.1"],
        ),
        (TRPO, ["algo=ppo", *TINY_ON_POLICY]),
    ],
)
def test_init_from_takes_the_networks_and_normalisers(first, second, tmp_path):
    old = fit(offset, *first, folder=tmp_path / "old")
    new = fit(offset, *second, "eval.seed=2", seed=1, init_from=old.folder, folder=tmp_path / "new")
    assert new.frames == 300
    at_the_start = load(copy_at(new.folder, 0, tmp_path / "start"))
    observations = 1e9 + np.linspace(-1, 1, 5)[:, None]
    np.testing.assert_array_equal(
        at_the_start.predict(observations), load(old.folder).predict(observations)
    )
    taken, start = saved(old.folder), saved(new.folder, 0)
    for agent in starting_with(start, "agent", "latest_agent").values():
        torch.testing.assert_close(agent, taken["agent"], rtol=0, atol=0)
    critics = starting_with(taken["learner"]["loss"], "qvalue", "critic_network", "log_alpha")
    assert critics
    state = start["learner"]["loss"]
    for key, weight in critics.items():
        assert torch.equal(state[key], weight), key
        assert torch.equal(state.get(f"target_{key}", weight), weight), key
    shutil.rmtree(old.folder)
    assert fit(resume=tmp_path / "new", total_frames=400).frames == 400


def test_init_from_collects_its_first_batch_with_the_policy_that_it_took(tmp_path):
    """A new policy gets less than −0.22, which is the best that a blind one can."""
    old = fit(cue.Cue, *cue.TRPO, folder=tmp_path / "old")
    new = fit(cue.Cue, *cue.TRPO, total_frames=400, init_from=old.folder, folder=tmp_path / "new")
    assert metric(new.folder, "train/return")[0][1] > -0.2


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return fit(lambda: gym.make("Pendulum-v1"), *TINY, folder=tmp_path_factory.mktemp("run")).folder


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ([*TINY, "algo.actor_hidden=[9]"], r"algo.actor_hidden is \[8\] there, and \[9\] here"),
        ([*TINY, "network=lstm"], "network.name is auto there, and lstm here"),
        ([*TINY, "algo.normalize_observations=false"], "normalize_observations is True there"),
        ([*TINY, "policy=beta"], "policy=auto, not policy=beta"),
        ([*TRPO, "algo.actor_hidden=[8]"], "algo=wpo there and algo=trpo here"),
        ([*TINY, "env.name=MountainCarContinuous-v0"], r"'observation' \[3\].*'observation' \[2\]"),
        ([*TINY, "env.wrappers=[gymnasium.wrappers.ClipAction]"], "with no bounds"),
    ],
)
def test_init_from_says_what_does_not_fit(source, overrides, message, tmp_path):
    with pytest.raises(RunError, match=message):
        fit(*overrides, init_from=source, folder=tmp_path / "new")
    assert not (tmp_path / "new").exists()


def test_a_critic_that_does_not_fit_starts_afresh(source, tmp_path, capfd):
    assert run(tmp_path, *TINY, "algo.critic_hidden=[9]", f"init_from='{source}'")["frames"] == 300
    assert "algo.critic_hidden is [8] there, and [9] here" in capfd.readouterr().err


def test_an_automatic_critic_has_the_layers_of_the_one_that_it_starts_from(tmp_path, capfd):
    run(tmp_path / "old", *TINY, "algo.critic_normalization=layer")
    run(tmp_path / "new", *TINY, "algo.many_actions=1", f"init_from='{tmp_path / 'old'}'")
    assert "Only the policy" not in capfd.readouterr().err


@pytest.mark.parametrize("version", [2, 3])
def test_init_from_takes_a_heads_limits_with_its_weights(version, tmp_path):
    stored = Path(__file__).parents[1] / f"fixtures/format_{version}/cholesky"
    old = shutil.copytree(stored, tmp_path / "old")
    overrides = "algo.actor_hidden=[4]", "policy=cholesky", "policy.limit=entries"
    new = fit(*TINY, *overrides, total_frames=100, init_from=old, folder=tmp_path / "new").folder
    states, draws = torch.randn(50, 3), []
    for policy in (load(old), load(copy_at(new, 0, tmp_path / "start"))):
        torch.manual_seed(0)
        draws.append(policy.predict(states, deterministic=False))
    np.testing.assert_array_equal(*draws)
