"""Every kind of batched simulator, checked against one counting task."""

import math
from functools import partial

import counting
import gymnasium as gym
import numpy as np
import pytest
import torch
from commands import NO_UPDATES, TINY, TINY_ON_POLICY, TINY_TRPO
from counting import COPIES, COUNTERS, ROUTES, length_of
from folders import chosen, metric, replay, saved
from gymnasium.vector import AutoresetMode
from torchrl.envs import (
    GymWrapper,
    MultiThreadedEnv,
    SerialEnv,
    StepCounter,
    TransformedEnv,
    VmasEnv,
)
from torchrl.envs.libs.gym import convert_box_spec, register_gym_spec_conversion
from torchrl.objectives import ClipPPOLoss

from torchrl_wpo import RunError, fit, load

RAW = [*NO_UPDATES, "algo.normalize_observations=false", "algo.frames_per_batch=20"]
RAW += ["total_frames=100"]


@pytest.fixture(autouse=True)
def fresh(monkeypatch):
    COUNTERS.clear()
    counting.install_isaac_lab(monkeypatch)


def assert_counted(rows, together, gives_last, bootstraps=False):
    seen, after = rows["observation"], rows["next"]
    copy, episode, time = seen.unbind(-1)
    done = time + 1 == length_of(copy, episode, together)
    later = seen + torch.tensor([0, 0, 1])
    assert len(copy.unique()) == COPIES
    assert torch.equal(after["reward"][:, 0], time + 1)
    assert torch.equal(after["done"][:, 0], done)
    assert torch.equal(after["terminated"][:, 0], done & (episode % 2 == 1) & (not bootstraps))
    assert torch.equal(after["observation"], later.where(gives_last | ~done[:, None], seen))


@pytest.mark.parametrize("together", [False, True])
@pytest.mark.parametrize("route", ROUTES)
def test_each_step_is_stored_once_and_each_episode_is_reset_once(route, together, tmp_path):
    make, gives_last = ROUTES[route]
    options = ["eval.share_env=false", "env.info=[time]"]
    result = fit(lambda: make(together), *RAW, *options, folder=tmp_path)
    rows = replay(tmp_path)
    assert_counted(rows, together, gives_last, bootstraps="ManiSkill" in route)
    assert len(rows) == result.frames

    ends = rows["next"][rows["next", "done"][:, 0]]
    length, success = ends["reward"], ends["observation"][:, 1] % 2
    expected = {"episode_length": length, "time": length, "success": success}
    for name, values in (expected | {"return": length * (length + 1) / 2}).items():
        assert metric(tmp_path, f"train/{name}")[-1][1] == pytest.approx(values.mean().item())
    assert result.metrics["eval/time"] == result.metrics["eval/episode_length"]

    for copy in rows["observation"][:, 0].unique().tolist():
        own = rows["observation"][rows["observation"][:, 0] == copy, 1:].tolist()
        steps = [[e, t] for e in range(40) for t in range(int(length_of(copy, e, together)))]
        assert own == steps[: len(own)]
    histories = [(x.seen[i, 0], own) for x in COUNTERS for i, own in enumerate(x.lengths)]
    training = sorted(histories, key=lambda pair: sum(pair[1]))[-COPIES:]
    for copy, lengths in training:
        lengths = np.trim_zeros(lengths, "f")  # the resets before the first step
        assert lengths == [length_of(copy, episode, together) for episode in range(len(lengths))]


@pytest.mark.parametrize(
    "route", ["next step", "Isaac Lab", "IsaacLabWrapper", "GymWrapper, same step", "auto_reset"]
)
def test_an_evaluation_in_the_same_simulator_scores_every_copy_and_joins_no_episodes(
    route, tmp_path
):
    make, gives_last = ROUTES[route]
    result = fit(make(False), *RAW, "eval.interval=20", "eval.episodes=1", folder=tmp_path)
    assert_counted(replay(tmp_path), False, gives_last)
    assert {value for _, value in metric(tmp_path, "eval/return_std")} != {0}
    assert len(result.policy.evaluate(make(False))) == COPIES
    assert result.policy.evaluate(make(False), episodes=3).tolist() == [1, 3, 6]


@pytest.mark.parametrize("kind", [counting.ManiSkillLike, counting.ManiSkillVectorLike])
@pytest.mark.parametrize(("sign", "succeeds"), [(1, False), (-1, True)])
def test_maniskill_still_terminates_at_a_failure_or_a_cost(kind, sign, succeeds, tmp_path):
    class Task(kind):
        def step(self, action):
            observation, reward, *flags, info = super().step(action)
            return observation, sign * reward, *flags, info | {"success": flags[0] & succeeds}

    fit(lambda: Task(False), *RAW, folder=tmp_path)
    after = replay(tmp_path)["next"]
    is_odd = after["observation"][:, 1:2] % 2 == 1
    assert torch.equal(after["terminated"], after["done"] & is_odd)


def test_gymnasium_tasks_in_torchrls_serial_env_report_their_info(tmp_path):
    env = SerialEnv(2, lambda: GymWrapper(counting.Single(True, 0)))
    assert fit(env, *RAW, "env.info=[time]", folder=tmp_path).metrics["eval/time"] == 3
    assert 0 < metric(tmp_path, "train/success")[-1][1] < 1


def test_workers_step_simulators_of_their_own(quick_workers, tmp_path):
    fit(partial(counting.NativeVector, False), *RAW, "collector=sync", folder=tmp_path)
    assert_counted(replay(tmp_path), False, gives_last=True)


def test_an_asynchronous_vector_environment(tmp_path):
    kind = gym.vector.AsyncVectorEnv
    fit(lambda: counting.vector(AutoresetMode.SAME_STEP, False, kind), *RAW, folder=tmp_path)
    assert_counted(replay(tmp_path), False, gives_last=True)


def test_a_restarting_step_reaches_no_return_no_moment_and_no_stack(tmp_path):
    options = ["algo.normalize_observations=true", "algo.n_steps=2", "env.frame_stack=2"]
    fit(counting.NativeVector(True), *RAW, *options, folder=tmp_path)
    rows, agent = replay(tmp_path), saved(tmp_path)["agent"]
    earlier, time = rows["observation"][:, 2], rows["observation"][:, 5]
    assert torch.equal(earlier, (time - 1).clamp_min(0))
    steps = rows["steps_to_next_obs"].flatten()
    assert torch.equal(rows["next", "observation"][:, 5], time + steps)
    assert {value for _, value in metric(tmp_path, "train/return")} == {1 + 2 + 3}
    torch.testing.assert_close(agent["normalizer.mean"].float(), rows["observation"].mean(0))


def test_replayed_sequences_pass_over_restarting_steps(tmp_path):
    fit(counting.NativeVector(False), *RAW, "network=gru", folder=tmp_path)
    rows = replay(tmp_path)
    goes_on = ~rows["is_init"][:, 0]
    before = rows[(torch.arange(len(rows)) - rows["rows_back"])[goes_on]]
    assert torch.equal(rows["is_init"][:, 0], rows["observation"][:, 2] == 0)
    assert torch.equal(before["next", "observation"], rows["observation"][goes_on])


@pytest.mark.parametrize("network", ["mlp", "gru"])
def test_an_on_policy_loss_counts_no_restarting_step(network, before_each_call, tmp_path):
    counts = []
    before_each_call(
        ClipPPOLoss,
        "forward",
        lambda _, x: counts.append(int(x.get(("collector", "mask"), torch.ones(x.shape)).sum())),
    )
    whole = ["algo=ppo", "algo.epochs=1", "algo.batch_size=1000", "algo.frames_per_batch=64"]
    options = [*TINY_ON_POLICY, *whole, "total_frames=48", f"network={network}"]
    assert fit(counting.NativeVector(True), *options, folder=tmp_path).frames == 48
    assert counts == [48]


@pytest.mark.parametrize("mode", [None, *AutoresetMode])
def test_make_vec_learns_and_its_policy_plays_alone(mode, tmp_path):
    synchronous = {"vectorization_mode": "sync", "vector_kwargs": {"autoreset_mode": mode}}
    env = gym.make_vec("CartPole-v1", 16, **(synchronous if mode else {}))
    sizes = ["total_frames=5000", "algo.frames_per_batch=500", "eval.max_steps=100"]
    fit(env, *TINY_TRPO, *sizes, "algo.loss.max_kl=0.05", folder=tmp_path)
    assert load(tmp_path).evaluate("CartPole-v1", episodes=5).mean() > 60


def test_a_run_in_a_simulator_resumes(tmp_path):
    fit(counting.IsaacLike(False), *RAW, folder=tmp_path)
    fit(counting.IsaacLike(False), resume=tmp_path, total_frames=200, eval={"episodes": 5})
    assert_counted(replay(tmp_path), False, gives_last=False)


def pool(**options):
    envpool = pytest.importorskip("envpool")
    return envpool.make_gymnasium("Pendulum-v1", num_envs=4, max_episode_steps=7, **options)


def torchrls_pool():
    pytest.importorskip("envpool")
    pytest.importorskip("treevalue")
    # TorchRL looks for the spaces of the older gym.
    register_gym_spec_conversion(gym.spaces.Box)(convert_box_spec)
    return MultiThreadedEnv(4, "Pendulum-v1", create_env_kwargs={"max_episode_steps": 7})


@pytest.mark.parametrize("make", [pool, torchrls_pool])
def test_envpool_gives_only_steps_that_follow_the_pendulums_law(make, tmp_path):
    fit(make, *RAW, "eval.share_env=false", folder=tmp_path)
    rows = replay(tmp_path)
    (x, y, _), (new_x, new_y, speed) = (z["observation"].unbind(-1) for z in (rows, rows["next"]))
    angle = torch.atan2(y, x) + 0.05 * speed
    torch.testing.assert_close((new_x, new_y), (angle.cos(), angle.sin()), atol=1e-4, rtol=0)
    assert (rows["next", "reward"] < 0).all()
    assert not rows["next", "terminated"].any()
    assert rows["next", "done"].sum() == 4 * (len(rows) // 4 // 7)


def test_envpools_largest_integer_is_no_time_limit(tmp_path):
    envpool = pytest.importorskip("envpool")
    fit(
        envpool.make_gymnasium("Blackjack-v1", num_envs=4),
        *RAW,
        "eval.max_steps=auto",
        folder=tmp_path,
    )
    assert chosen(tmp_path)["eval"]["max_steps"] == 1000


def test_a_step_counter_still_resets_a_simulator_that_would_go_on(tmp_path):
    env = TransformedEnv(counting.wrapped_vector(AutoresetMode.SAME_STEP, True), StepCounter(2))
    fit(env, *RAW, folder=tmp_path)
    assert set(replay(tmp_path)["observation"][:, 2].tolist()) == {0, 1}


def test_vmas_bootstraps_at_its_time_limit(tmp_path):
    pytest.importorskip("vmas")
    fit(VmasEnv("navigation", num_envs=8, n_agents=1, max_steps=3), *RAW, folder=tmp_path)
    after = replay(tmp_path)["next"]
    assert after["done"].sum() >= 32
    assert after["terminated"].sum() <= 2  # an agent may start at its goal


class Grouped(counting.IsaacLike):
    def __init__(self, *names):
        super().__init__(False)
        self.names = names
        self.single_observation_space = gym.spaces.Dict(dict.fromkeys(names, counting.SEEN))

    def reset(self, seed=None, options=None):
        super().reset()
        return dict.fromkeys(self.names, self.counter.seen), {}

    def step(self, action):
        return dict.fromkeys(self.names, self.counter.seen), *super().step(action)[1:]


@pytest.mark.parametrize("name", ["actor", "policy"])
def test_the_actor_and_the_critic_read_their_own_groups(name, tmp_path, capfd):
    policy = fit(Grouped(name, "critic", "teacher"), *TINY, folder=tmp_path).policy
    assert policy.export(tmp_path / "policy.pt2") == [name]
    assert policy.predict({name: np.zeros(3)}).shape == (1,)
    assert replay(tmp_path)["critic_observation"].shape[-1] == 3
    assert f"{name!r} [3]; the critic reads 'critic' [3]\n" in capfd.readouterr().out


class NeverRestarts(counting.IsaacLike):
    def end(self, done):
        return {}


class VecEnv:
    __module__ = "stable_baselines3.common.vec_env"


class TwoRewards(counting.IsaacLike):
    def step(self, action):
        observation, reward, *rest = super().step(action)
        return observation, reward.expand(2, -1).T, *rest


def cart_poles():
    return gym.make_vec("CartPole-v1", 2)


@pytest.mark.parametrize(
    ("make", "overrides", "message"),
    [
        (VecEnv, [], "stable_baselines3's VecEnv.*make_vec"),
        (lambda: [gym.make("CartPole-v1")], [], "cannot be read.*vector environment"),
        (lambda: pool(batch_size=2), [], "leave out its batch_size"),
        (cart_poles, ["env.action_repeat=2"], "env.action_repeat=1"),
        (cart_poles, ["env.wrappers=[gymnasium.wrappers.ClipReward]"], "wrappers.vector"),
        (cart_poles, ["env.wrappers=[torchrl.envs.RewardSum]"], "wrappers.vector"),
        (lambda: TwoRewards(False), [], "one number for each of the 4 copies"),
        (lambda: NeverRestarts(True), ["total_frames=500"], "does not restart.*DISABLED"),
    ],
)
def test_what_cannot_be_read_is_refused_with_what_to_pass(make, overrides, message, tmp_path):
    with pytest.raises(RunError, match=message):
        fit(make, *NO_UPDATES, *overrides, folder=tmp_path)


def test_gymnasiums_vector_wrappers_apply(tmp_path):
    wrapper = {"_target_": "gymnasium.wrappers.vector.ClipReward", "max_reward": 0.5}
    fit(cart_poles, *RAW, folder=tmp_path, **{"env.wrappers": [wrapper]})
    assert math.isclose(replay(tmp_path)["next", "reward"].mean(), 0.5)
