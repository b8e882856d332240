"""Whole runs on a GPU."""

import math
from contextlib import contextmanager
from typing import ClassVar
from unittest import mock

import gymnasium as gym
import numpy as np
import pytest
import torch
from batched_envs import Drift
from commands import CLOCK, TINY, TINY_ON_POLICY, resume, run, run_evaluate
from folders import actor_weights, chosen
from own_loops import FEW, Target, own_actor, own_critic, train
from stand_in.graphs import Graph
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torchrl.data import LazyTensorStorage, ReplayBuffer
from torchrl.modules import ValueOperator
from toy_envs import Clock

import torchrl_wpo
from torchrl_wpo import fit
from torchrl_wpo.learners import OffPolicyLearner, OnPolicyLearner

SHORT = ["total_frames=200", "eval.interval=200", "device=cuda"]
OFF = [*TINY, *SHORT, "algo.updates_per_step=0.16", "env.num_envs=10"]
ON = [*TINY_ON_POLICY, *SHORT, "env.num_envs=10"]
TRPO = [*ON, "algo=trpo", "algo.critic_steps=2"]
SEARCH = ["algo.loss.fisher=parameters", "algo.line_search.enabled=true"]
ON_DEVICE = ["env.factory=batched_envs.Drift", "+env.kwargs.device=cuda", "+env.kwargs.count=20"]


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
        TRPO,
        [*TRPO, "algo=npg", "env.name=CartPole-v1"],
        [*TRPO, "algo.batch_size=40", "algo.loss.regression=npg"],
        [
            *ON,
            "algo=ppo",
            "algo.epochs=2",
            "algo.batch_size=25",
            "update.cuda_graph=true",
            "algo.loss.entropy_coeff=0.01",
        ],
        [*TRPO, "env.name=FrozenLake-v1"],
    ],
    ids=lambda overrides: " ".join(overrides[-2:]),
)
def test_each_algorithm_trains_and_leaves_a_clean_screen(overrides, tmp_path, capfd, caplog):
    assert math.isfinite(run(tmp_path, *overrides)["eval_return"])
    assert chosen(tmp_path)["device"] == "cuda:0"
    assert "cannot be captured" not in capfd.readouterr().err
    assert not [record for record in caplog.records if record.name in ("tensordict", "torchrl")]


@pytest.mark.parametrize("algo", ["q_npg", "log_linear_npg"])
def test_the_linear_algorithms_run(algo, tmp_path):
    overrides = [f"algo={algo}", "device=cuda", "total_frames=200", "progress=false"]
    overrides += ["algo.frames_per_batch=200", "eval.episodes=2"]
    assert math.isfinite(run(tmp_path, *overrides)["eval_return"])


@contextmanager
def devices_stepped():
    """The kinds of device on which optimisers have their weights."""
    devices = set()

    def note(optimizer, *arguments):
        for group in optimizer.param_groups:
            devices.update(weight.device.type for weight in group["params"])

    with register_optimizer_step_pre_hook(note):
        yield devices


@pytest.mark.parametrize("overrides", [OFF, TRPO])
def test_a_run_moves_between_devices(overrides, tmp_path):
    run(tmp_path, *overrides, CLOCK)
    for device, frames in (("cpu", 300), ("cuda", 400)):
        with devices_stepped() as devices:
            assert (
                resume(tmp_path, f"device={device}", f"total_frames={frames}")["frames"] == frames
            )
        assert devices == {device}


def test_the_second_gpu_is_made_current(tmp_path, machine):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    run(tmp_path, *OFF, "device=cuda:1")
    assert chosen(tmp_path)["device"] == "cuda:1"
    assert chosen(tmp_path)["update"]["cuda_graph"] is True
    assert torch.cuda.current_device() == 0


@pytest.mark.parametrize("overrides", [OFF, TRPO, [*ON, "algo=ppo", "algo.epochs=2"]])
@pytest.mark.parametrize("device", ["auto", "cpu"])
def test_an_environment_on_the_gpu_trains(overrides, device, tmp_path):
    run(tmp_path, *overrides, *ON_DEVICE, f"device={device}")
    run_evaluate(tmp_path, "episodes=2", "trust=true")
    action = torchrl_wpo.load(tmp_path, trust=True).predict({"position": torch.zeros(2).numpy()})
    assert action.shape == (2,)


def test_torchrls_batched_pendulum_trains_on_the_gpu(tmp_path):
    env = ["env.factory=batched_envs.pendulums", *ON_DEVICE[1:]]
    run(tmp_path, *TRPO, *env)
    assert not torch.equal(actor_weights(tmp_path, 0), actor_weights(tmp_path))


@pytest.mark.parametrize("overrides", [OFF, TRPO])
def test_collecting_and_learning_copy_no_data_to_the_host(overrides, tmp_path, watched):
    """From the first step to the last, it learns from two batches and resets in the third."""
    downloads_before = []

    class Watched(Drift):
        def _step(self, state):
            assert state["action"].is_cuda
            downloads_before.append(len(watched.downloads))
            return super()._step(state)

    quiet = ["total_frames=300", "eval.interval=1e6", "log_interval=1e6", "eval.max_steps=1"]
    with devices_stepped() as devices:
        torchrl_wpo.fit(lambda: Watched(20, "cuda", length=12), *overrides, *quiet, folder=tmp_path)
    assert devices == {"cuda"}
    *_, evaluation = downloads_before
    training = downloads_before[-16:-1]  # the one step of the evaluation comes last
    assert max(watched.downloads[training[0] : training[-1]], default=0) <= 1
    assert max(watched.downloads[evaluation:]) > 1  # the checkpoint does come to the host


def test_an_environment_on_the_gpu_starts_afresh_after_each_evaluation(tmp_path):
    seeds = []

    class Seeded(Drift):
        def _set_seed(self, seed):
            seeds.append(seed)

    fit(Seeded(20, "cuda"), *TRPO, "total_frames=500", "eval.interval=100", folder=tmp_path)
    for_training = [seed for seed in seeds if seed != 1_000_000]
    assert len(set(for_training)) == len(for_training) == 6


class Endless(gym.Env):
    """A simulator on the GPU that restarts its own copies, and notes the host's waits so far."""

    num_envs, device = 10, "cuda"
    observation_space, action_space = gym.spaces.Box(-1, 1, (2,)), gym.spaces.Box(-1, 1, (2,))
    metadata: ClassVar = {"autoreset_mode": gym.vector.AutoresetMode.SAME_STEP}

    def __init__(self, note):
        self.note = note

    def reset(self, *, seed=None, options=None):
        return torch.zeros(10, 2, device="cuda"), {}

    def step(self, action):
        self.note()
        return action, action[:, 0], action[:, 0] > 0.5, action[:, 1] > 0.5, {}


@pytest.mark.parametrize("overrides", [[*OFF, "env.frame_stack=2"], [*TRPO, "network=gru"]])
@pytest.mark.parametrize("resets_itself", [True, False])
def test_a_step_on_the_gpu_waits_only_to_ask_for_resets(
    overrides, resets_itself, tmp_path, watched
):
    waits = []

    class Noting(Drift):
        def _step(self, state):
            waits.append(watched.waits)
            return super()._step(state)

    env = Endless(lambda: waits.append(watched.waits)) if resets_itself else Noting(10, "cuda", 99)
    fit(env, *overrides, "eval.max_steps=1", folder=tmp_path)
    second_batch = waits[10:20]
    assert set(np.diff(second_batch)) == {0 if resets_itself else 1}


def test_the_host_collects_while_the_gpu_learns(tmp_path, watched):
    """From a round's last update to the end of the next batch, the host waits for nothing."""
    waits_at_replay, waits_at_step = {}, []

    class Noting(Clock):
        def step(self, action):
            waits_at_step.append((watched.replays, watched.waits))
            return super().step(action)

    def replay(graph):
        waits_at_replay[watched.replays + 1] = watched.waits
        original(graph)

    original, sizes = Graph.replay, ["total_frames=500", "eval.interval=1e6", "eval.max_steps=1"]
    with mock.patch.object(Graph, "replay", replay):
        assert fit(Noting, *OFF, *sizes, "algo.updates_per_step=0.3", folder=tmp_path).frames == 500
    last_batch = waits_at_step[400:500]
    ((replays, waits),) = set(last_batch)
    assert waits == waits_at_replay[replays] == waits_at_replay[replays - 29]
    assert len(waits_at_step) == 500 + 2  # and one step of each evaluating copy


@pytest.mark.parametrize("place", ["cpu", "cuda"])
@pytest.mark.parametrize("parts", ["", "actor critic", "optimizer replay", "on-policy"])
def test_a_learner_in_a_loop_of_ones_own(parts, place, caplog):
    env = Target((10,), ("agents",), (2,), length=3, device=place)
    if parts == "on-policy":
        learner = OnPolicyLearner(env, total_frames=200, critic_steps=2)
    else:
        replay = ReplayBuffer(storage=LazyTensorStorage(200))
        own = {"actor": own_actor(env), "critic": own_critic(env), "replay": replay}
        own = {x: (own | {"optimizer": torch.optim.RMSprop})[x] for x in parts.split()}
        learner = OffPolicyLearner(env, total_frames=200, **FEW | own | {"device": "cuda"})
    with devices_stepped() as devices:
        moved = {"policy_device": "cuda", "trust_policy": True} if "actor" in parts else {}
        assert all(map(math.isfinite, train(learner, env, 200, **moved)[-1].values()))
    assert devices == {"cuda"}
    assert parts == "on-policy" or learner.update.captures == ("actor" not in parts)
    assert "cannot be" not in caplog.text


def test_a_gpu_that_cannot_start_is_passed_over(tmp_path, monkeypatch, capfd):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    run(tmp_path, *OFF, "device=auto")
    assert capfd.readouterr().err.count("The GPU cannot be used") == 1
    assert chosen(tmp_path)["device"] == "cpu"


def test_a_run_that_collects_ahead_resumes_as_if_unbroken(tmp_path):
    task = [*OFF, CLOCK, "+env.kwargs.length=10", "checkpoint.interval=200"]
    task += ["update.cuda_graph=false", "algo.warmup_frames=0"]
    run(tmp_path / "whole", *task, "total_frames=400")
    run(tmp_path / "parts", *task)
    resume(tmp_path / "parts", "total_frames=400")
    torch.testing.assert_close(
        *(actor_weights(tmp_path / name) for name in ("whole", "parts")), atol=0, rtol=0
    )


def test_chunks_draw_the_same_dropout_masks_in_the_backward_pass(machine, monkeypatch):
    if machine:  # what torch's checkpoint asks of a GPU before it saves its generator
        monkeypatch.setattr(torch.cuda, "_initialized", True)
        monkeypatch.setattr(torch.Tensor, "get_device", lambda tensor: 0)
    env, masks, dropout = Target(device="cuda"), [], torch.nn.Dropout(0.5)
    dropout.register_forward_hook(lambda *call: masks.append((call[-1] == 0).tolist()))
    layers = torch.nn.Sequential(torch.nn.Linear(1, 8), dropout, torch.nn.Linear(8, 1))
    actor = own_actor(env, return_log_prob=True).to("cuda")
    loss = torchrl_wpo.NPGLoss(actor, ValueOperator(layers, ["cue"]).to("cuda"))
    loss.chunk_size = 5
    # In a backward pass, the stand-in cannot follow a TensorDict that moves values to its device.
    batch = env.rollout(1, actor).squeeze(-1).detach().clear_device_()
    batch["advantage"] = batch["value_target"] = batch["next", "reward"]
    loss.set_keys(action="push", sample_log_prob=actor.log_prob_keys[0])
    value, first = loss(batch)["loss_critic"], len(masks)
    value.backward()
    assert sorted(masks[first:]) == sorted(masks[first - 2 : first])
