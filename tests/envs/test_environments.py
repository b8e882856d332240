"""Environments from TorchRL, Gymnasium and simulators."""

import pytest
from commands import NO_UPDATES, TINY, TINY_TRPO, run
from folders import replay, saved

from torchrl_wpo import load


def features(folder):
    return len(saved(folder)["agent"]["normalizer.mean"])


@pytest.mark.parametrize("base", [TINY, [*TINY_TRPO, "env.action_repeat=2"]])
def test_a_users_env_base_with_nested_observations(base, tmp_path):
    score = run(tmp_path, *base, "env.factory=toy_envs.Point")["eval_return"]
    assert score == pytest.approx(load(tmp_path, trust=True).evaluate().mean())
    assert features(tmp_path) == 3


@pytest.mark.parametrize(
    ("module", "name", "size"),
    [("dm_control", "dm_control/cartpole-balance", 5), ("mujoco", "Hopper-v4", 11)],
)
def test_simulators(module, name, size, tmp_path):
    pytest.importorskip(module)
    # Each starts upright, and earns about 1 a step.
    assert run(tmp_path, *TINY, f"env.name={name}")["eval_return"] == pytest.approx(10, abs=1)
    assert features(tmp_path) == size


def test_tuple_observations(tmp_path):
    run(tmp_path, *TINY_TRPO, "env.name=Blackjack-v1")
    assert features(tmp_path) == 32 + 11 + 2


def test_the_copies_of_a_stateless_environment_start_apart(tmp_path):
    env = ["env.factory=batched_envs.pendulums", "+env.kwargs.count=20", "env.observations=[th]"]
    run(tmp_path, *NO_UPDATES, *env, "algo.frames_per_batch=20", "total_frames=20")
    assert len(replay(tmp_path)["observation"].unique()) == 20


def test_vmas_trains_with_the_preset_and_its_info_is_not_observed(tmp_path):
    pytest.importorskip("vmas")
    keywords = "+env.kwargs={scenario:navigation,num_envs:8,n_agents:1,max_steps:10}"
    env = ["env.factory=torchrl.envs.VmasEnv", keywords, "total_frames=64*envs"]
    run(tmp_path, "algo=trpo", "preset=many_envs", *env, "progress=false", "device=cpu")
    assert load(tmp_path).in_keys == [("agents", "observation")]
