"""The metrics that show why a run fails, and what a trained policy tells of itself."""

import shutil

import gymnasium as gym
import numpy as np
import pytest
import torch
from commands import CLOCK, TINY, TINY_ON_POLICY, TINY_TRPO
from cue import WPO, Cue
from folders import checkpoints, metric
from torchrl.collectors import Collector
from torchrl.envs import GymEnv, GymWrapper
from torchrl.modules import MLP, ValueOperator
from toy_envs import Clock
from update_options import FEW_ROWS

from torchrl_wpo import RunError, WPOLoss, fit, load
from torchrl_wpo.learners import OffPolicyLearner, OnPolicyLearner

RECIPES = {"wpo": TINY, "trpo": TINY_TRPO, "ppo": ["algo=ppo", *TINY_ON_POLICY]}
SMALL = {"total_frames": 1000, "actor_hidden": [8], "critic_hidden": [8]}
DIAGNOSTICS = ["q", "td_error", "actor_grad_norm", "critic_grad_norm", "targets_outside"]


def batch_of(env, learner, frames):
    return next(iter(Collector(env, learner.policy, frames_per_batch=frames, total_frames=frames)))


def norm(gradients):
    return float(torch.cat([x.flatten() for x in gradients]).norm())


def test_q_its_error_and_the_norms_are_those_of_the_update():
    seen = {}

    class Watched(WPOLoss):
        def forward(self, rows):
            params = self.qvalue_network_params
            with torch.no_grad():
                values = []
                for own in params.unbind(0):
                    with own.to_module(self.qvalue_network):
                        values.append(self.qvalue_network(rows.copy())["state_action_value"])
            out = super().forward(rows)
            seen["q"] = float(torch.stack(values).mean())
            seen["td_error"] = float((torch.stack(values) - rows["next", "reward"]).abs().mean())
            for name, key, weights in [
                ("actor", "loss_actor", self.actor_network_params),
                ("critic", "loss_qvalue", params),
            ]:
                gradients = torch.autograd.grad(
                    out[key], [*weights.parameters()], retain_graph=True
                )
                seen[f"{name}_grad_norm"] = norm(gradients)
            return out

    env = GymWrapper(Cue())  # each step ends, so a target is its reward
    critic = ValueOperator(MLP(2, 1, num_cells=[4]), ["observation", "action"])
    options = {"warmup_frames": 0, "updates_per_step": 1 / 20, "actor_interval": 1}
    learner = OffPolicyLearner(env, loss=Watched, critic=critic, **SMALL | options)
    metrics = learner.learn(batch_of(env, learner, 20))
    assert {name: metrics[name] for name in seen} == pytest.approx(seen, rel=1e-4)


def test_a_compiled_update_logs_what_an_eager_one_does(compiled, tmp_path):
    for name in ("true", "false"):
        fit(*FEW_ROWS, f"update.compile={name}", log_interval=16, folder=tmp_path / name)
    assert compiled
    for name in DIAGNOSTICS:
        found, expected = (metric(tmp_path / x, f"train/{name}") for x in ("true", "false"))
        assert len(found) == 6
        np.testing.assert_allclose(found, expected, rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize("kind", [OffPolicyLearner, OnPolicyLearner])
def test_saturation_is_the_share_of_actions_at_their_bounds(kind):
    env = GymEnv("Pendulum-v1")
    learner = kind(env, **SMALL, **({"warmup_frames": 0} if kind is OffPolicyLearner else {}))
    torch.nn.init.constant_(learner.agent.network[0].output.bias, 1.5)
    learner.publish()
    batch = batch_of(env, learner, 40)
    share = float((batch["action"].abs() > 0.99 * 2).float().mean())
    assert 0 < share < 1
    assert learner.learn(batch)["saturation"] == pytest.approx(share)


@pytest.mark.parametrize("algo", RECIPES)
@pytest.mark.parametrize("end", ["terminated", "truncated", "cut by the evaluation"])
def test_the_value_error_is_the_estimate_less_the_return_that_followed(algo, end, tmp_path):
    length, steps = (20, 10) if end.startswith("cut") else (4, 4)
    task = [CLOCK, f"+env.kwargs.length={length}", f"+env.kwargs.truncate={end == 'truncated'}"]
    result = fit(*RECIPES[algo], *task, "algo.gamma=0.8", folder=tmp_path)
    value = load(tmp_path).value
    followed = sum(0.8**step for step in range(steps))
    followed += 0 if end == "terminated" else 0.8**steps * value([steps])
    assert result.metrics["eval/value_error"] == pytest.approx(value([0]) - followed, abs=1e-4)
    assert result.policy.value([[0], [1]]) == pytest.approx([value([0]), value([1])], abs=1e-5)


def test_another_task_has_no_value_error(tmp_path):
    assert "eval/value_error" not in fit(*TINY, "+eval.env.kwargs.g=2", folder=tmp_path).metrics


def test_a_trained_critic_gives_the_values_of_actions_in_the_tasks_own_units(tmp_path):
    task = gym.wrappers.RescaleAction(Cue(), np.float32([10]), np.float32([30]))
    policy = fit(task, *WPO, total_frames=2000, folder=tmp_path).policy
    cues, guesses = np.float32([[-0.4], [0.0], [0.4]]), np.float32([[0.2], [0.0], [-0.1]])
    values = policy.value(cues, 20 + 10 * guesses)
    assert values == pytest.approx(-np.square(cues - guesses)[:, 0], abs=0.12)
    for wrong, words in [([[10], [31], [20]], "out of bounds in row 1"), ([20, 20], "shape")]:
        with pytest.raises(RunError, match=words):
            policy.value(cues, wrong)
    assert policy.value(cues) == pytest.approx(policy.value(cues, policy.predict(cues)), abs=1e-4)


def test_a_state_critic_reaches_the_discounted_return(tmp_path):
    options = ["algo.gamma=0.5", "algo.critic_steps=50", "algo.lr=0.01", "total_frames=1000"]
    policy = fit(Clock, *TINY_TRPO, *options, folder=tmp_path).policy
    expected = [2 - 2 * 0.5 ** (5 - time) for time in range(5)]
    assert policy.value(np.arange(5.0)[:, None]) == pytest.approx(expected, abs=0.1)
    assert metric(tmp_path, "train/value")[-1][1] == pytest.approx(np.mean(expected), abs=0.05)
    errors = [error for _, error in metric(tmp_path, "train/td_error")]
    assert errors[-1] < 0.1 < errors[0]


def test_the_distribution_is_the_one_that_predict_draws_from(trained):
    policy, observation = load(trained), np.float32([1, 0, 0.5])
    drawn = policy.predict(np.tile(observation, (4000, 1)), deterministic=False) / 2
    own = policy.distribution(observation).sample((4000,))
    assert own.shape == (4000, 1, 1)
    assert (own.mean(), own.std()) == pytest.approx((drawn.mean(), drawn.std()), abs=0.04)


def test_load_takes_a_checkpoints_path(tmp_path):
    actions = {}

    def note(report):
        if report.frames > 100:  # the critic has had no update until then
            policy = report.policy
            actions[report.frames] = policy.predict([1, 0, 0]), policy.value([1, 0, 0])

    fit(*TINY, "checkpoint.interval=200", callbacks=note, folder=tmp_path)
    path = checkpoints(tmp_path)[200]
    kept = shutil.copy(path, path.with_name("early.bak"))
    for policy in (load(kept), load(tmp_path, path), load(str(tmp_path), path.name)):
        assert (policy.predict([1, 0, 0]), policy.value([1, 0, 0])) == actions[200] != actions[300]
    best = load(tmp_path / "best.torchrl")
    assert best.predict([1, 0, 0]) == load(tmp_path, "best").predict([1, 0, 0])
    with pytest.raises(RunError, match="no critic"):
        best.value([1, 0, 0])


def test_a_policy_never_answers_with_a_later_critic(trained):
    policy = load(trained)
    fit(resume=trained, total_frames=400)
    with pytest.raises(RunError, match="load it again"):
        policy.value([1, 0, 0])
