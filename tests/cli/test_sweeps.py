"""The forms in which Hydra, W&B's agent and Slurm start a run, and start it again."""

import os
import signal
import subprocess

import pytest
from commands import TINY, call, refusal, run
from folders import checkpoints, config, metric, result
from manual import blocks

from torchrl_wpo import train

SHORT = [*TINY, "total_frames=200"]


@pytest.mark.parametrize(
    "arguments",
    [
        ["--algo.lr=0.02", "--algo.loss.velocity=radial", "--eval.interval=None"],
        ["algo={'lr': 0.02, 'loss': {'velocity': 'radial'}}", "eval={'interval': None}"],
        ["--algo={'lr': 0.02, 'loss': {'velocity': 'radial'}}", "--eval.interval=null"],
        ['{"algo": {"lr": 0.02}, "algo.loss.velocity": "radial", "eval.interval": null}'],
    ],
)
def test_each_form_of_an_agents_arguments(arguments, tmp_path):
    run(tmp_path, *SHORT, *arguments)
    algo = config(tmp_path)["algo"]
    assert (algo["name"], algo["lr"], algo["loss"]["velocity"]) == ("wpo", 0.02, "radial")
    assert metric(tmp_path, "train/lr") == [(200, 0.02)]


def test_an_agents_nested_group_lists_and_keywords(tmp_path):
    nested = ["--algo={'name': 'sac', 'actor_hidden': [4, 6]}", "--env={'kwargs': {'g': 3.5}}"]
    run(tmp_path, *SHORT, *nested, "--algo.normalize_observations=False")
    saved = config(tmp_path)
    assert (saved["algo"]["name"], saved["algo"]["actor_hidden"]) == ("sac", [4, 6])
    assert saved["algo"]["normalize_observations"] is False
    assert saved["env"]["kwargs"] == {"g": 3.5}


@pytest.mark.parametrize("argument", ["--algo={'lr': 0.02", '{"algo": ', "algo={'lr': a b}"])
def test_a_broken_argument_is_named(argument, tmp_path):
    assert argument.removeprefix("--") in refusal(run, tmp_path, argument)


def test_hydras_own_mode_starts_a_sweep(tmp_path):
    names = ["Pendulum-v1", "MountainCarContinuous-v0"]
    jobs = ["hydra.mode=MULTIRUN", f"env.name={','.join(names)}", f"hydra.sweep.dir={tmp_path}"]
    call(train, *SHORT, *jobs)
    assert [config(tmp_path / job)["env"]["name"] for job in "01"] == names


def test_a_path_means_what_it_did_in_the_shell(trained, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run(tmp_path / "deep/warm", *SHORT, "hydra.job.chdir=true", "init_from=run")
    assert config(tmp_path / "deep/warm")["init_from"] == str(trained)


def test_a_sweep_that_starts_again_skips_what_is_done_and_resumes_the_rest(tmp_path, capsys):
    sweep = ["-m", *TINY, "checkpoint.interval=200", f"hydra.sweep.dir={tmp_path}"]
    call(train, *sweep, "seed=0,1")
    done, stopped = tmp_path / "0", tmp_path / "1"
    (stopped / "result.json").unlink()
    checkpoints(stopped)[300].unlink()
    kept = [checkpoints(done)[300], done / "result.json", checkpoints(stopped)[200]]
    written, score = [path.stat().st_mtime_ns for path in kept], result(done)["eval_return"]
    capsys.readouterr()
    call(train, *sweep, "seed=0,1,2")
    assert [path.stat().st_mtime_ns for path in kept] == written
    assert [result(tmp_path / job)["frames"] for job in "012"] == [300] * 3
    assert [frames for frames, _ in metric(stopped, "eval/return")] == [100, 200, 300]
    assert f"eval_return {score:.7g}" in capsys.readouterr().out
    call(train, *sweep, "seed=5,2,1,0")
    assert [path.stat().st_mtime_ns for path in kept] == written
    assert sorted(config(folder)["seed"] for folder in tmp_path.glob("*/")) == [0, 1, 2, 5]


@pytest.mark.parametrize("status", [0, 1, 128 + signal.SIGUSR2])
def test_the_manuals_batch_script_requeues_only_after_slurms_warning(status, tmp_path):
    """``test_signals`` shows that a warned run is saved, and exits with that last status."""
    (script,) = [code for _, code in blocks("scaling.md") if "#SBATCH" in code]
    mocks = {"srun": f"exit {status}", "scontrol": f'echo "$@" > {tmp_path}/asked', "job": script}
    for name, text in mocks.items():
        (tmp_path / name).write_text(f"#!/bin/bash\n{text}")
        (tmp_path / name).chmod(0o755)
    variables = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "SLURM_JOB_ID": "7"}
    ended = subprocess.run([tmp_path / "job"], env=variables, check=False).returncode
    asked = [path.read_text() for path in tmp_path.glob("asked")]
    assert (ended, asked) == ((0, ["requeue 7\n"]) if status > 1 else (status, []))
