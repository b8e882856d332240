"""Every kind of action space, from training to the export."""

from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from action_envs import ACTIONS, MaskedSigns, Signs, TorchSigns
from commands import QUICK, TINY, TINY_ON_POLICY, resume, run
from cue import TRPO, WPO
from folders import metric
from gymnasium import spaces
from torch.utils._pytree import tree_leaves, tree_structure
from torchrl.envs import GymWrapper

from torchrl_wpo import RunError, fit, load

TASKS = {kind: partial(Signs, kind) for kind in ACTIONS}
TASKS |= {"masked": MaskedSigns, "torchrl": TorchSigns, "batched": partial(TorchSigns, 4)}
# An action that has a continuous part takes longer to learn than choices alone.
FRAMES = {"boxes": 1600, "hybrid": 1100, "nested": 1100, "torchrl": 1000, "batched": 1000}
FRAMES["masked"] = 1200


@pytest.mark.parametrize("kind", TASKS)
def test_wpo_learns_it_and_the_saved_policy_acts_in_it(kind, tmp_path):
    frames = FRAMES.get(kind, 600)
    assert fit(TASKS[kind], *WPO, total_frames=frames, folder=tmp_path).eval_return > -0.03
    policy, env = load(tmp_path), TASKS[kind]()
    if isinstance(env, gym.Env):
        for deterministic in (False, True):
            reward = env.step(policy.predict(env.reset()[0], deterministic=deterministic))[1]
        assert reward > -0.05
    if kind not in ("nested", "discrete", "multi-discrete", "masked"):  # TorchRL drops a start
        env = GymWrapper(env) if isinstance(env, gym.Env) else env
        assert env.rollout(1, policy)["next", "reward"].mean() > -0.05


@pytest.mark.parametrize(
    ("kind", "overrides"),
    [
        ("nested", TRPO),
        ("masked", [*TRPO, "algo=npg"]),
        ("hybrid", [*TRPO, "policy=low_rank", "total_frames=8000"]),
        (
            "nested",
            [*QUICK, "algo=ppo", "total_frames=2000", "algo.lr=3e-3", "algo.frames_per_batch=400"],
        ),
    ],
)
def test_the_on_policy_algorithms_learn_it(kind, overrides, tmp_path):
    assert fit(TASKS[kind], *overrides, folder=tmp_path).eval_return > -0.05


@pytest.mark.parametrize(
    "overrides",
    [
        ["policy=cholesky", "network=gru"],
        ["policy=mixture", "algo.loss.reweight=1", "algo.critic_normalization=batch"],
        ["policy=beta", "algo.loss.loss_function=l2"],
    ],
)
def test_any_family_draws_a_hybrid_actions_vector_and_the_run_resumes(overrides, tmp_path):
    run(tmp_path, *TINY, "env.factory=action_envs.Signs", "+env.kwargs.kind=nested", *overrides)
    assert resume(tmp_path, "total_frames=400")["frames"] == 400
    assert 0 < metric(tmp_path, "train/entropy_discrete")[-1][1] <= 2 * np.log(2) + 1e-6
    if "policy=cholesky" in overrides:
        assert metric(tmp_path, "train/policy_condition")[-1][1] == 1


@pytest.mark.parametrize("suffix", [".pt2", ".onnx"])
def test_an_export_gives_each_array_of_the_action(suffix, tmp_path):
    policy = fit(TASKS["nested"], *TINY, "policy=cholesky", folder=tmp_path / "run").policy
    cues, path = np.float32([[-0.6], [0.6], [0.1]]), tmp_path / f"policy{suffix}"
    expected = policy.predict(cues)
    if suffix == ".onnx":
        runtime = pytest.importorskip("onnxruntime")
        policy.export(path)
        names = ["action.0", "action.1.a.0", "action.1.a.1"]
        found = runtime.InferenceSession(path).run(names, {"observation": cues})
    else:
        assert policy.export(path) == ["observation"]
        found = torch.export.load(path).module()(torch.from_numpy(cues))
        assert tree_structure(found) == tree_structure(expected)
    torch.testing.assert_close(
        *([torch.as_tensor(x) for x in tree_leaves(side)] for side in (found, expected))
    )


def test_a_masked_policy_exports_to_onnx(tmp_path):
    pytest.importorskip("onnxruntime")
    policy = fit(MaskedSigns, *TINY, folder=tmp_path / "run").policy
    assert policy.export(tmp_path / "policy.onnx") == ["action_mask", "cue"]


def test_a_repeat_stops_when_its_choice_is_forbidden(tmp_path):
    class UseEachOnce(gym.Env):
        observation_space = spaces.Dict(action_mask=spaces.MultiBinary(3))
        action_space = spaces.Discrete(3)

        def reset(self, *, seed=None, options=None):
            self.left = np.ones(3, np.int8)
            return {"action_mask": self.left.copy()}, {}

        def step(self, action):
            assert self.left[action]
            self.left[action] = 0
            return {"action_mask": self.left.copy()}, 1.0, not self.left.any(), False, {}

    assert fit(UseEachOnce, *TINY, "env.action_repeat=2", folder=tmp_path).eval_return == 3


@pytest.mark.parametrize(
    ("space", "overrides", "message"),
    [
        (spaces.Dict(say=spaces.Text(5)), TINY, "The action 'say' is a Text"),
        (spaces.Sequence(spaces.Discrete(2)), TINY, "The action space is a Sequence"),
        (spaces.Dict(), TINY, "action space is empty"),
        (ACTIONS["hybrid"][0], [*TINY, "algo=sac"], "hybrid actions, and algo=sac needs"),
        (spaces.MultiBinary(2), [*TINY_ON_POLICY, "algo=q_npg"], "multi-discrete actions"),
        (spaces.MultiBinary(2), [*TINY, "policy=cholesky"], "use policy=auto"),
        (ACTIONS["boxes"][0], [*TINY, "policy=low_rank", "policy.rank=3"], "policy.rank=3 is"),
        (spaces.Discrete(2), [*TINY, "algo.loss.reweight=-1"], "algo.loss.reweight=-1"),
    ],
)
def test_what_cannot_be_trained_is_refused_by_name(space, overrides, message, tmp_path):
    env = Signs("discrete")
    env.action_space = space
    with pytest.raises(RunError, match=message):
        fit(lambda: env, *overrides, folder=tmp_path)
