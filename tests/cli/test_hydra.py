"""Users' own configs, sweepers and launchers."""

import json
import os
import signal
import subprocess
import sys

import pytest
import yaml
from commands import TINY, TINY_ON_POLICY, call, refusal, resume, run, start, wait_for
from folders import config, metric, result
from wandb_files import read_wandb

from torchrl_wpo import fit, train

SHORT = [*TINY_ON_POLICY, "total_frames=100"]


def test_a_sweep_over_algorithms_takes_a_key_that_they_share(tmp_path):
    call(train, "-m", "algo=trpo,ppo", "algo.gae_lambda=0.9", *SHORT, f"hydra.sweep.dir={tmp_path}")
    algos = [config(tmp_path / job)["algo"] for job in "01"]
    assert [(algo["name"], algo["gae_lambda"]) for algo in algos] == [("trpo", 0.9), ("ppo", 0.9)]


def test_a_sweep_goes_on_after_a_job_stores_a_config_with_our_files_name(tmp_path, monkeypatch):
    (tmp_path / "storing.py").write_text(
        "from hydra.core.config_store import ConfigStore\nfrom toy_envs import Clock\n"
        "ConfigStore.instance().store('csv', {'exp_name': 'theirs'}, group='logger')\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    jobs = ["seed=0,1", "env.factory=storing.Clock", f"hydra.sweep.dir={tmp_path}"]
    call(train, "-m", "algo=trpo", *SHORT, *jobs)
    assert config(tmp_path / "1")["logger"] == config(tmp_path / "0")["logger"]


@pytest.mark.parametrize(("name", "parent"), [("mine", "config"), ("config", "torchrl_wpo")])
def test_a_users_config_extends_ours_and_has_a_helper_key(name, parent, tmp_path):
    text = f"defaults: [{parent}, _self_]\nwidth: 5\nalgo:\n  actor_hidden: ['${{width}}']\n"
    (tmp_path / f"{name}.yaml").write_text(text)
    flags = [f"--config-path={tmp_path}", f"--config-name={name}"]
    run(tmp_path / "run", *flags, *(key for key in TINY if "actor_hidden" not in key))
    assert config(tmp_path / "run")["algo"]["actor_hidden"] == [5]


def test_experiments_name_their_runs_and_sort_them_in_wandb(tmp_path):
    (tmp_path / "experiment").mkdir()
    for name in "ab":
        (tmp_path / f"experiment/{name}.yaml").write_text("# @package _global_\nseed: 3\n")
    jobs = ["+experiment=a,b", "logger=wandb", f"hydra.sweep.dir={tmp_path}"]
    call(train, "-m", f"--config-dir={tmp_path}", "algo=trpo", *SHORT, *jobs)
    for job, name in zip("01", "ab", strict=True):
        assert config(tmp_path / job)["experiment"] == name
        logged = next(x.run for x in read_wandb(tmp_path / job) if x.HasField("run"))
        assert (logged.display_name, logged.run_group) == (f"{name}-trpo-Pendulum-v1-3", name)
    assert resume(tmp_path / "0", "+experiment=a")["frames"] == 100
    assert "experiment is a in this run" in refusal(resume, tmp_path / "0", "+experiment=b")
    assert "--config-dir" in refusal(run, tmp_path / "new", "+experiment=a")


def test_a_saved_config_keeps_text_and_numbers_apart_whoever_reads_it(tmp_path):
    fit("algo=trpo", *SHORT, experiment="1e3", folder=tmp_path / "a")
    path = tmp_path / "a/config.yaml"
    edited = (
        path.read_text().replace("kwargs: {}", "kwargs: {g: 1e1}", 1).replace("info: []", "info:")
    )
    path.write_bytes(edited.replace("\n", "\r\n").encode("utf-8-sig"))
    run(tmp_path / "b", f"--config-path={tmp_path / 'a'}")
    resume(tmp_path / "a")
    for values in (config(tmp_path / "a"), config(tmp_path / "b")):
        assert (values["experiment"], values["env"]["kwargs"]) == ("1e3", {"g": 10.0})


def test_submitit_may_requeue_a_job_that_meets_its_time_limit(tmp_path, monkeypatch):
    submitit = pytest.importorskip("submitit")

    def executor(**options):
        raise SystemExit(f"{options['slurm_max_num_timeout']} timeouts")

    monkeypatch.setattr(submitit, "AutoExecutor", executor)
    launcher = ["-m", "hydra/launcher=submitit_slurm", f"hydra.sweep.dir={tmp_path}"]
    assert refusal(call, train, *launcher) == "100 timeouts"


@pytest.mark.parametrize(
    ("overrides", "key", "choose"),
    [
        ([], "eval_return", max),
        (["eval.metric=episode_length", "eval.direction=minimize"], "eval_episode_length", min),
    ],
)
def test_optuna_finds_the_best_value_of_the_metric(overrides, key, choose, tmp_path):
    pytest.importorskip("hydra_plugins.hydra_optuna_sweeper")
    sweeper = ["hydra/sweeper=optuna", "hydra.sweeper.n_trials=3", "hydra.sweeper.n_jobs=1"]
    space = ["env.factory=reporting.Scored", "+env.kwargs.length=range(2,9)", *overrides]
    seeded = ["hydra.sweeper.sampler.seed=0", f"hydra.sweep.dir={tmp_path}"]
    call(train, "-m", "algo=trpo", *SHORT, *sweeper, *space, *seeded)
    returns = [result(tmp_path / str(job))[key] for job in range(3)]
    best = yaml.safe_load((tmp_path / "optimization_results.yaml").read_text())["best_value"]
    assert best == choose(returns)
    assert len(set(returns)) > 1


def test_the_joblib_launcher_runs_jobs_that_have_workers(tmp_path):
    pytest.importorskip("hydra_plugins.hydra_joblib_launcher")
    launcher = ["hydra/launcher=joblib", "hydra.launcher.n_jobs=2", f"hydra.sweep.dir={tmp_path}"]
    overrides = ["algo=trpo", *SHORT, "collector=sync", "collector.workers=1", *launcher]
    command = [sys.executable, "-m", "torchrl_wpo.train", "-m", *overrides]
    subprocess.run(command, check=True, timeout=170)
    assert result(tmp_path / "0")["frames"] == 100


@pytest.mark.parametrize("dated", [False, True])
def test_a_requeued_job_saves_and_goes_on_by_itself(dated, tmp_path, monkeypatch):
    first, second = (tmp_path / ("10-00-0" + n if dated else "run") for n in "12")
    overrides = [*TINY, "total_frames=3000", "eval.interval=3000"]
    process = start(*overrides, f"hydra.run.dir={first}", prepare=_enter_slurm)
    wait_for((first / "metrics/scalars/train/alpha.csv").exists, process)
    os.kill(process.pid, signal.SIGUSR2)
    process.join(60)
    assert process.exitcode == 128 + signal.SIGUSR2
    rows = metric(first, "train/alpha")
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    monkeypatch.setenv("SLURM_RESTART_COUNT", "1")
    call(train, *overrides, f"hydra.run.dir={second}")
    assert result(first)["frames"] == 3000 > rows[-1][0]
    assert metric(first, "train/alpha")[: len(rows)] == rows
    assert list(tmp_path.iterdir()) == [first]


def _enter_slurm():
    os.environ["SLURM_JOB_ID"] = "7"


def test_another_job_does_not_take_over_a_run(tmp_path, monkeypatch):
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    monkeypatch.setenv("SLURM_RESTART_COUNT", "1")
    run(tmp_path, *TINY)
    assert "already holds a run" in refusal(run, tmp_path, *TINY, "seed=1")
    assert json.loads((tmp_path / "job.json").read_text())["task"] == "7.0"
