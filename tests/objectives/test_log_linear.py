"""Log-linear NPG and Q-NPG on finite MDPs, against NumPy."""

import functools

import numpy as np
import oracles
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from pipelines import actor_of, minus_gradient
from scipy.special import softmax
from tensordict import TensorDict
from torch import distributions as D

from torchrl_wpo import NPGLoss
from torchrl_wpo.modules import FourierFeatures, LogLinearPolicy, OneHotFeatures
from torchrl_wpo.trainers import LineSearchStepper

seeds = st.integers(0, 2**16)
PLAIN = {"max_kl": None, "entropy_bonus": False}


class Problem:
    def __init__(self, transition, reward, start, gamma, features=None):
        self.tables = (np.array(transition), np.array(reward), gamma)
        self.start = np.array(start)
        self.states, self.actions = np.shape(reward)
        if features is None:
            self.policy = LogLinearPolicy(
                OneHotFeatures(self.states), self.states, num_actions=self.actions
            )
        else:
            self.policy = LogLinearPolicy(lambda s: torch.tensor(features)[s], features.shape[-1])
        self.actor = actor_of(self.policy, ["logits"], D.Categorical)

    @property
    def table(self):
        return self.policy(torch.arange(self.states)).softmax(-1).detach()

    def values(self):
        q = torch.tensor(oracles.action_values(*self.tables, self.table.numpy()))
        return (self.table * q).sum(-1), q

    @functools.cached_property
    def optimal(self):
        return oracles.value_iteration(*self.tables)

    def gap(self):
        return self.start @ (self.optimal.max(-1) - self.values()[0].numpy())

    def batch(self, on_policy=False):
        (value, q), (transition, _, gamma), weight = self.values(), self.tables, self.table
        if not on_policy:
            weight = torch.tensor(oracles.pair_occupancy(transition, gamma, weight.numpy()))
        batch = TensorDict(
            observation=torch.arange(self.states).repeat_interleave(self.actions),
            action=torch.arange(self.actions).repeat(self.states),
            advantage=(q - value[:, None]).reshape(-1, 1),
            value_target=q.reshape(-1, 1),
            priority_weight=weight.flatten(),
            batch_size=[q.numel()],
        )
        batch["action_log_prob"] = (
            self.actor.get_dist(batch.copy()).log_prob(batch["action"]).detach()
        )
        return batch

    def stepper(self, regression, **options):
        return LineSearchStepper(
            NPGLoss(self.actor, regression=regression, **PLAIN), backtrack=False, **options
        )


def random_problem(seed, gamma=0.9, features=None):
    return Problem(*oracles.random_mdp(np.random.default_rng(seed), 6, 3), gamma, features)


@pytest.mark.parametrize("regression", ["npg", "q_npg"])
def test_case_f(regression):
    transition = [[(1, 0), (0.2, 0.8)], [(0.9, 0.1), (0, 1)]]
    problem = Problem(transition, [[-0.5, -1], [-0.4, 0]], [0.5, 0.5], 0.9)
    stepper = problem.stepper(regression, growth=1 / 0.9)
    expected = [
        ((0.5, 0.5), (5.210983, 4.575145)),
        ((0.489452, 0.714028), (4.199885, 3.278397)),
        ((0.534803, 0.899240), (2.733341, 1.450243)),
    ]
    for policy, costs in expected:
        assert_allclose(problem.table[:, 1], policy, atol=1e-6)
        assert_allclose(-problem.values()[0], costs, atol=1e-6)
        stepper(problem.batch())


@given(seeds)
def test_least_squares_fisher_solve_and_mirror_descent_give_one_policy(seed):
    features = np.random.default_rng(seed).normal(size=(6, 3, 4))
    problem = random_problem(seed, features=features)
    problem.policy.weight.data = torch.tensor([0.3, -0.2, 0.5, 0.1], dtype=torch.float64)
    batch, policy = problem.batch(on_policy=True), problem.table.numpy()

    q = oracles.action_values(*problem.tables, policy)
    centred = features - np.einsum("sa,sak->sk", policy, features)[:, None]
    root = np.sqrt(policy).reshape(-1, 1)
    advantage = (q - (policy * q).sum(-1, keepdims=True)).reshape(-1, 1)
    w, residual, *_ = np.linalg.lstsq(root * centred.reshape(-1, 4), root * advantage, rcond=None)

    for options in ({"regression": "npg"}, {"damping": 0, "cg_iterations": 20}):
        out = NPGLoss(problem.actor, **PLAIN, **options)(batch)
        assert_allclose(minus_gradient(out["loss_objective"], problem.actor), w[:, 0], atol=1e-8)
    out = problem.stepper("npg", step_size=0.7)(batch)
    assert out["regression_error"].item() == pytest.approx(residual[0] / 6)
    assert_allclose(
        problem.table, softmax(np.log(policy) + 0.7 * features @ w[:, 0], -1), atol=1e-8
    )


def test_q_npg_fits_q_on_raw_features():
    features = np.random.default_rng(0).normal(size=(6, 3, 4))
    problem = random_problem(0, features=features)
    batch = problem.batch()
    root = batch["priority_weight"].sqrt().numpy()[:, None]
    w = np.linalg.lstsq(
        root * features.reshape(-1, 4), root * batch["value_target"].numpy(), rcond=None
    )[0]
    problem.stepper("q_npg")(batch.exclude("advantage"))
    assert_allclose(problem.policy.weight.detach(), w[:, 0], atol=1e-9)


@given(seeds)
def test_the_convergence_bound(seed):
    gamma, problem = 0.7, random_problem(seed, gamma=0.7)
    transition, start, optimal = problem.tables[0], problem.start, problem.optimal
    visits = oracles.state_occupancy(transition, start, gamma, np.eye(3)[optimal.argmax(-1)])
    mismatch = (visits / start).max() / (1 - gamma)
    stepper = problem.stepper("q_npg", step_size=(1 - gamma) * np.log(3) / gamma, growth=1 / gamma)
    for k in range(25):
        assert problem.gap() <= (1 - 1 / mismatch) ** k * 2 / (1 - gamma)
        stepper(problem.batch())
    assert problem.gap() < 1e-3


@given(seeds, st.sampled_from(["npg", "q_npg"]))
def test_a_huge_step_is_policy_iteration(seed, regression):
    problem = random_problem(seed)
    greedy = oracles.action_values(*problem.tables, problem.table.numpy()).argmax(-1)
    problem.stepper(regression, step_size=1e9)(problem.batch())
    assert_allclose(problem.table, np.eye(3)[greedy], atol=1e-9)


def test_the_geometric_schedule_stays_finite_long_after_float64_would_overflow():
    """The step size grows by 1e457, as it does in 10,000 iterations at a growth of 1 / 0.9."""
    problem = random_problem(0)
    stepper = problem.stepper("q_npg", growth=1 / 0.9**50)
    for _ in range(200):
        stepper(problem.batch())
    assert problem.policy.weight.isfinite().all()
    assert problem.gap() < 1e-12


def test_fourier_features_approach_the_gaussian_kernel():
    points = torch.randn(5, 3)
    features = FourierFeatures(3, 50_000, bandwidth=2.0)(points)
    assert_allclose(
        features @ features.T, (-(torch.cdist(points, points) ** 2) / 8).exp(), atol=0.02
    )
