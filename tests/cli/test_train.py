"""The train command, from a config to a run's folder."""

import codecs

import pytest
import torch
from commands import (
    CLOCK,
    QUICK,
    TINY,
    TINY_ON_POLICY,
    TINY_TRPO,
    call,
    call_once,
    run,
)
from folders import actor_weights, chosen, config, result
from manual import ROOT, defaults

from torchrl_wpo import train


def test_a_run_records_what_auto_chose_and_keeps_the_word(tmp_path):
    run(tmp_path, *TINY, "device=auto")
    assert "auto" not in (tmp_path / "chosen.json").read_text()
    assert (chosen(tmp_path)["policy"], chosen(tmp_path)["eval"]["max_steps"]) == ("gaussian", 10)
    assert config(tmp_path)["device"] == "auto"


def shipped(*groups):
    paths = [path for group in groups for path in ROOT.glob(f"conf/{group}/[a-z]*.yaml")]
    return sorted(f"{path.parent.name}={path.stem}" for path in paths if path.stem != "custom")


@pytest.mark.parametrize("option", shipped("algo", "policy", "network"))
def test_every_shipped_config_trains_its_own_networks(option, tmp_path):
    overrides = [option, *QUICK[:4], "total_frames=100", "algo.frames_per_batch=100"]
    if not option.startswith("algo=") or option in ("algo=wpo", "algo=sac"):
        overrides += ["algo.warmup_frames=99", "algo.batch_size=16"]
    if option == "network=cnn":
        overrides += ["env.factory=cue.Square", "+env.kwargs.side=16"]
    if option in ("algo=q_npg", "algo=log_linear_npg"):  # few episodes of FrozenLake are paid
        overrides.append("env.name=CliffWalking-v1")
    run(tmp_path, *overrides)
    assert not torch.equal(actor_weights(tmp_path), actor_weights(tmp_path, 0))


@pytest.mark.parametrize("option", shipped("logger", "collector"))
def test_every_shipped_logger_and_collector_composes(option):
    """Each is run by a test of its own."""
    group, name = option.split("=")
    assert defaults(option)[group]["backend" if group == "logger" else "name"] == name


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
    overrides += ["env.num_envs=10", "eval.interval=1e6"]
    assert run(tmp_path, *overrides)["eval_return"] == 5
    assert not torch.equal(actor_weights(tmp_path), actor_weights(tmp_path, 0))


@pytest.mark.parametrize("base", [TINY, TINY_TRPO])
def test_a_seed_fixes_the_run_however_often_it_is_evaluated(base, tmp_path):
    learned = []
    for index, override in enumerate(["eval.interval=100", "eval.interval=300", "seed=1"]):
        run(tmp_path / str(index), *base, override)
        learned.append(actor_weights(tmp_path / str(index)))
    assert torch.equal(learned[0], learned[1])
    assert not torch.equal(learned[0], learned[2])


def test_trpo_learns_cartpole(tmp_path):
    overrides = ["algo=trpo", "env.name=CartPole-v1", "total_frames=15000", "eval.interval=1e9"]
    assert run(tmp_path, *overrides, "progress=false")["eval_return"] > 150


@pytest.mark.parametrize("sweep", ["{}", "choice({})"])
def test_a_sweep(sweep, tmp_path):
    call(
        train,
        "-m",
        *TINY,
        "total_frames=100",
        "seed=0,1",
        "env.name=" + sweep.format("Pendulum-v1,MountainCarContinuous-v0"),
        f"hydra.sweep.dir={tmp_path}",
    )
    assert len({result(tmp_path / str(job))["eval_return"] for job in range(4)}) == 4


@pytest.mark.parametrize(("envs", "warned"), [(34, False), (50, True)])
def test_a_batch_too_short_for_its_returns_is_pointed_out(envs, warned, tmp_path, capfd):
    run(
        tmp_path,
        *TINY,
        CLOCK,
        "total_frames=1",
        "algo.n_steps=3",
        "algo.frames_per_batch=100",
        f"env.num_envs={envs}",
    )
    assert ("algo.frames_per_batch to 150" in capfd.readouterr().err) == warned


EXPERIMENT = """# @package _global_
# réglages
defaults:
  - override /policy: cholesky
total_frames: 2e2
algo:
  replay_size: 1_000
"""


@pytest.mark.parametrize(
    "prefix", [b"", codecs.BOM_UTF8, b"---\n", "# Zoë's\n\n# @ home\n".encode()]
)
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_a_users_experiment_file_as_people_save_it(prefix, newline, tmp_path):
    (tmp_path / "experiment").mkdir()
    (tmp_path / "experiment/mine.yaml").write_bytes(
        prefix + EXPERIMENT.replace("\n", newline).encode()
    )
    call_once(
        train,
        "--config-dir",
        tmp_path,
        *QUICK,
        "+experiment=mine",
        f"hydra.run.dir={tmp_path / 'run'}",
    )
    values = config(tmp_path / "run")
    assert (values["total_frames"], values["algo"]["replay_size"]) == (200, 1000)
    assert values["policy"]["name"] == "cholesky"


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
    named = ["logger=wandb", f"logger.name={text}", f"hydra.run.dir={text}"]
    call_once(train, *TINY, "total_frames=100", *named)
    call_once(train, f"resume={text}", "total_frames=200")
    assert result(tmp_path / text)["frames"] == 200
    assert config(tmp_path / text)["logger"]["name"] == text
    assert [path.name for path in tmp_path.iterdir()] == [text]
