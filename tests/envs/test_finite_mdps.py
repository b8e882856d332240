"""A researcher's own finite MDP, and the tables that the exact solver may trust."""

import tempfile

import gymnasium as gym
import numpy as np
import oracles
import pytest
import torch
from commands import QUICK, TINY_ON_POLICY, TINY_TRPO, refusal, resume, run, run_evaluate
from folders import metric, saved
from gymnasium.envs.toy_text import FrozenLakeEnv
from hypothesis import given, settings
from hypothesis import strategies as st
from pipelines import actor_of, minus_gradient
from scipy.special import softmax
from tensordict import TensorDict

from torchrl_wpo import NPGLoss, RunError, fit
from torchrl_wpo.envs import FiniteMDPEnv
from torchrl_wpo.modules import LogLinearPolicy
from torchrl_wpo.trainers import LineSearchStepper

EXACT = ["algo=log_linear_npg", "algo.exact=true", *QUICK, "total_frames=30"]


def arrays(seed=0, states=6, actions=3):
    rng = np.random.default_rng(seed)
    return {
        "transitions": rng.dirichlet(np.full(states, 0.3), (states, actions)).astype(np.float32),
        "rewards": rng.random((states, actions)),
        "features": rng.normal(size=(states, actions, states * actions)),
        "start": rng.dirichlet(np.ones(states)),
    }


def in_a_file(folder, **changes):
    np.savez(folder / "mdp.npz", **arrays() | changes)
    return f"env.name={folder / 'mdp.npz'}"


def policy_weights(folder):
    return saved(folder)["agent"]["network.weight"].numpy()


def toy_text_table(name):
    """The transitions, rewards and start of a task, in which a termination leads nowhere."""
    env = gym.make(name).unwrapped
    shape = env.observation_space.n, env.action_space.n
    table, reward = np.zeros((*shape, shape[0])), np.zeros(shape)
    for state, action in np.ndindex(shape):
        for probability, after, gain, terminated in env.P[state][action]:
            reward[state, action] += probability * gain
            if not terminated:
                table[state, action, after] += probability
    return table, reward, env.initial_state_distrib


def test_arrays_are_solved_and_the_gap_is_the_true_one(tmp_path):
    folder, given_arrays = tmp_path / "run", arrays()
    table, reward = given_arrays["transitions"].astype(float), given_arrays["rewards"]
    best = np.zeros(6)
    for _ in range(500):
        best = (reward + 0.9 * table @ best).max(-1)

    def gap(policy):
        value = (oracles.action_values(table, reward, 0.9, policy) * policy).sum(-1)
        return given_arrays["start"] @ (best - value)

    early = run(folder, *EXACT, in_a_file(tmp_path), "algo.gamma=0.9", "algo.step_size=0.1")
    weights = policy_weights(folder)
    assert weights.shape == (18,)  # one for each of the file's features
    policy = softmax(given_arrays["features"] @ weights, -1)
    assert early["optimality_gap"] == pytest.approx(gap(policy), abs=1e-4)
    first = metric(folder, "eval/optimality_gap")[0]
    assert first == (0, pytest.approx(gap(np.full((6, 3), 1 / 3)), abs=1e-4))
    assert resume(folder, "total_frames=150")["optimality_gap"] < 1e-6 < early["optimality_gap"]
    run_evaluate(folder, "export=true")
    chosen = torch.export.load(folder / "policy.pt2").module()(torch.arange(6))
    assert chosen.tolist() == (reward + 0.9 * table @ best).argmax(-1).tolist()


@pytest.mark.parametrize("algo", ["trpo", "log_linear_npg"])
def test_arrays_are_learned_from_samples(algo, tmp_path):
    base = [
        f"algo={algo}",
        *TINY_ON_POLICY,
        "algo.frames_per_batch=400",
        "algo.gamma=0.5",
        "algo.loss.max_kl=0.01",
    ]
    done = run(tmp_path / "run", *base, in_a_file(tmp_path), "total_frames=2400")
    assert done["optimality_gap"] < 0.7 * metric(tmp_path / "run", "eval/optimality_gap")[0][1]


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"transitions": np.full((3, 6, 6), 1 / 6)}, "transitions must have shape [S, A, S]"),
        ({"transitions": np.full((6, 3, 6), 0.1)}, "transitions[0, 0] must sum to 1"),
        ({"rewards": np.zeros((3, 6))}, "rewards must have shape [S, A]"),
        ({"rewards": np.full((6, 3), np.nan)}, "rewards holds a NaN"),
        ({"features": np.zeros((6, 3))}, "features must have shape [S, A, d]"),
        ({"start": [2, -1, 0, 0, 0, 0]}, "start holds a negative"),
        ({"P": np.zeros(1)}, "'P'"),
        ({"rewards": np.array([{}])}, "allow_pickle"),
    ],
)
def test_bad_arrays_are_refused_by_name(changes, named, tmp_path):
    assert named in refusal(run, tmp_path / "run", *EXACT, in_a_file(tmp_path, **changes))


def negated():
    return gym.wrappers.TransformReward(gym.make("FrozenLake-v1"), lambda reward: -reward)


class Taxed(FrozenLakeEnv):
    def step(self, action):
        state, reward, *rest = super().step(action)
        return state, reward - 0.01, *rest


class Veering(FrozenLakeEnv):
    """Every outcome is in the table, with another probability."""

    def step(self, action):
        _, self.s, reward, terminated = self.P[self.s][action][0]
        return self.s, reward, terminated, False, {}


class StartsElsewhere(FrozenLakeEnv):
    def reset(self, **options):
        super().reset(**options)
        self.s = 1
        return 1, {}


class ArrayP(FrozenLakeEnv):
    def __init__(self):
        super().__init__()
        self.rows, self.P = self.P, np.full((16, 4, 16), 1 / 16)

    def step(self, action):
        _, self.s, reward, terminated = self.rows[self.s][action][0]
        return self.s, reward, terminated, False, {}


@pytest.mark.parametrize(
    ("factory", "named"),
    [
        ("negated", "TransformReward"),
        ("Taxed", "does not do what its table says"),
        ("Veering", "does not do what its table says"),
        ("StartsElsewhere", "reset()"),
        ("ArrayP", "FiniteMDPEnv"),
    ],
)
def test_a_table_that_is_not_the_tasks_gives_no_solution_and_no_gap(factory, named, tmp_path):
    env = f"env.factory={__name__}.{factory}"
    assert named in refusal(run, tmp_path, *EXACT, env)
    assert "optimality_gap" not in run(tmp_path, *TINY_TRPO, "total_frames=100", env)


def test_gymnasiums_own_tables_are_trusted_unless_an_option_departs_from_them(tmp_path):
    for name in ("FrozenLake8x8-v1", "CliffWalkingSlippery-v1"):
        assert fit(name, *EXACT, total_frames=1, folder=tmp_path / name).optimality_gap > 0
    sticky = gym.wrappers.StickyAction(gym.make("FrozenLake-v1"), 0.5)
    with pytest.raises(RunError, match="StickyAction may change its task"):
        fit(sticky, *EXACT, folder=tmp_path / "sticky")


def test_a_toy_text_table_absorbs_at_terminations(tmp_path):
    """The best path takes 13 steps, and the first policy is uniform."""
    fit("CliffWalking-v1", *EXACT, total_frames=1, folder=tmp_path)
    table, reward, start = toy_text_table("CliffWalking-v1")
    uniform = start @ oracles.action_values(table, reward, 0.99, np.full((48, 4), 0.25)).mean(-1)
    _, gap = metric(tmp_path, "eval/optimality_gap")[0]
    assert uniform + gap == pytest.approx(-sum(0.99**t for t in range(13)))


@settings(max_examples=10)
@given(st.integers(0, 10**6), st.integers(1, 8), st.integers(1, 4))
def test_a_true_table_is_never_doubted(seed, states, actions):
    env = FiniteMDPEnv(**arrays(seed, states, actions))
    assert np.abs(env.transitions.sum(-1) - 1).max() < 1e-12
    with tempfile.TemporaryDirectory() as folder:
        assert fit(env, *EXACT, total_frames=1, folder=folder).optimality_gap > -1e-9


@pytest.mark.parametrize("regression", ["npg", "q_npg"])
@pytest.mark.parametrize("stored", [torch.float32, torch.float64])
def test_the_rounding_of_dependent_features_is_not_fitted(regression, stored):
    basis = torch.randn(40, 3, 8, dtype=torch.float64)
    basis[..., 0] = basis[:, :1, 0]  # one direction describes the state alone
    features = basis @ torch.randn(8, 30, dtype=torch.float64) * torch.logspace(-4, 4, 30)
    policy = LogLinearPolicy(lambda states: features.float().to(stored)[states], 30)
    actor = actor_of(policy, ["logits"], torch.distributions.Categorical)
    target = torch.randn(40, 1).double()
    batch = actor(TensorDict(observation=torch.arange(40), batch_size=[40])).detach()
    batch.update({"advantage": target, "value_target": target})
    out = NPGLoss(actor, regression=regression, ridge=0, max_kl=None, entropy_bonus=False)(batch)
    step = minus_gradient(out["loss_objective"], actor)

    mix = torch.eye(3).double()[batch["action"]]
    if regression == "npg":
        mix -= 1 / 3
    design, wanted = (mix.unsqueeze(-1) * basis).sum(1).numpy(), target[:, 0].numpy()
    floor = np.mean((design @ np.linalg.lstsq(design, wanted)[0] - wanted) ** 2)
    assert float(out["regression_error"]) == pytest.approx(floor, rel=1e-4)
    on_the_true_ones = ((mix.unsqueeze(-1) * features).sum(1) @ step - target[:, 0]).square().mean()
    assert float(on_the_true_ones) == pytest.approx(floor, rel=1e-4)


def test_the_logged_kl_is_that_of_the_step_taken(tmp_path):
    """An exact step weighs the states by their occupancy from a uniform start."""
    run(tmp_path, *EXACT, "total_frames=1", "algo.step_size=20")
    policy, uniform = softmax(policy_weights(tmp_path), -1), np.full((16, 4), 0.25)
    table, _, _ = toy_text_table("FrozenLake-v1")
    states = oracles.state_occupancy(table, np.full(16, 1 / 16), 0.99, uniform)
    expected = states @ (uniform * np.log(uniform / policy)).sum(-1) / states.sum()
    assert metric(tmp_path, "train/kl") == [(1, pytest.approx(expected, rel=1e-3))]


@pytest.mark.parametrize(
    ("algo", "env"), [("q_npg", "CliffWalking-v1"), ("log_linear_npg", "FrozenLake-v1")]
)
def test_an_exact_run_closes_the_gap(algo, env, tmp_path):
    overrides = [f"algo={algo}", "algo.exact=true", f"env.name={env}", "log_interval=10"]
    done = run(tmp_path, *QUICK, *overrides, "total_frames=100")
    assert done["frames"] == 100
    assert done["optimality_gap"] < 1e-6 < metric(tmp_path, "eval/optimality_gap")[0][1]
    assert metric(tmp_path, "train/regression_error")[-1][1] < 1e-12


class OneWayOut(gym.Env):
    """Action 2 pays 1 and ends the episode. Any other stays, and meets a time limit at once."""

    observation_space, action_space = gym.spaces.Discrete(1), gym.spaces.Discrete(4)
    initial_state_distrib = (1.0,)
    P = ([[(1.0, 0, reward, reward > 0)] for reward in (0.0, 0.0, 1.0, 0.0)],)

    def reset(self, *, seed=None, options=None):
        return 0, {}

    def step(self, action):
        ((_, state, reward, terminated),) = self.P[0][action]
        return state, reward, terminated, not terminated, {}


@pytest.mark.parametrize(
    ("algo", "key"), [("q_npg", "value_target"), ("log_linear_npg", "advantage")]
)
def test_the_papers_sampler_is_unbiased(algo, key, before_each_call, tmp_path):
    """One exact step makes the policy uneven, and the sampled steps are too small to move it."""
    base = [f"algo={algo}", *QUICK, "algo.gamma=0.6", "log_interval=1e6", "eval.interval=1e6"]
    exact = ["algo.exact=true", "algo.step_size=1.5", "total_frames=1"]
    start = fit(OneWayOut, *base, *exact, folder=tmp_path / "start").folder
    policy = softmax(policy_weights(start), -1)
    assert policy[0, 2] > 0.35

    batches = []
    before_each_call(LineSearchStepper, "__call__", lambda _, batch: batches.append(batch.clone()))
    sampled = ["algo.sampler=paper", "env.num_envs=1000", "total_frames=56_000"]
    still = ["algo.step_size=1e-12", "algo.loss.max_kl=null"]
    fit(OneWayOut, *base, *sampled, *still, init_from=start, folder=tmp_path / "sampled")
    rows = torch.cat(batches)
    kept = rows[rows["collector", "mask"]]
    assert len(kept) / len(rows) == pytest.approx(0.4 / (1 - 0.6 * (1 - policy[0, 2])), abs=0.012)
    stay = np.array([[[1.0], [1.0], [0.0], [1.0]]])
    q = oracles.action_values(stay, 1 - stay[..., 0], 0.6, policy)[0]
    for action, expected in enumerate(q - policy[0] @ q if key == "advantage" else q):
        samples = kept[key][kept["action"] == action]
        standard_error = samples.std() / len(samples) ** 0.5
        assert standard_error < 0.03
        assert abs(samples.mean() - expected) <= 4 * standard_error
