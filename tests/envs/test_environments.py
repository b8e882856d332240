"""Environments, collectors, and what reaches the learner."""

import subprocess
import sys
import time

import gymnasium as gym
import numpy as np
import oracles
import pytest
import torch
from commands import CLOCK, QUICK, TINY, TINY_ON_POLICY, build, metric, reopened, result, run
from loopback import ISOLATED, can_isolate, ray_variables
from numpy.testing import assert_allclose
from tensordict import TensorDict

from torchrl_wpo import fit
from torchrl_wpo.envs.mdp_reader import read_mdp
from torchrl_wpo.modules import Normalizer


@pytest.mark.parametrize("n", [1, 3])
@pytest.mark.parametrize("truncate", [False, True])
def test_replay_holds_every_raw_step_and_joins_no_episodes(n, truncate, tmp_path):
    run(
        tmp_path,
        *TINY,
        CLOCK,
        f"algo.n_steps={n}",
        "algo.gamma=1",
        f"+env.kwargs.truncate={truncate}",
    )
    rows = reopened(tmp_path).learner.replay[:]
    time, later = rows["observation"], rows["next", "observation"]
    assert len(rows) == 300  # the warm-up included
    assert torch.equal(later, (time + n).clamp_max(5))
    assert torch.equal(rows["next", "reward"], later - time)
    assert torch.equal(rows["steps_to_next_obs"], (later - time)[:, 0].long())
    assert torch.equal(rows["next", "terminated"], (later == 5) & (not truncate))


def test_environments_of_a_batch_reset_apart(tmp_path):
    run(tmp_path, *TINY, CLOCK, "+env.kwargs.length=0", "algo.n_steps=1")
    rows = reopened(tmp_path).learner.replay[:].reshape(3, 4, 25).permute(1, 0, 2).reshape(4, 75)
    expected = rows["next", "observation"] * ~rows["next", "done"]
    assert torch.equal(rows["observation"][:, 1:], expected[:, :-1])
    assert not torch.equal(rows["next", "done"][0], rows["next", "done"][1])


def test_action_repeat_counts_frames_and_stops_at_the_end(tmp_path):
    done = run(tmp_path, *TINY, CLOCK, "env.action_repeat=3", "total_frames=600", "algo.n_steps=1")
    rewards = reopened(tmp_path).learner.replay[:]["next", "reward"]
    assert (done["frames"], done["eval_return"], len(rewards)) == (600, 5, 200)
    assert set(rewards.flatten().tolist()) == {3, 2}
    assert {value for _, value in metric(tmp_path, "train/return")} == {5}


def test_advantages_stop_at_a_truncation(tmp_path):
    learner = build(
        tmp_path, "algo=trpo", *QUICK, CLOCK, "algo.gamma=0.5", "algo.gae_lambda=1"
    ).learner
    learner._value = lambda observation: observation.sign() * 99 + 1  # 1, then 100
    observation, done = torch.tensor([[[0.0], [1.0]]]), torch.ones(1, 2, 1, dtype=torch.bool)
    after = {
        "observation": observation,
        "reward": 0 * observation,
        "done": done,
        "terminated": ~done,
    }
    rows = TensorDict(
        observation=observation, action=torch.zeros(1, 2, 2), next=after, batch_size=[1, 2]
    )
    assert learner.estimate(rows)["advantage"].flatten().tolist() == [-0.5, -50]


@pytest.mark.parametrize("base", [TINY, ["algo=trpo", *TINY_ON_POLICY, "env.action_repeat=2"]])
def test_a_users_env_base_with_nested_observations(base, tmp_path):
    assert run(tmp_path, *base, "env.factory=toy_envs.Point")["eval_return"] < 0
    assert reopened(tmp_path).agent.normalizer.mean.shape == (3,)


@pytest.mark.parametrize(
    ("module", "name", "size"),
    [("dm_control", "dm_control/cartpole-balance", 5), ("mujoco", "Hopper-v4", 11)],
)
def test_simulators(module, name, size, tmp_path):
    pytest.importorskip(module)
    assert run(tmp_path, *TINY, f"env.name={name}")["eval_return"] > 0
    assert reopened(tmp_path).agent.observations.size == size


def test_tuple_observations(tmp_path):
    assert (
        -1
        <= run(tmp_path, "algo=trpo", *TINY_ON_POLICY, "env.name=Blackjack-v1")["eval_return"]
        <= 1
    )


@pytest.mark.parametrize("kind", ["local", "sync", "async"])
def test_workers_get_the_new_weights_and_normaliser(kind, tmp_path):
    built = build(tmp_path, *TINY, CLOCK, f"collector={kind}")
    collector = built.make_collector(0)
    try:
        batches = iter(collector)
        assert next(batches)["policy_action"].min() < 0
        with torch.no_grad():  # only both changes together give an action near 1
            built.acting.normalizer.mean.fill_(100)
            built.acting.network[0].hidden[0].weight.fill_(-1)
            built.acting.network[0].hidden[0].bias.fill_(-5)
            built.acting.network[0].output.weight[:2] = 1
        collector.update_policy_weights_()
        assert [next(batches) for _ in range(4)][-1]["policy_action"].min() > 0.99
    finally:
        collector.shutdown()


def test_an_async_run_follows_each_workers_episodes(tmp_path):
    """The pause makes a worker drop batches."""
    overrides = [*TINY, CLOCK, "+env.kwargs.length=7", "collector=async", "total_frames=800"]
    pause = [lambda row: time.sleep(1.3 * (row.frames in (200, 300)))]
    assert fit(*overrides, folder=tmp_path, callbacks=pause).frames == 800
    assert {value for _, value in metric(tmp_path, "train/return")} == {7}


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
        "env.num_envs=5",
    ]
    command = [
        sys.executable,
        "-m",
        "torchrl_wpo.train",
        *QUICK,
        *overrides,
        f"hydra.run.dir={tmp_path / 'run'}",
    ]
    subprocess.run([*ISOLATED, *command], env=ray_variables(tmp_path), check=True, timeout=400)
    returns = [value for _, value in metric(tmp_path / "run", "train/return")]
    assert returns[-1] > 3 * returns[0]
    assert result(tmp_path / "run")["frames"] == 16000


def test_a_toy_text_table_absorbs_at_terminations():
    mdp = read_mdp(gym.make("CliffWalking-v1"), 0.99)
    assert mdp.optimal_value == pytest.approx(-sum(0.99**t for t in range(13)))


@pytest.mark.parametrize(
    ("algo", "key"), [("q_npg", "value_target"), ("log_linear_npg", "advantage")]
)
def test_the_papers_sampler_is_unbiased(algo, key, tmp_path):
    lake = [
        "+env.kwargs.desc=[SG]",
        "+env.kwargs.is_slippery=false",
        "+env.kwargs.max_episode_steps=1",
    ]
    built = build(
        tmp_path, f"algo={algo}", "algo.sampler=paper", "algo.gamma=0.8", "env.num_envs=200", *lake
    )
    built.acting.network.weight.data[0, 2] = np.log(0.5)  # moving right, to the goal, has 1/7
    sampler = built.make_collector(0)
    rows = torch.cat([sampler.sample()["rows"] for _ in range(150)])
    stay = np.array([[[1.0], [1.0], [0.0], [1.0]]])
    policy = np.array([[2, 2, 1, 2]]) / 7
    q = oracles.action_values(stay, 1 - stay[..., 0], 0.8, policy)[0]
    kept = rows[rows["collector", "mask"]]
    assert len(kept) / len(rows) == pytest.approx(0.2 / (1 - 0.8 * 6 / 7), abs=0.01)
    means = [kept[key][kept["action"] == action].mean() for action in range(4)]
    assert_allclose(means, q - (key == "advantage") * policy[0] @ q, atol=0.05)


def test_the_normaliser_has_the_moments_of_all_its_batches():
    normalizer, data = Normalizer(2), 1e4 + torch.randn(50, 2, dtype=torch.float64)
    for part in data.split([1, 19, 30]):
        normalizer.update(part)
    assert_allclose(
        [normalizer.mean, normalizer.variance], [data.numpy().mean(0), data.numpy().var(0)]
    )
