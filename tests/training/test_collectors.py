"""Collecting in the run's own process, in workers, and with Ray."""

import copy
import subprocess
import sys
import time

import cue
import pytest
import torch
from commands import CLOCK, NO_UPDATES, NUMBERED, QUICK, TINY, TINY_ON_POLICY, TINY_TRPO, run
from folders import by_environment, metric, replay, result
from loopback import ISOLATED, can_isolate, ray_variables
from torchrl.objectives import ClipPPOLoss

from torchrl_wpo import fit


def test_environments_of_a_batch_reset_apart(tmp_path):
    run(tmp_path, *NO_UPDATES, NUMBERED, "+env.kwargs.length=0")
    rows = by_environment(replay(tmp_path))
    assert rows.shape == (4, 75)
    time, later = rows["observation"][..., 2], rows["next", "observation"][..., 2]
    done = rows["next", "done"][..., 0]
    assert torch.equal(time[:, 1:], later.masked_fill(done, 0)[:, :-1])
    assert (rows["observation"][..., 1].diff() == 1).all()
    assert not torch.equal(done[0], done[1])


def test_action_repeat_counts_frames_and_stops_at_the_end(tmp_path):
    done = run(tmp_path, *TINY, CLOCK, "env.action_repeat=3", "total_frames=600")
    rewards = replay(tmp_path)["next", "reward"]
    assert (done["frames"], done["eval_return"], len(rewards)) == (600, 5, 200)
    assert set(rewards.flatten().tolist()) == {3, 2}
    assert {value for _, value in metric(tmp_path, "train/return")} == {5}


@pytest.mark.parametrize("kind", ["local", "sync", "async"])
def test_workers_get_the_new_weights_and_normaliser(kind, quick_workers, tmp_path):
    """The cue is too small to see without the normaliser, and a blind policy gets −0.22."""
    task = cue.with_form("Cue", seen="tiny")
    run(tmp_path, *cue.TRPO, *task, f"collector={kind}", "total_frames=6400", "log_interval=800")
    returns = metric(tmp_path, "train/return")
    assert returns[0][1] < -0.2
    assert returns[-1][1] > -0.13


def test_a_slow_learner_loses_no_batch_of_an_async_worker(quick_workers, tmp_path):
    def pause(report):
        if report.frames in (100, 200):
            time.sleep(1.3)

    overrides = [*NO_UPDATES, NUMBERED, "collector=async", "total_frames=800", "env.num_envs=1"]
    assert fit(*overrides, folder=tmp_path, callbacks=pause).frames == 800
    steps = replay(tmp_path)["observation"][:, 1].long()
    # Each worker numbers its steps, so a number occurs no more often than the one before.
    assert ((steps - steps.min()).bincount().diff() <= 0).all()


def test_an_async_run_follows_each_workers_episodes(quick_workers, tmp_path):
    overrides = [*TINY, CLOCK, "+env.kwargs.length=7", "collector=async", "total_frames=800"]
    assert fit(*overrides, folder=tmp_path).frames == 800
    assert {value for _, value in metric(tmp_path, "train/return")} == {7}


def test_stale_rows_carry_the_log_probability_of_the_policy_that_acted(
    before_each_call, quick_workers, tmp_path
):
    updates = []

    def keep(loss, batch):
        updates.append((copy.deepcopy(loss.actor_network), batch.clone()))
        time.sleep(0.5)  # so that the worker collects its next batch with the old weights

    before_each_call(ClipPPOLoss, "forward", keep)
    one_update_a_batch = ["algo=ppo", *TINY_ON_POLICY, "algo.epochs=1", "total_frames=200"]
    workers = ["collector=async", "collector.workers=1"]
    changes = ["algo.lr=0.01", "algo.normalize_observations=false"]
    run(tmp_path, *one_update_a_batch, CLOCK, *workers, *changes)
    (first, _), (second, rows) = updates
    old, new = (
        actor.get_dist(rows.copy()).log_prob(rows["action"]).isclose(rows["action_log_prob"], 1e-4)
        for actor in (first, second)
    )
    assert (old | new).all()
    assert (old & ~new).any()


def test_workers_make_environments_from_a_lambda(quick_workers, tmp_path):
    workers = ["collector=sync", "collector.workers=1"]
    assert fit(lambda: cue.Cue(), *TINY_TRPO, *workers, folder=tmp_path).frames == 300


def test_ray_workers_learn_cartpole_on_loopback_alone(tmp_path):
    """The training return can only rise if the workers get the new weights."""
    pytest.importorskip("ray")
    if not can_isolate():
        pytest.skip("Ray needs a network namespace, from unshare and ip, to stay on loopback")
    overrides = [
        "algo=trpo",
        "env.name=CartPole-v1",
        "collector=ray",
        "collector.cpus_per_worker=0.5",
        "total_frames=16000",
        "env.num_envs=10",
        f"hydra.run.dir={tmp_path / 'run'}",
    ]
    command = [sys.executable, "-m", "torchrl_wpo.train", *QUICK, *overrides]
    subprocess.run([*ISOLATED, *command], env=ray_variables(tmp_path), check=True, timeout=400)
    returns = [value for _, value in metric(tmp_path / "run", "train/return")]
    assert returns[-1] > 3 * returns[0]
    assert result(tmp_path / "run")["frames"] == 16000
