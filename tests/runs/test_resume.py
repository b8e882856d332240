"""Nothing is lost."""

import json
import os
import random
import resource
import shutil
import signal
import time
import zipfile
from functools import partial

import numpy as np
import pytest
import torch
from commands import (
    QUICK,
    TINY,
    TINY_ON_POLICY,
    TINY_TRPO,
    refusal,
    resume,
    run,
    run_evaluate,
    start,
    wait_for,
)
from folders import (
    checkpoints,
    config,
    members,
    metric,
    newest,
    replay,
    saved,
    write_members,
)
from torch.utils._pytree import keystr, tree_flatten_with_path
from toy_envs import Clock

from torchrl_wpo import load

ENDLESS = [*TINY, "total_frames=1e9", "checkpoint.interval=100"]
NORMALIZERS = "[gymnasium.wrappers.NormalizeObservation,gymnasium.wrappers.NormalizeReward]"


class Repeating(Clock):
    """It draws no random number, and its episodes end where a batch does."""

    def __init__(self, pays=True, **options):
        super().__init__(**options)
        self.pays = pays

    def step(self, action):
        observation, _, *flags = super().step(action)
        return observation, self.pays * float(2 + np.sin(np.sum(action) + self.time)), *flags


def every_number(folder):
    """All that the newest checkpoint holds, apart from the time taken and the run's id."""
    state = saved(folder)
    state["progress"] = state["progress"]["frames"]
    if "replay" in state:  # its pieces follow the order of its memory
        state["replay"] = replay(folder).to_dict()
    if state.get("sequence_ends"):  # a resumed run numbers its episodes anew
        state["sequence_ends"] = state["sequence_ends"]["ends"][0]
    return {keystr(path): value for path, value in tree_flatten_with_path(state)[0]}


@pytest.mark.parametrize(
    "overrides",
    [
        [
            *TINY,
            "algo.loss.control_variate=true",
            "algo.loss.kl_mean_bound=0.1",
            "algo.replay_size=250",
        ],
        ["algo=sac", *TINY, "+env.kwargs.truncate=true", "log_interval=200"],
        [*TINY, "network=lstm", "network.memory_size=4", "network.sequence_length=8"],
        [*TINY, "+env.kwargs.truncate=true", "+env.kwargs.pays=false"],
        [*TINY_TRPO, f"env.wrappers={NORMALIZERS}", "+env.kwargs.truncate=true"],
        [*TINY_TRPO, "collector=sync", "env.num_envs=2"],
        TINY_TRPO,
        [*TINY_TRPO, "algo=npg", "algo.epochs=3"],
        ["algo=ppo", *TINY_ON_POLICY, "algo.epochs=2"],
        [
            "algo=log_linear_npg",
            *TINY_ON_POLICY,
            "+env.kwargs.actions=discrete",
            "algo.schedule=geometric",
        ],
    ],
)
def test_a_resumed_run_ends_with_every_number_of_an_unbroken_one(
    overrides, quick_workers, tmp_path
):
    whole, halves = tmp_path / "whole", tmp_path / "halves"
    run(whole, *overrides, f"env.factory={__name__}.Repeating", "total_frames=400")
    run(halves, *overrides, f"env.factory={__name__}.Repeating")
    assert resume(halves, "total_frames=400")["frames"] == 400
    assert saved(halves)["progress"]["run_id"] == saved(halves, 300)["progress"]["run_id"]
    expected, actual = every_number(whole), every_number(halves)
    assert expected.keys() == actual.keys()
    assert any("exp_avg_sq" in path for path in expected)
    for path, value in expected.items():
        np.testing.assert_array_equal(value, actual[path], path)


def test_an_exact_run_resumes_to_the_same_policy(tmp_path):
    exact = ["algo=q_npg", "algo.exact=true", "algo.step_size=1", *QUICK]
    run(tmp_path / "halves", *exact, "total_frames=10")
    whole = run(tmp_path / "whole", *exact, "total_frames=20")
    assert (
        resume(tmp_path / "halves", "total_frames=20")["optimality_gap"] == whole["optimality_gap"]
    )


def test_a_command_line_is_the_same_however_its_values_are_written(tmp_path):
    forms = ["env.wrappers=[gymnasium.wrappers.ClipAction]", "env.observations=observation"]
    sizes = ["algo.frames_per_batch=25*envs", "algo.warmup_frames=auto", "log_interval=25*envs"]
    run(tmp_path, *TINY, *forms, *sizes)
    before = config(tmp_path)
    assert resume(tmp_path, *TINY, *forms, *sizes, "total_frames=2e4", "stop.seconds=1e-9")
    assert config(tmp_path)["algo"] == before["algo"]
    assert "is 100 in this run" in refusal(resume, tmp_path, "algo.frames_per_batch=20*envs")
    assert "cannot change" in refusal(resume, tmp_path, "env.wrappers=[]")


@pytest.mark.parametrize(
    "damage", [shutil.rmtree, lambda x: [y.write_text("") for y in x.iterdir()]]
)
def test_the_best_policy_needs_no_other_checkpoint(damage, trained, capsys):
    action = load(trained, "best").predict([1.0, 0.0, 0.0])
    damage(trained / "checkpoints")
    assert load(trained, "best").predict([1.0, 0.0, 0.0]) == action
    run_evaluate(trained, "checkpoint=best")
    assert capsys.readouterr().out.startswith("return")
    (trained / "result.json").unlink()
    assert "already holds a run" in refusal(run, trained, *TINY)


def test_a_replay_is_read_in_pieces_and_only_to_resume(tmp_path, monkeypatch):
    wide = ["env.factory=toy_envs.Wide", *TINY, "algo.updates_per_step=0.01"]
    run(tmp_path / "a", *wide)
    rows, sizes, read = replay(tmp_path / "a"), [], torch.load

    def measured(path, *arguments, **options):
        sizes.append(os.path.getsize(path))
        return read(path, *arguments, **options)

    with monkeypatch.context() as patch:
        patch.setattr(torch, "load", measured)
        run(tmp_path / "b", *wide, f"init_from={tmp_path / 'a'}", "total_frames=100")
        assert sum(sizes) < rows.bytes() / 2
        resume(tmp_path / "a", "total_frames=400")
    assert max(sizes) < rows.bytes() / 2
    assert (replay(tmp_path / "a")[:300] == rows).all()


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
    path = checkpoints(tmp_path)[300]
    path.write_bytes(damage(path.read_bytes()))
    assert resume(tmp_path, "total_frames=500")["frames"] == 500
    assert f"{path.name} is damaged" in capfd.readouterr().err
    assert [frames for frames, _ in metric(tmp_path, "train/alpha")] == [200, 300, 400, 500]
    assert len(checkpoints(tmp_path)) == 3


def test_a_later_format_is_refused_and_kept(trained):
    for path in checkpoints(trained).values():
        files = members(path)
        manifest = json.loads(files["manifest.json"])
        manifest["metadata"]["torchrl_wpo_format"] = 99
        write_members(path, files | {"manifest.json": json.dumps(manifest)})
    assert "upgrade" in refusal(resume, trained)
    assert newest(trained) == 300


def test_a_failed_save_leaves_the_older_checkpoints(trained):
    size = checkpoints(trained)[300].stat().st_size
    full = partial(resource.setrlimit, resource.RLIMIT_FSIZE, (size, size))
    process = start(
        f"resume={trained}", "total_frames=500", "checkpoint.interval=100", prepare=full
    )
    process.join()
    assert process.exitcode == 1
    assert metric(trained, "train/alpha")[-1][0] == 500  # it trained on after the first failure
    assert sorted(path.name[-11:] for path in (trained / "checkpoints").iterdir()) == [
        "000.torchrl",
        "300.torchrl",
    ]
    assert resume(trained)["frames"] == 500


def test_a_failed_save_says_so(trained, monkeypatch, capfd):
    def full(*arguments):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(zipfile.ZipFile, "write", full)
    assert "frame 500 was not saved" in refusal(
        resume, trained, "total_frames=500", "checkpoint.interval=100"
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
            if kill != 3:  # otherwise the kill may fall in the start-up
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


def test_overrides_on_resume_meet_the_runs_own_groups_and_values(tmp_path):
    run(tmp_path, *TINY_TRPO, "logger=wandb", "logger.project=mine")
    resume(tmp_path, "algo.gae_lambda=0.97", "eval={episodes:3}", "logger=wandb")
    values = config(tmp_path)
    assert (values["eval"]["episodes"], values["eval"]["max_steps"]) == (3, 10)
    assert values["logger"]["project"] == "mine"


@pytest.mark.parametrize("normalization", ["layer", "batch"])
def test_a_lone_critic_is_trained_and_resumes_with_its_moments(normalization, tmp_path):
    critic = ["algo.loss.num_qvalue_nets=1", f"algo.critic_normalization={normalization}"]
    run(tmp_path, *TINY, *critic)
    resume(tmp_path, "total_frames=400")
    before, after = (saved(tmp_path, frames)["learner"] for frames in (300, 400))
    key = next(x for x in after["loss"] if x.startswith("qvalue") and x.endswith("0.weight"))
    assert not before["loss"][key].equal(after["loss"][key])
    steps = [
        max(x["step"] for x in s["update"]["optimizer"]["state"].values()) for s in (before, after)
    ]
    assert steps == [10, 15]
