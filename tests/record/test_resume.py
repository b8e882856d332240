"""Nothing is lost."""

import os
import random
import resource
import shutil
import signal
import time
import zipfile
from functools import partial
from pathlib import Path

import pytest
import torch
from commands import (
    QUICK,
    TINY,
    TINY_ON_POLICY,
    build,
    metric,
    newest,
    refusal,
    reopened,
    result,
    resume,
    run,
    run_evaluate,
    start,
    wait_for,
)
from tensordict import TensorDict
from torch.utils._pytree import tree_flatten_with_path

from torchrl_wpo.data.replay import Replay
from torchrl_wpo.record import checkpoints

ENDLESS = [*TINY, "total_frames=1e9", "checkpoint.interval=100"]


def leaves(run):
    state = {"agent": run.agent.state_dict(), "learner": run.learner.state_dict()}
    if replay := run.learner.parts.get("replay"):  # it is stored in the order of its memory
        state["learner"]["replay"] = replay.rows(torch.arange(len(replay))).to_dict()
    state["evaluated"] = run.evaluated.state_dict()
    return dict(tree_flatten_with_path({**state, "id": run.progress.run_id})[0])


@pytest.mark.parametrize(
    "overrides",
    [
        [
            *TINY,
            "algo.loss.control_variate=true",
            "algo.loss.kl_mean_bound=0.1",
            "algo.replay_size=250",
        ],
        ["algo=sac", *TINY],
        ["algo=trpo", *TINY_ON_POLICY],
        ["algo=ppo", *TINY_ON_POLICY],
        ["algo=log_linear_npg", *TINY_ON_POLICY, "env.name=CartPole-v1", "algo.schedule=geometric"],
    ],
)
def test_a_checkpoint_restores_every_number(overrides, tmp_path):
    trained = build(tmp_path, *overrides)
    trained.train(resume=False)
    random_state = torch.get_rng_state()
    saved, restored = leaves(trained), leaves(reopened(tmp_path))
    assert torch.equal(torch.get_rng_state(), random_state)
    assert saved.keys() == restored.keys()
    assert any("exp_avg_sq" in str(path) for path in saved)
    for path, value in saved.items():
        assert (
            torch.equal(value, restored[path])
            if torch.is_tensor(value)
            else value == restored[path]
        )
    assert resume(tmp_path, "total_frames=400")["frames"] == 400


def test_a_full_replay_goes_on_overwriting_its_oldest_rows():
    old, new = (Replay(4, 1, torch.device("cpu")) for _ in range(2))
    for rows in torch.arange(6).view(2, 3):
        old.extend(TensorDict(action=rows, batch_size=[3]))
    new.load_state_dict(old.state_dict())
    new.extend(TensorDict(action=torch.tensor([6]), batch_size=[1]))
    assert new.rows(torch.arange(4))["action"].tolist() == [3, 4, 5, 6]


def test_an_exact_run_resumes_to_the_same_policy(tmp_path):
    exact = ["algo=q_npg", "algo.exact=true", "algo.step_size=1", *QUICK]
    run(tmp_path / "halves", *exact, "total_frames=10")
    whole = run(tmp_path / "whole", *exact, "total_frames=20")
    assert (
        resume(tmp_path / "halves", "total_frames=20")["optimality_gap"] == whole["optimality_gap"]
    )


def test_a_moved_folder_resumes_under_its_whole_command_line(tmp_path):
    first = run(tmp_path / "a", *TINY, "policy=cholesky")
    shutil.move(tmp_path / "a", tmp_path / "b")
    assert resume(tmp_path / "b")["eval_return"] == first["eval_return"]
    assert (
        resume(tmp_path / "b", *TINY, "policy=cholesky", "total_frames=500")["seconds"]
        > first["seconds"]
    )
    assert [frames for frames, _ in metric(tmp_path / "b", "train/alpha")] == [200, 300, 400, 500]
    assert not (tmp_path / "a").exists()


@pytest.mark.parametrize(
    "damage",
    [
        lambda b: b[: len(b) // 2],
        lambda b: b"",
        lambda b: b[:3000] + bytes([b[3000] ^ 1]) + b[3001:],
    ],
)
def test_a_damaged_checkpoint_is_passed_over_aloud(damage, tmp_path, capfd):
    run(tmp_path, *TINY, "checkpoint.interval=100")
    path = checkpoints.Checkpoints(tmp_path).paths()[0]
    path.write_bytes(damage(path.read_bytes()))
    assert resume(tmp_path, "total_frames=500")["frames"] == 500
    assert f"{path.name} is damaged" in capfd.readouterr().err
    assert [frames for frames, _ in metric(tmp_path, "train/alpha")] == [200, 300, 400, 500]
    assert len(checkpoints.Checkpoints(tmp_path).paths()) == 3


def test_a_later_format_is_refused_and_kept(tmp_path, monkeypatch):
    with monkeypatch.context() as later:
        later.setattr(checkpoints, "FORMAT_VERSION", 99)
        run(tmp_path, *TINY)
    assert "upgrade" in refusal(resume, tmp_path)
    assert newest(tmp_path) == 300


def test_a_failed_save_leaves_the_older_checkpoints(tmp_path):
    run(tmp_path, *TINY)
    size = checkpoints.Checkpoints(tmp_path).paths()[0].stat().st_size
    full = partial(resource.setrlimit, resource.RLIMIT_FSIZE, (size, size))
    process = start(
        f"resume={tmp_path}", "total_frames=500", "checkpoint.interval=100", prepare=full
    )
    process.join()
    assert process.exitcode == 1
    assert metric(tmp_path, "train/alpha")[-1][0] == 500  # it trained on after the first failure
    assert sorted(path.name[-11:] for path in (tmp_path / "checkpoints").iterdir()) == [
        "000.torchrl",
        "300.torchrl",
    ]
    assert resume(tmp_path)["frames"] == 500


def test_a_failed_save_says_so(tmp_path, monkeypatch, capfd):
    def full(*arguments):
        raise OSError(28, "No space left on device")

    run(tmp_path, *TINY)
    monkeypatch.setattr(zipfile.ZipFile, "write", full)
    assert "frame 500 was not saved" in refusal(
        resume, tmp_path, "total_frames=500", "checkpoint.interval=100"
    )
    assert "frame 400 was not saved" in capfd.readouterr().err


@pytest.mark.parametrize(
    ("number", "collector"),
    [(signal.SIGINT, "local"), (signal.SIGTERM, "local"), (signal.SIGTERM, "sync")],
)
def test_a_signal_saves_and_stops(number, collector, tmp_path):
    process = start(
        *ENDLESS, "checkpoint.interval=1e9", f"collector={collector}", f"hydra.run.dir={tmp_path}"
    )
    try:
        wait_for((tmp_path / "metrics/scalars/train/alpha.csv").exists, process)
        assert "Another process" in refusal(resume, tmp_path)
        os.killpg(process.pid, number)
        process.join(60)
    finally:
        process.kill()
    assert process.exitcode == 128 + number
    assert newest(tmp_path) == metric(tmp_path, "train/alpha")[-1][0]
    assert not (tmp_path / "result.json").exists()


def test_kill_9_at_random_times(tmp_path):
    """Every other kill waits for a save to be in progress."""
    rng, reached = random.Random(0), -1
    for kill in range(4):
        process = start(*ENDLESS, f"resume={tmp_path}" if kill else f"hydra.run.dir={tmp_path}")
        try:
            if kill % 5 != 3:  # otherwise the kill may fall in the start-up
                wait_for(lambda: newest(tmp_path) > reached, process)  # noqa: B023
            time.sleep(rng.uniform(0, 0.5))
            if kill % 2:
                wait_for(lambda: any(tmp_path.glob("checkpoints/.checkpoint-*")), process)
        finally:
            process.kill()
        process.join()
        assert process.exitcode == -signal.SIGKILL
        assert newest(tmp_path) >= reached
        reached = newest(tmp_path)
    end = reached + 300
    assert resume(tmp_path, f"total_frames={end}")["frames"] == end
    assert [frames for frames, _ in metric(tmp_path, "train/alpha")] == list(
        range(200, end + 1, 100)
    )
    assert [path.suffix for path in (tmp_path / "checkpoints").iterdir()] == [".torchrl"] * 3


STORED = sorted(Path(__file__).parents[1].glob("fixtures/format_*/*"))


@pytest.mark.parametrize("stored", STORED, ids=lambda path: f"{path.parent.name}/{path.name}")
def test_runs_of_every_format_still_open(stored, tmp_path, capsys):
    folder = shutil.copytree(stored, tmp_path / "run")

    def evaluated():
        capsys.readouterr()
        run_evaluate(folder, "trust=true")
        return pytest.approx(float(capsys.readouterr().out.split()[1]), abs=0.02)

    assert result(folder)["eval_return"] == evaluated()
    before = reopened(folder).envs.spaces
    assert resume(folder, "total_frames=600")["frames"] == 600
    assert checkpoints.Checkpoints(folder).spaces() == before
    assert result(folder)["eval_return"] == evaluated()


def test_an_older_run_takes_the_newer_keys_that_describe_it(tmp_path):
    folder = shutil.copytree(Path(__file__).parents[1] / "fixtures/format_1/wpo", tmp_path / "run")
    assert resume(folder, "algo.actor_interval=1", "algo.averaging_steps=0")["frames"] == 300
    assert "is 1 in this run" in refusal(resume, folder, "algo.actor_interval=2")


def test_overrides_on_resume_meet_the_runs_own_groups_and_values(tmp_path):
    run(tmp_path, "algo=trpo", *TINY_ON_POLICY, "+logger.project=mine")
    resume(tmp_path, "algo.gae_lambda=0.97", "eval={episodes:3}", "logger=csv")
    cfg = reopened(tmp_path).cfg
    assert (cfg.eval.episodes, cfg.eval.max_steps, cfg.logger.project) == (3, 10, "mine")
