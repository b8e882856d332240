"""The policy that fit and load give: its predictions, rollouts and exports."""

import copy
import functools

import cue
import gymnasium as gym
import numpy as np
import pytest
import torch
from commands import TINY, TINY_TRPO, refusal, run_evaluate
from raw_observations import arrays_by_name
from tensordict.nn import TensorDictModule
from torch.utils._pytree import tree_leaves
from torchrl.collectors import Collector
from torchrl.envs import (
    ExplorationType,
    GymEnv,
    GymWrapper,
    InitTracker,
    SerialEnv,
    TransformedEnv,
    set_exploration_type,
)

from torchrl_wpo import RunError, fit, load

PAST = ["network=lstm", "network.memory_size=4", "network.sequence_length=4", "env.frame_stack=2"]
SMALL = ["network.channels=[4]", "network.image_features=4"]
ONNX_TYPES = {
    "tensor(bool)": np.bool_,
    "tensor(float)": np.float32,
    "tensor(double)": np.float64,
    "tensor(int8)": np.int8,
    "tensor(uint8)": np.uint8,
    "tensor(int64)": np.int64,
}
PICTURE = functools.partial(cue.Square, side=16, beside=True)


def tiny():
    shrink = lambda x: (x.astype(float) + 3) * 1e-12  # noqa: E731
    return gym.wrappers.TransformObservation(cue.Cue(), shrink, cue.real())


def made(env):
    return gym.make(env) if isinstance(env, str) else env()


def play(policy, env, seed):
    """The return of one episode, in the loop that a user would write."""
    observation, total = env.reset(seed=seed)[0], 0.0
    policy.reset()
    for _ in range(10):
        action = policy.predict(observation)
        assert env.action_space.contains(action)
        observation, reward, terminated, truncated, _ = env.step(action)
        total += reward
        if terminated or truncated:
            break
    return total


@pytest.mark.parametrize(
    ("env", "overrides"),
    [
        ("Pendulum-v1", TINY),
        ("Pendulum-v1", [*TINY, *PAST]),
        ("Pendulum-v1", [*TINY_TRPO, "network=gru"]),
        ("CliffWalking-v1", TINY_TRPO),
        ("Blackjack-v1", TINY_TRPO),
        (cue.Masked, TINY_TRPO),
        (PICTURE, [*TINY, *PAST, *SMALL]),
    ],
)
def test_predict_plays_the_episodes_that_were_evaluated(env, overrides, tmp_path):
    done = fit(env, *overrides, "eval.episodes=1", "eval.seed=5", folder=tmp_path)
    for policy in (done.policy, load(tmp_path), copy.deepcopy(done.policy)):
        for _ in range(2):
            assert play(policy, made(env), 5) == pytest.approx(done.eval_return, rel=1e-5)


@pytest.fixture(scope="module")
def remembering(tmp_path_factory):
    return fit(cue.Delayed, *TINY_TRPO, *PAST, folder=tmp_path_factory.mktemp("run")).folder


def test_each_row_of_a_batch_has_its_own_episode(remembering):
    policy, rng = load(remembering), np.random.default_rng(0)
    observations, starts = rng.normal(size=(8, 3, 2)), rng.random((8, 3)) < 0.3
    together = [
        policy.predict(*x[:1], episode_start=x[1]) for x in zip(observations, starts, strict=True)
    ]
    for row in range(3):
        for step in range(8):
            if starts[step, row] or not step:
                policy.reset()
            alone = policy.predict(observations[step, row])
            np.testing.assert_allclose(alone, together[step][row], atol=1e-6)
    assert policy.predict([1, 1]) != policy.predict([1, 1])
    with pytest.raises(RunError, match=r"reset\(\)"):
        policy.predict(observations[0])


def assert_as_predicted(policy, steps):
    """``steps`` is ``[environments, time]``."""
    starts = steps["next", "done"].roll(1, 1)
    starts[:, 0] = True
    assert starts[:, 1:].any()
    for step, start in zip(steps.unbind(1), starts.unbind(1), strict=True):
        wanted = policy.predict(step["observation"], episode_start=start)
        np.testing.assert_allclose(step["action"], wanted, atol=1e-6)


@pytest.mark.parametrize("tracked", [False, True])
def test_rollouts_and_collectors_carry_the_past_and_reset_it(remembering, tracked):
    policy = load(remembering)
    env = SerialEnv(2, [lambda d=delay: GymWrapper(cue.Delayed(d)) for delay in (2, 3)])
    env = TransformedEnv(env, InitTracker()) if tracked else env
    for _ in range(2):
        assert_as_predicted(policy, env.rollout(9, policy, break_when_any_done=False))
    collector = Collector(
        env, policy, frames_per_batch=10, total_frames=30, exploration_type=ExplorationType.MODE
    )
    assert_as_predicted(policy, torch.cat([batch.clone() for batch in collector], 1))


@pytest.mark.parametrize(
    "env", ["Pendulum-v1", "CliffWalking-v1", PICTURE, functools.partial(cue.Square, 16)]
)
def test_a_rollout_in_torchrls_wrapper_follows_the_exploration_type(env, tmp_path):
    policy = fit(env, *TINY_TRPO, *SMALL, folder=tmp_path).policy
    assert isinstance(policy, TensorDictModule)
    wrapper = GymWrapper(made(env))
    wrapper.set_seed(0)
    start = wrapper.reset()
    (twin := made(env)).reset(seed=0)
    wanted = policy.predict(twin.reset()[0])
    action = policy(start.clone())["action"]
    assert wrapper.action_spec.is_in(action)
    np.testing.assert_allclose(action.argmax() if np.ndim(wanted) == 0 else action, wanted)
    with set_exploration_type(ExplorationType.RANDOM):
        assert len(policy(start.expand(50).clone())["action"].unique(dim=0)) > 1
    assert len(wrapper.rollout(3, policy))


def test_choices_may_be_indices(tmp_path):
    policy = fit("Taxi-v4", *TINY_TRPO, folder=tmp_path).policy
    policy.one_hot_actions = False
    step = GymEnv("Taxi-v4", categorical_action_encoding=True).rollout(1, policy)[0]
    assert step["action"] == policy.predict(int(step["observation"]))


def test_a_rollout_in_a_torchrl_environment(tmp_path):
    policy = fit(cue.TorchCue, *TINY, folder=tmp_path).policy
    steps = cue.TorchCue([4]).rollout(1, policy)
    np.testing.assert_allclose(steps["arm", "a"], policy.predict({"c": steps["c"].numpy()}))
    assert len(np.unique(policy.predict(np.zeros((9, 1)), deterministic=False))) == 9


def test_each_byte_of_a_picture_is_standardised_by_its_channel(tmp_path):
    agent = fit(PICTURE, *TINY_TRPO, *SMALL, folder=tmp_path).policy.module
    (normalizer,), mean, deviation = agent.image_normalizers, [0.1, 0.5, 0.9], [0.2, 0.3, 0.4]
    normalizer.mean[:], normalizer.variance[:] = torch.tensor(mean), torch.tensor(deviation) ** 2
    pictures = torch.randint(256, (2, 5, 3, 16, 16), dtype=torch.uint8)
    _, scores = agent.standardize(torch.zeros(2, 5, 1), [pictures])
    expected = (pictures.movedim(-3, -1).numpy() / 255 - mean) / deviation
    np.testing.assert_allclose(scores.movedim(-3, -1), expected, atol=1e-5)


def test_predict_refuses_what_it_cannot_read(tmp_path):
    policy = fit(PICTURE, *TINY_TRPO, *SMALL, folder=tmp_path).policy
    good = PICTURE().reset()[0]
    for bad, message in [
        ({"camera": good["camera"]}, "no 'sign'"),
        (good | {"camera": good["camera"].T}, r"'camera' has shape \[3, 16, 16\]"),
        (good | {"camera": good["camera"] / 255}, "'camera' was uint8"),
        (good | {"sign": np.ones((2, 1))}, "'sign' has shape"),
        (good | {"sign": [np.nan]}, "'sign' is not finite"),
        (good | {"sign": "left"}, "arrays of numbers"),
    ]:
        with pytest.raises(RunError, match=message):
            policy.predict(bad)


@pytest.mark.parametrize(
    ("env", "overrides"),
    [
        ("Pendulum-v1", [*TINY, "policy=cholesky"]),
        ("Blackjack-v1", TINY_TRPO),
        (cue.Masked, TINY_TRPO),
        (tiny, TINY_TRPO),
        (PICTURE, [*TINY, *SMALL, "network=lstm", "network.sequence_length=4"]),
        (cue.Delayed, [*TINY_TRPO, "network=gru", "env.frame_stack=2"]),
    ],
)
def test_both_exports_act_as_predict_does(env, overrides, short_stacks, tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    policy = fit(env, *overrides, folder=tmp_path).policy
    run_evaluate(tmp_path, f"export={tmp_path}/a.onnx", "trust=true")
    names = policy.export(tmp_path / "a.pt2")
    session = onnxruntime.InferenceSession(tmp_path / "a.onnx")
    program = torch.export.load(tmp_path / "a.pt2").module()
    inputs = {node.name: node for node in session.get_inputs()}
    assert list(inputs) == names
    memory, seen = {}, []
    if "memory" in inputs:
        memory["memory"] = np.zeros((1, inputs.pop("memory").shape[1]), "float32")
    for seed in range(4):
        observation = made(env).reset(seed=seed)[0]
        seen.append(arrays_by_name(observation))
        arrays = seen[-1]
        if "env.frame_stack=2" in overrides:
            earlier = seen[max(len(seen) - 2, 0)]
            arrays = {name: np.stack([earlier[name], arrays[name]]) for name in arrays}
        feed = {name: arrays[name][None].astype(ONNX_TYPES[x.type]) for name, x in inputs.items()}
        feed |= memory
        outputs = session.run(None, feed)
        np.testing.assert_allclose(outputs[0][0], policy.predict(observation), atol=1e-5)
        from_program = program(*(torch.as_tensor(x[0]) for x in feed.values()))
        for found, wanted in zip(tree_leaves(from_program), outputs, strict=True):
            np.testing.assert_allclose(found.detach(), wanted[0], atol=1e-5)
        if memory:
            memory["memory"] = outputs[1]
    assert ".pt2 or .onnx" in refusal(run_evaluate, tmp_path, "export=a.zip", "trust=true")
