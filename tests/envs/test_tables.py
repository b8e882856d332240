"""A researcher's own finite MDP, and the tables that the exact solver may trust."""

import gymnasium as gym
import numpy as np
import oracles
import pytest
import torch
from commands import QUICK, TINY_ON_POLICY, metric, refusal, reopened, resume, run, run_evaluate
from gymnasium.envs.toy_text import FrozenLakeEnv
from hypothesis import given
from hypothesis import strategies as st

from torchrl_wpo.collectors.samplers import policy_table
from torchrl_wpo.envs import FiniteMDPEnv
from torchrl_wpo.envs.mdp_reader import UntrustedTable, read_mdp
from torchrl_wpo.geometry.regression import compatible_fit

EXACT = ["algo=log_linear_npg", "algo.exact=true", *QUICK, "total_frames=30"]


def arrays(seed=0, states=6, actions=3):
    rng = np.random.default_rng(seed)
    return {
        "transitions": rng.dirichlet(np.full(states, 0.3), (states, actions)).astype(np.float32),
        "rewards": rng.random((states, actions)),
        "features": rng.normal(size=(states, actions, states * actions)),
        "start": rng.dirichlet(np.ones(states)),
    }


def saved(folder, **changes):
    np.savez(folder / "mdp.npz", **arrays() | changes)
    return f"env.name={folder / 'mdp.npz'}"


def test_arrays_are_solved_and_the_gap_is_the_true_one(tmp_path):
    folder, given_arrays = tmp_path / "run", arrays()
    table, reward = given_arrays["transitions"].astype(float), given_arrays["rewards"]
    best = np.zeros(6)
    for _ in range(500):
        best = (reward + 0.9 * table @ best).max(-1)

    def gap(policy):
        value = (oracles.action_values(table, reward, 0.9, policy) * policy).sum(-1)
        return given_arrays["start"] @ (best - value)

    early = run(folder, *EXACT, saved(tmp_path), "algo.gamma=0.9", "algo.step_size=0.1")
    agent = reopened(folder).agent
    assert agent.network.weight.shape == (18,)  # one weight for each of the file's features
    assert early["optimality_gap"] == pytest.approx(gap(policy_table(agent).numpy()), abs=1e-4)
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
    done = run(tmp_path / "run", *base, saved(tmp_path), "total_frames=2400")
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
    assert named in refusal(run, tmp_path / "run", *EXACT, saved(tmp_path, **changes))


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
    assert "optimality_gap" not in run(tmp_path, "algo=trpo", *TINY_ON_POLICY, env)


def test_gymnasiums_own_tables_are_trusted_unless_an_option_departs_from_them():
    for name in ("FrozenLake8x8-v1", "CliffWalkingSlippery-v1"):
        assert read_mdp(gym.make(name), 0.9).optimal_value != 0
    with pytest.raises(UntrustedTable):
        read_mdp(gym.wrappers.StickyAction(gym.make("FrozenLake-v1"), 0.5), 0.9)


@given(st.integers(0, 10**6), st.integers(1, 8), st.integers(1, 4))
def test_a_true_table_is_never_doubted(seed, states, actions):
    mdp = read_mdp(FiniteMDPEnv(**arrays(seed, states, actions)), 0.9)
    assert mdp.transition.sum(-1).sub(1).abs().max() < 1e-12


@pytest.mark.parametrize("centred", [False, True])
@pytest.mark.parametrize("stored", [torch.float32, torch.float64])
def test_the_rounding_of_dependent_features_is_not_fitted(centred, stored):
    basis = torch.randn(40, 3, 8, dtype=torch.float64)
    basis[..., 0] = basis[:, :1, 0]  # one direction describes the state alone
    features = basis @ torch.randn(8, 30, dtype=torch.float64) * torch.logspace(-4, 4, 30)
    mix = torch.eye(3)[torch.randint(3, (40,))].double() - centred / 3
    target, weight = torch.randn(40).double(), torch.full((40,), 1 / 40)
    design = (mix.unsqueeze(-1) * basis).sum(1).numpy()
    floor = np.mean((design @ np.linalg.lstsq(design, target.numpy())[0] - target.numpy()) ** 2)
    w, error = compatible_fit(features.float().to(stored), mix, target, weight, 0)
    assert float(error) == pytest.approx(floor, rel=1e-4)
    on_the_true_ones = ((mix.unsqueeze(-1) * features).sum(1) @ w - target).square().mean()
    assert float(on_the_true_ones) == pytest.approx(floor, rel=1e-4)


def test_the_logged_kl_is_that_of_the_step_taken(tmp_path):
    run(tmp_path / "a", *EXACT, "total_frames=1", "algo.step_size=20")
    after = reopened(tmp_path / "a")
    policy, uniform = policy_table(after.agent), torch.full((16, 4), 0.25).double()
    states = read_mdp(gym.make("FrozenLake-v1"), 0.99).occupancy(uniform).sum(-1)
    expected = states @ (uniform * (uniform / policy).log()).sum(-1) / states.sum()
    assert metric(tmp_path / "a", "train/kl") == [(1, pytest.approx(float(expected), rel=1e-3))]
    run(tmp_path / "b", "algo=trpo", *TINY_ON_POLICY)
    assert all(0.002 < kl <= 0.01 for _, kl in metric(tmp_path / "b", "train/kl"))
