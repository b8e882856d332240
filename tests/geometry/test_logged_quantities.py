"""The exact quantities that a run logs: a finite MDP's gap, and a covariance's shape."""

import numpy as np
import oracles
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from torch import distributions as D

from torchrl_wpo.envs.finite_mdp import FiniteMDP
from torchrl_wpo.record.metrics import covariance_metrics

seeds = st.integers(0, 2**16)


def random_mdp(seed):
    tables = oracles.random_mdp(np.random.default_rng(seed), 6, 3)
    return FiniteMDP(*map(torch.tensor, tables), 0.9), *tables


def random_policy(seed):
    return np.random.default_rng(seed).dirichlet(np.ones(3), 6)


@given(seeds)
def test_the_values_and_the_optimal_value(seed):
    (mdp, transition, reward, start), policy = random_mdp(seed), random_policy(seed + 1)
    q = oracles.action_values(transition, reward, 0.9, policy)
    assert_allclose(mdp.values(torch.tensor(policy))[1], q)
    optimal = oracles.value_iteration(transition, reward, 0.9)
    assert mdp.optimal_value == pytest.approx(start @ optimal.max(-1))


@given(seeds)
def test_the_performance_difference_lemma(seed):
    mdp, transition, _, start = random_mdp(seed)
    old, new = (torch.tensor(random_policy(seed + k)) for k in (1, 2))
    value, q = mdp.values(old)
    visits = oracles.state_occupancy(transition, start, 0.9, new.numpy())
    gain = visits @ (new * (q - value[:, None])).sum(-1).numpy() / (1 - 0.9)
    assert mdp.gap(old) - mdp.gap(new) == pytest.approx(gain)


def test_the_occupancy_starts_from_uniform_pairs():
    (mdp, transition, *_), policy = random_mdp(0), random_policy(1)
    pairs, expected = np.full((6, 3), 1 / 18), 0
    for time in range(400):
        expected = expected + 0.1 * 0.9**time * pairs
        pairs = np.einsum("sa,sat->t", pairs, transition)[:, None] * policy
    assert_allclose(mdp.occupancy(torch.tensor(policy)), expected)
    assert_allclose(oracles.pair_occupancy(transition, 0.9, policy), expected)


def test_the_logged_correlation_and_condition():
    covariance = torch.tensor([[1, -0.8], [-0.8, 1]])
    found = covariance_metrics(D.MultivariateNormal(torch.zeros(2), covariance))
    assert_allclose([found["policy_correlation"], found["policy_condition"]], [0.8, 3], 1e-5)
    assert not covariance_metrics(D.Independent(D.Normal(torch.zeros(2), 1), 1))
