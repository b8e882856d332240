"""A run is judged as its user judges it."""

import math

import gymnasium as gym
import numpy as np
import pytest
import torch
from commands import NO_UPDATES, TINY, TINY_TRPO, refusal, resume, run, run_evaluate
from cue import TRPO
from folders import config, metric, replay, result, saved
from hypothesis import given
from hypothesis import strategies as st
from reporting import Fading, FarCue, Scored, normalized
from torchrl.envs import GymWrapper
from toy_envs import Clock

from torchrl_wpo import RunError, fit, load
from torchrl_wpo.collectors.episodes import EpisodeTracker

# Each of the 4 copies plays 4 episodes, and so does the evaluation's one.
SHORT = [*NO_UPDATES, "total_frames=80", "algo.frames_per_batch=8", "eval.episodes=4"]
ALONE = [*SHORT, "env.num_envs=1"]
SCORED = "env.factory=reporting.Scored"
UNJUDGED = ["eval.episodes=0", "eval.interval=auto"]
SCALED = "{_target_:torchrl.envs.RewardScaling,loc:1,scale:5}"


def last(folder, name):
    return metric(folder, name)[-1][1]


@pytest.mark.parametrize(
    "overrides",
    [
        [],
        ["+env.kwargs.flag=success"],
        ["+env.kwargs.only_if_true=true"],
        ["env.action_repeat=2", "total_frames=96"],
        ["env.wrappers=[reporting.Bonus,gymnasium.wrappers.NormalizeReward]"],
        [f"env.wrappers=[reporting.Bonus,{SCALED}]"],
        ["collector=sync", "env.wrappers=[reporting.Bonus]"],
        ["collector=async", "collector.workers=1"],
    ],
)
def test_the_tasks_own_return_length_success_and_info(overrides, quick_workers, tmp_path):
    done = run(tmp_path, SCORED, *ALONE, "env.info=[time,first.step]", *overrides)
    expected = {"return": 10, "episode_length": 5, "success": 0.25, "time": 5, "first.step": 7}
    for name, value in expected.items():
        assert last(tmp_path, f"train/{name}") == last(tmp_path, f"eval/{name}") == value
        assert done[f"eval_{name}"] == value


def test_a_key_of_info_may_have_the_name_of_a_learners_metric(tmp_path):
    class WithRate(Clock):
        def step(self, action):
            return *super().step(action)[:4], {"lr": 7}

    fit(WithRate, *TINY, "env.info=[lr]", folder=tmp_path)
    assert (last(tmp_path, "train/lr"), last(tmp_path, "train/learner_lr")) == (7, 1e-3)


def test_a_bonus_shapes_training_and_meets_no_goal(tmp_path):
    bonus = ["env.wrappers=[reporting.Bonus]", "stop.eval_return=11", "eval.interval=8"]
    done = fit(Scored, *SHORT, *bonus, folder=tmp_path)
    assert set(replay(tmp_path)["next", "reward"].flatten().tolist()) == {22}
    assert (done.frames, done.eval_return, done.policy.evaluate()[0]) == (80, 10, 10)


@pytest.mark.parametrize(
    ("make", "wrapper", "total"),
    [
        (lambda: GymWrapper(Scored()), SCALED, 10),
        (
            lambda: GymWrapper(Scored(length=6)),
            "{_target_:torchrl.envs.FrameSkipTransform,frame_skip:2}",
            12,
        ),
        (
            lambda: GymWrapper(gym.vector.SyncVectorEnv([Clock] * 2, autoreset_mode="SameStep")),
            SCALED,
            5,
        ),
        (
            lambda: gym.vector.SyncVectorEnv([Scored] * 2),
            "gymnasium.wrappers.vector.NormalizeReward",
            10,
        ),
        (lambda: gym.wrappers.NormalizeReward(Scored()), "", 10),
        ("env.factory=reporting.TwoObjectives", "reporting.summed", 15),
    ],
)
def test_the_reward_is_heard_beneath_any_kind_of_wrapper(make, wrapper, total, tmp_path):
    done = fit(make, *SHORT, f"env.wrappers=[{wrapper}]", folder=tmp_path)
    assert done.eval_return == last(tmp_path, "train/return") == total


def test_a_task_that_tells_nothing_has_no_success_rate(finished_run):
    assert last(finished_run, "eval/episode_length") == 10
    assert not list(finished_run.rglob("success.csv"))


STEPS = st.lists(st.tuples(st.none() | st.integers(-3, 3), st.booleans()), min_size=1, max_size=12)


@given(STEPS, st.integers(1, 5))
def test_an_episodes_reports_do_not_depend_on_where_batches_end(steps, size):
    expected, total, length, latest = [], 0, 0, math.nan
    for time, (value, done) in enumerate(steps):
        total, length, latest = total + time, length + 1, latest if value is None else value
        if done:
            expected.append([total, length, latest])
            total, length, latest = 0, 0, math.nan
    table = [[t, 1, math.nan if x is None else x] for t, (x, _) in enumerate(steps)]
    table, done = torch.tensor([table]).double(), torch.tensor([[done for _, done in steps]])
    tracker, batches = (
        EpisodeTracker(0),
        zip(table.split(size, 1), done.split(size, 1), strict=True),
    )
    found = torch.cat([tracker.follow(*batch)[1] for batch in batches], 1)[done]
    np.testing.assert_array_equal(found, np.reshape(expected, (-1, 3)))


@pytest.mark.parametrize(
    ("overrides", "frames"),
    [
        ([], 8),
        (["eval.metric=eval/skill"], 16),
        (["eval.metric=skill", "eval.direction=minimize"], 32),
        (["eval.metric=mine"], 24),
    ],
)
def test_any_metric_chooses_the_best_checkpoint(overrides, frames, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("torchrl_wpo.runs.run.check_info", lambda *_: None)  # it would take a step

    def add(report):
        report.metrics["eval/mine"] = report.frames == 24

    options = ["total_frames=32", "eval.interval=8", "eval.episodes=1", "env.info=[skill]"]
    fit(Fading, *ALONE, *options, *overrides, callbacks=add, folder=tmp_path)
    run_evaluate(tmp_path, "checkpoint=best", "trust=true")
    assert f"after {frames} frames" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        (["eval.metric=sucess"], "use one of return, return_std, episode_length, success"),
        (["eval.metric=time"], "name that key of info in env.info"),
        (["eval.metric=success", "+env.kwargs.flag=won"], "'is_success' or 'success' in info"),
        (["env.info=[tim]"], "env.info names 'tim'"),
        (["env.info=[note]"], "must be one number"),
        (["env.info=[return]"], "already a metric"),
        (["env.info=['../up']"], "name of a file"),
        (["eval.env.name=CartPole-v1"], "eval.env: "),
        (["eval.env.kwargs.pay=1"], "+eval.env.kwargs.NAME"),
        (
            ["env.wrappers=[gymnasium.wrappers.NormalizeObservation]", "eval.env.wrappers=[]"],
            "obs_rms",
        ),
        (["eval.episodes=0"], "eval.interval=1000000 would have no effect"),
        ([*UNJUDGED, "eval.env.name=Nope-v0"], "Nope-v0 would have no effect"),
        (["eval.episodes=0", "stop.eval_return=1"], "stop.eval_return=1.0 would have no effect"),
    ],
)
def test_what_cannot_be_reported_is_refused_before_anything_is_written(overrides, words, tmp_path):
    assert words in refusal(run, tmp_path / "run", SCORED, *SHORT, *overrides)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("settings", "total"),
    [
        ({"eval.env.kwargs.pay": 3}, 12),
        (
            {
                "eval.env.wrappers": [
                    {"_target_": "gymnasium.wrappers.TimeLimit", "max_episode_steps": 2}
                ]
            },
            4,
        ),
        ({"eval.env.factory": "toy_envs.Clock"}, 5),
        ({"eval_env": "toy_envs:Clock-v0"}, 5),
        ({"eval_env": gym.vector.SyncVectorEnv([Scored] * 3), "collector": "sync"}, 10),
    ],
)
def test_a_policy_is_judged_on_another_task(settings, total, quick_workers, tmp_path):
    done = fit(Scored, *ALONE, "+env.kwargs.length=4", folder=tmp_path, **settings)
    assert (last(tmp_path, "train/return"), done.eval_return) == (8, total)
    assert done.policy.evaluate()[0] == total
    if config(tmp_path)["eval"]["env"]["from_python"]:
        assert "eval_env=" in refusal(resume, tmp_path)
        assert fit(resume=tmp_path, **settings).eval_return == total
    else:
        assert load(tmp_path, trust=True).evaluate()[0] == resume(tmp_path)["eval_return"] == total


def test_a_strangers_task_for_judging_needs_trust(tmp_path):
    run(tmp_path, *SHORT, "eval.env.name=gymnasium:Pendulum-v1")
    assert "eval.env.name" in refusal(run_evaluate, tmp_path)
    with pytest.raises(RunError, match="trust"):
        load(tmp_path).evaluate()


def test_with_no_evaluation_the_result_is_that_of_the_training_episodes(tmp_path):
    made = []

    def make():
        made.append(Scored(length=None))
        return made[-1]

    done = fit(make, *ALONE, *UNJUDGED, folder=tmp_path)
    assert [env.steps for env in made] == [80]
    ends = replay(tmp_path)["next"]
    lengths = ends["observation"][ends["done"]][-10:] + 0.0
    assert done.eval_return == pytest.approx(2 * lengths.mean().item())
    assert not (tmp_path / "best.torchrl").exists()
    assert not (tmp_path / "metrics/scalars/eval").exists()
    assert fit(make, resume=tmp_path).eval_return == done.eval_return
    assert len(done.policy.evaluate()) == 10


@pytest.mark.parametrize("wrappers", ["[]", "[torchrl.envs.InitTracker]"])
def test_a_seed_gives_the_episodes_of_the_seeded_resets(wrappers, tmp_path):
    short = ["env.action_repeat=2", "eval.max_steps=1", f"env.wrappers={wrappers}"]
    policy, env = fit(*SHORT, *short, folder=tmp_path).policy, gym.make("Pendulum-v1")
    expected = []
    for seed in (7, 8, 9):
        action = policy.predict(env.reset(seed=seed)[0])
        expected.append(env.step(action)[1] + env.step(action)[1])
    assert policy.evaluate(seed=7, episodes=3) == pytest.approx(expected, rel=1e-5)


def test_a_policy_is_judged_and_deployed_with_the_statistics_of_its_training(tmp_path):
    done = fit(normalized, *TRPO, folder=tmp_path)
    assert done.eval_return > -0.01
    policy, env = load(tmp_path, "best"), normalized()
    assert policy.evaluate(normalized).mean() == pytest.approx(done.eval_return)
    policy.set_statistics(env)
    for seed in range(3):
        assert env.step(policy.predict(env.reset(seed=seed)[0]))[1] > -0.05
    with pytest.raises(RunError, match="normalises its observations"):
        policy.evaluate(FarCue)
    with pytest.raises(RunError, match="normalises its observations"):
        fit(FarCue, *TRPO, init_from=tmp_path, folder=tmp_path / "unwrapped")
    warm = fit(normalized, *TRPO, "total_frames=1", init_from=tmp_path, folder=tmp_path / "warm")
    assert warm.eval_return > -0.05


@pytest.mark.parametrize(
    ("kind", "collector"),
    [
        ("single", "sync"),
        *((x, "local") for x in ("vector", "SyncVectorEnv", "AsyncVectorEnv", "VecNormV2")),
    ],
)
def test_each_kind_of_normaliser_is_saved(kind, collector, quick_workers, tmp_path):
    options = [f"+env.kwargs.kind={kind}", f"collector={collector}", "total_frames=200"]
    done = fit(normalized, *TINY_TRPO, *options, "eval.interval=100", folder=tmp_path / "a")
    (copies,) = saved(tmp_path / "a")["statistics"]["statistics"].values()
    means = [x for copy in copies for key, x in copy.items() if key.startswith(("mean", "loc"))]
    assert float(torch.stack(means).mean()) == pytest.approx(40, abs=0.6)
    again = load(tmp_path / "a", trust=True).evaluate()
    assert again.mean() == pytest.approx(done.eval_return)


@pytest.mark.parametrize(
    ("overrides", "shares"),
    [
        ([*TINY, "algo.lr_schedule=linear", "algo.warmup_frames=0"], [1, 2 / 3, 1 / 3]),
        ([*TINY_TRPO, "algo.lr_schedule=cosine"], [1, 3 / 4, 1 / 4]),
    ],
)
def test_adam_follows_the_schedule_and_a_new_rate_on_resume(overrides, shares, tmp_path):
    def adams_rate(frames):
        update = saved(tmp_path, frames)["learner"]["update"]
        return float(update["optimizer"]["param_groups"][0]["lr"])

    run(tmp_path, *overrides, "algo.lr=0.01", "checkpoint.interval=100")
    rates = pytest.approx([0.01 * share for share in shares])
    assert [adams_rate(frames) for frames in (100, 200, 300)] == rates
    assert [value for _, value in metric(tmp_path, "train/lr")] == rates
    resume(tmp_path, "total_frames=400", "algo.lr=0.5", "algo.lr_schedule=constant")
    assert adams_rate(400) == 0.5


def test_a_limit_in_seconds_ends_the_run_saved_and_evaluated(tmp_path):
    done = run(tmp_path, *TINY, "total_frames=1e9", "stop.seconds=1e-9")
    assert metric(tmp_path, "eval/return") == [(100, done["eval_return"])]
    assert saved(tmp_path)["progress"]["frames"] == resume(tmp_path)["frames"] == 100
    resume(tmp_path, "stop.seconds=null", "total_frames=200")
    assert result(tmp_path)["frames"] == 200
