"""The best checkpoint, stopping at a goal, and starting from another run."""

import shutil
from pathlib import Path

import cue
import gymnasium as gym
import numpy as np
import pytest
import torch
from commands import TINY, TINY_ON_POLICY, build, metric, reopened, run_evaluate

from torchrl_wpo import RunError, fit, load
from torchrl_wpo.runs import warm_start
from torchrl_wpo.trainers.best import Best

TRPO = ["algo=trpo", *TINY_ON_POLICY, "eval.interval=100"]


def paying(bonus):
    """``Cue``, and a callback after which its reward is ``bonus[frames]`` higher."""
    now = [0]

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


def test_returns_of_other_episodes_are_not_compared(tmp_path):
    def evaluate(agent):
        return agent.network[0].output.bias.detach() + 100

    fit(*TRPO, folder=tmp_path)
    run, before = reopened(tmp_path), (tmp_path / "best.torchrl").read_bytes()
    best = Best(run.folder.checkpoints, run.agent, run.progress, evaluate, ["other episodes"])
    best.offer(50)
    assert (tmp_path / "best.torchrl").read_bytes() == before
    best.offer(150)
    assert run.folder.checkpoints.best_notes()["eval_return"] == 150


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


def critic_weights(folder):
    state = reopened(folder).learner.loss.state_dict()
    return {
        key: x for key, x in state.items() if key.startswith(("qvalue", "critic_", "log_alpha"))
    }


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (
            [*TINY, "network=gru"],
            [*TINY, "network=gru", "algo=sac", "policy=gaussian", "algo.tau=0.1"],
        ),
        (TRPO, ["algo=ppo", *TINY_ON_POLICY]),
    ],
)
def test_init_from_takes_the_networks_and_normalisers(first, second, tmp_path):
    old = fit(offset, *first, folder=tmp_path / "old")
    run = build(
        tmp_path / "new",
        *second,
        f"env.factory={__name__}.offset",
        "seed=1",
        "eval.seed=2",
        f"init_from='{old.folder}'",
    )
    observations = 1e9 + torch.linspace(-1, 1, 5, dtype=torch.float64)[:, None]
    for agent in (run.agent, run.acting, run.evaluated):
        np.testing.assert_array_equal(
            agent(observations).detach(), load(old.folder).predict(observations)
        )
    state = run.learner.loss.state_dict()
    for key, weight in critic_weights(old.folder).items():
        if key != "critic_coeff":
            assert torch.equal(state[key], weight), key
            assert torch.equal(state.get(f"target_{key}", weight), weight), key
    assert run.train(resume=False)["frames"] == 300
    shutil.rmtree(old.folder)
    assert fit(resume=tmp_path / "new", total_frames=400).frames == 400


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


def test_a_critic_that_does_not_fit_starts_afresh(source, tmp_path, monkeypatch):
    warnings = []
    monkeypatch.setattr(warm_start._log, "warning", warnings.append)
    assert fit(*TINY, "algo.critic_hidden=[9]", init_from=source, folder=tmp_path).frames == 300
    assert "algo.critic_hidden is [8] there, and [9] here" in warnings[0]


@pytest.mark.parametrize("version", [2, 3])
def test_init_from_takes_a_heads_limits_with_its_weights(version, tmp_path):
    stored = Path(__file__).parents[1] / f"fixtures/format_{version}/cholesky"
    old = shutil.copytree(stored, tmp_path / "old")
    overrides = "algo.actor_hidden=[4]", "policy=cholesky", "policy.limit=entries"
    run = build(tmp_path / "new", *TINY, *overrides, f"init_from='{old}'")
    states = torch.randn(5, 3)
    before, after = (x.distribution(states).base_dist for x in (reopened(old).evaluated, run.agent))
    assert torch.equal(after.scale_tril, before.scale_tril)
