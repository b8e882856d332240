"""Whole runs on a GPU."""

import json
import math

import pytest
import torch
from commands import (
    CLOCK,
    TINY,
    TINY_ON_POLICY,
    build,
    reopened,
    resume,
    run,
    run_evaluate,
)

import torchrl_wpo

SHORT = ["total_frames=200", "eval.interval=200", "device=cuda"]
OFF = [*TINY, *SHORT, "algo.updates_per_step=0.16"]
ON = [*TINY_ON_POLICY, *SHORT]
SEARCH = ["algo.loss.fisher=parameters", "algo.line_search.enabled=true"]
ON_DEVICE = ["env.factory=batched_envs.Drift", "+env.kwargs.device=cuda", "+env.kwargs.count=20"]


def chosen(folder):
    return json.loads((folder / "chosen.json").read_text())


@pytest.mark.parametrize(
    "overrides",
    [
        OFF,
        [*OFF, "algo=sac", "algo.tau=0.01", "algo.replay_recency=0"],
        [*OFF, "policy=cholesky", "algo.loss.kl_mean_weight=1"],
        [*OFF, "policy=mixture"],
        [*OFF, "env.name=Acrobot-v1"],
        [*OFF, "env.factory=action_envs.MaskedSigns"],
        [*OFF, "env.factory=action_envs.Signs", "+env.kwargs.kind=hybrid", "policy=low_rank"],
        [*OFF, *SEARCH, "algo.updates_per_step=0.02"],
        [*OFF, "network=lstm", "network.memory_size=4", "algo.updates_per_step=0.02"],
        [*ON, "algo=trpo"],
        [*ON, "algo=npg", "env.name=CartPole-v1"],
        [
            *ON,
            "algo=ppo",
            "algo.epochs=2",
            "algo.batch_size=25",
            "update.cuda_graph=true",
            "algo.loss.entropy_coeff=0.01",
        ],
        [*ON, "algo=trpo", "env.name=FrozenLake-v1"],
    ],
    ids=lambda overrides: " ".join(overrides[-3:]),
)
def test_each_algorithm_trains_and_leaves_a_clean_screen(overrides, tmp_path, capfd, caplog):
    assert math.isfinite(run(tmp_path, *overrides)["eval_return"])
    assert chosen(tmp_path)["device"] == "cuda:0"
    assert "cannot be captured" not in capfd.readouterr().err
    assert not [record for record in caplog.records if record.name in ("tensordict", "torchrl")]


@pytest.mark.parametrize("algo", ["q_npg", "log_linear_npg"])
def test_the_linear_algorithms_run(algo, tmp_path):
    overrides = [f"algo={algo}", "device=cuda", "total_frames=200", "progress=false"]
    assert math.isfinite(run(tmp_path, *overrides)["eval_return"])


@pytest.mark.parametrize("overrides", [OFF, [*ON, "algo=trpo"]])
def test_a_run_moves_between_devices(overrides, tmp_path):
    run(tmp_path, *overrides, CLOCK)
    assert resume(tmp_path, "device=cpu", "total_frames=300")["frames"] == 300
    assert resume(tmp_path, "device=cuda", "total_frames=400")["frames"] == 400
    assert all(weight.is_cuda for weight in reopened(tmp_path).learner.loss.parameters())


def test_the_second_gpu_is_made_current(tmp_path, machine):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    run(tmp_path, *OFF, "device=cuda:1")
    assert chosen(tmp_path)["device"] == "cuda:1"
    assert chosen(tmp_path)["update"]["cuda_graph"] is True
    assert torch.cuda.current_device() == 0


@pytest.mark.parametrize("overrides", [OFF, [*ON, "algo=trpo"], [*ON, "algo=ppo"]])
@pytest.mark.parametrize("device", ["auto", "cpu"])
def test_an_environment_on_the_gpu_trains(overrides, device, tmp_path):
    run(tmp_path, *overrides, *ON_DEVICE, f"device={device}")
    run_evaluate(tmp_path, "episodes=2", "trust=true")
    action = torchrl_wpo.load(tmp_path, trust=True).predict({"position": torch.zeros(2).numpy()})
    assert action.shape == (2,)


def test_torchrls_batched_pendulum_trains_on_the_gpu(tmp_path):
    env = ["env.factory=batched_envs.pendulums", *ON_DEVICE[1:]]
    assert run(tmp_path, *ON, "algo=trpo", *env)["eval_return"] < 0


@pytest.mark.parametrize("overrides", [OFF, [*ON, "algo=trpo"]])
def test_collecting_and_learning_copy_no_data_to_the_host(overrides, tmp_path, watched):
    training = build(tmp_path, *overrides, *ON_DEVICE)
    collector = training.make_collector(0)
    watched.downloads.clear()
    for frames in (100, 200):
        batch = collector.sample()
        assert all(value.is_cuda for value in batch.values(True, True))
        trainer = type("Progress", (), {"collected_frames": frames})
        outputs = training.learner.step(trainer, batch)
    assert outputs["loss_actor" if overrides is OFF else "loss_objective"].is_cuda
    assert max(watched.downloads, default=0) <= 1


def test_a_gpu_that_cannot_start_is_passed_over(tmp_path, monkeypatch, capfd):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    run(tmp_path, *OFF, "device=auto")
    assert capfd.readouterr().err.count("The GPU cannot be used") == 1
    assert chosen(tmp_path)["device"] == "cpu"
