"""The train command, from a config to a run's folder."""

import codecs
import subprocess
import sys

import pytest
import torch
import yaml
from commands import (
    CLOCK,
    QUICK,
    TINY,
    TINY_ON_POLICY,
    build,
    call,
    metric,
    reopened,
    result,
    run,
    without_torchrls_notice,
)
from pipelines import weights

from torchrl_wpo import train
from torchrl_wpo.cli import command


def test_the_command_writes_the_run_folder_and_shows_progress(tmp_path):
    command = [sys.executable, "-m", "torchrl_wpo.train", *TINY, "progress=true"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True)
    (folder,) = tmp_path.glob("outputs/*/*")
    assert "frame/s" in done.stderr
    assert "return=" in done.stderr
    assert "Warning" not in without_torchrls_notice(done.stderr)
    assert result(folder)["frames"] == 300
    assert result(folder)["eval_return"] == metric(folder, "eval/return")[-1][1] < 0
    assert [frames for frames, _ in metric(folder, "train/loss_qvalue")] == [200, 300]
    assert (folder / "learning_curve.png").read_bytes().startswith(b"\x89PNG")
    assert yaml.safe_load((folder / "config.yaml").read_text())["algo"]["name"] == "wpo"


@pytest.mark.parametrize(
    "option",
    [
        f"{path.parent.name}={path.stem}"
        for group in ("algo", "policy", "network", "logger", "collector")
        for path in sorted((command.CONF / group).glob("[a-z]*.yaml"))
        if path.stem != "custom"
    ],
)
def test_every_shipped_config_composes_and_instantiates(option, tmp_path):
    if option in ("logger=tensorboard", "collector=ray"):
        pytest.importorskip(option.partition("=")[2])
    picture = ["env.factory=cue.Square"] * (option == "network=cnn")
    built = build(tmp_path, option, *picture, "eval.episodes=1")
    assert set(built.agent.network.parameters()) <= set(built.learner.loss.parameters())


@pytest.mark.parametrize(
    "overrides",
    [
        "algo=sac",
        "algo=sac policy=cholesky algo.critic_normalization=layer",
        "policy=cholesky algo.loss.velocity=radial algo.loss.control_variate=true",
        "policy=mixture algo.loss.num_samples=2 algo.loss.antithetic=true",
        "policy=mixture policy.block_fisher=false algo.loss.transport=action",
        "policy=beta algo.loss.velocity=torch.tanh update.bfloat16=true",
        "policy=custom policy.head=toy_envs.head policy.distribution=pipelines.Logistic"
        " policy.parameters=[centre,width]",
        "algo.loss.entropy_bonus=false algo.loss.kl_mean_bound=0.01 algo.loss.kl_scale_weight=5",
        "algo.loss.loss_function=l2 algo.critic_normalization=none algo.replay_recency=0",
        "algo.loss.fisher=parameters",
        "algo.loss.fisher=parameters algo.line_search.enabled=true",
        "+env.kwargs.actions=matrix",
        "+env.kwargs.actions=unbounded policy=cholesky",
        "algo=npg",
        "algo=ppo policy=cholesky",
        "algo=ppo +env.kwargs.actions=discrete",
        "algo=trpo policy=mixture algo.loss.entropy_coeff=0.01",
        "algo=trpo policy=beta",
        "algo=log_linear_npg +env.kwargs.actions=discrete",
        "algo=q_npg +env.kwargs.actions=discrete algo.features.name=toy_envs.pair_features",
        "algo=q_npg +env.kwargs.actions=discrete algo.sampler=paper algo.gamma=0.7",
    ],
)
def test_each_option_moves_the_policy(overrides, tmp_path):
    on_policy = overrides.startswith("algo=") and not overrides.startswith("algo=sac")
    overrides = [*(TINY_ON_POLICY if on_policy else TINY), CLOCK, *overrides.split()]
    before = weights(build(tmp_path, *overrides).agent)
    assert run(tmp_path, *overrides)["eval_return"] == 5
    assert not torch.equal(weights(reopened(tmp_path).agent), before)


@pytest.mark.parametrize(("algo", "base"), [("wpo", TINY), ("trpo", TINY_ON_POLICY)])
def test_a_seed_fixes_the_run_however_often_it_is_evaluated(algo, base, tmp_path):
    learned = []
    for index, override in enumerate(["eval.interval=100", "eval.interval=300", "seed=1"]):
        run(tmp_path / str(index), f"algo={algo}", *base, override)
        learned.append(weights(reopened(tmp_path / str(index)).agent))
    assert torch.equal(learned[0], learned[1])
    assert not torch.equal(learned[0], learned[2])


def test_total_frames_may_be_below_the_warm_up(tmp_path):
    assert run(tmp_path, *QUICK, "total_frames=200")["frames"] == 200
    assert len(reopened(tmp_path).learner.replay) == 200


def test_trpo_learns_cartpole(tmp_path):
    overrides = ["algo=trpo", "env.name=CartPole-v1", "total_frames=15000", "eval.interval=1e9"]
    assert run(tmp_path, *overrides, "progress=false")["eval_return"] > 150


@pytest.mark.parametrize(
    ("algo", "env"), [("q_npg", "CliffWalking-v1"), ("log_linear_npg", "FrozenLake-v1")]
)
def test_an_exact_run_closes_the_gap(algo, env, tmp_path):
    done = run(
        tmp_path,
        *QUICK,
        f"algo={algo}",
        "algo.exact=true",
        f"env.name={env}",
        "log_interval=1",
        "total_frames=100",
    )
    assert done["frames"] == 100
    assert done["optimality_gap"] < 1e-6 < metric(tmp_path, "eval/optimality_gap")[0][1]
    assert metric(tmp_path, "train/regression_error")[-1][1] < 1e-12


@pytest.mark.parametrize("sweep", ["{}", "choice({})"])
def test_a_sweep(sweep, tmp_path):
    call(
        train,
        "-m",
        *TINY,
        "seed=0,1",
        "env.name=" + sweep.format("Pendulum-v1,MountainCarContinuous-v0"),
        f"hydra.sweep.dir={tmp_path}",
    )
    assert len({result(tmp_path / str(job))["eval_return"] for job in range(4)}) == 4


@pytest.mark.parametrize(("envs", "warned"), [(34, False), (50, True)])
def test_a_batch_too_short_for_its_returns_is_pointed_out(envs, warned, tmp_path, capfd):
    run(tmp_path, *TINY, CLOCK, "algo.n_steps=3", f"env.num_envs={envs}")
    assert ("algo.frames_per_batch to 150" in capfd.readouterr().err) == warned


EXPERIMENT = """# @package _global_
# réglages
defaults:
  - override /policy: cholesky
total_frames: 2e2
algo:
  replay_size: 1_000
"""


@pytest.mark.parametrize("prefix", [b"", codecs.BOM_UTF8, b"---\n"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_a_users_experiment_file_as_people_save_it(prefix, newline, tmp_path):
    (tmp_path / "experiment").mkdir()
    (tmp_path / "experiment/mine.yaml").write_bytes(
        prefix + EXPERIMENT.replace("\n", newline).encode()
    )
    call(
        train,
        "--config-dir",
        tmp_path,
        *QUICK,
        "+experiment=mine",
        f"hydra.run.dir={tmp_path / 'run'}",
    )
    cfg = reopened(tmp_path / "run").cfg
    assert (cfg.total_frames, cfg.algo.replay_size, cfg.policy.name) == (200, 1000, "cholesky")


def test_a_users_own_primary_config(tmp_path):
    (tmp_path / "mine.yaml").write_text("defaults: [config, _self_]\ntotal_frames: 100\n")
    call(
        train,
        "--config-path",
        tmp_path,
        "--config-name",
        "mine",
        *QUICK,
        f"hydra.run.dir={tmp_path / 'run'}",
    )
    assert result(tmp_path / "run")["frames"] == 100


@pytest.mark.parametrize("text", ["1.10", "1e5", "true", "Zoë's run, (2) = a\\"])
def test_names_and_paths_stay_text(text, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    call(train, *TINY, "total_frames=100", f"+logger.name={text}", f"hydra.run.dir={text}")
    call(train, f"resume={text}", "total_frames=200")
    assert result(tmp_path / text)["frames"] == 200
    assert reopened(tmp_path / text).cfg.logger.name == text
    assert [path.name for path in tmp_path.iterdir()] == [text]
