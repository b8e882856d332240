"""The step over the weights in the W₂ metric."""

import pytest
import torch
from pipelines import (
    actor_of,
    assert_near,
    bandit_loss,
    family_actor,
    minus_gradient,
    seeded,
    transitions,
)
from tensordict import TensorDict
from torch import distributions as D
from torch import nn

W2 = {"fisher": "parameters", "metric": "w2"}


@pytest.mark.parametrize("family", ["normal", "tanh"])
def test_it_equals_a_dense_solve(family):
    actor, batch = family_actor(family, hidden=3).double(), transitions(12, dtype=torch.float64)

    def step(**options):
        loss = bandit_loss(actor, lambda s, a: (a * s[..., :2]).sin().sum(-1), **options)
        return minus_gradient(seeded(loss.actor_loss, batch)[0], actor)

    def parameters():
        written = actor.get_dist_params(batch.copy())
        return torch.cat([written["loc"], written["scale"]], -1).flatten()

    jacobian = torch.stack([-minus_gradient(parameters()[i], actor) for i in range(48)])
    metric = jacobian.T @ jacobian / 12 + 0.05 * torch.eye(jacobian.shape[1])
    # The step in each state reaches the weights as JᵀΔφ, which is the right-hand side.
    expected = torch.linalg.solve(metric, step())
    assert_near(step(**W2, damping=0.05, cg_iterations=100), expected, 1e-5)


class SharedMean(nn.Module):
    def __init__(self):
        super().__init__()
        self.mean = nn.Parameter(torch.zeros(1, dtype=torch.float64))

    def forward(self, observation):
        return self.mean.expand(len(observation), 1), observation[:, :1]


@pytest.mark.parametrize(("metric", "expected"), [("fisher", 95 / 101), ("w2", -2)])
def test_it_points_uphill_where_the_fisher_projection_does_not(metric, expected):
    actor = actor_of(SharedMean(), ["loc", "scale"], D.Normal)
    batch = TensorDict(observation=torch.tensor([[0.1, 1], [1, -5]]).double(), batch_size=[2])
    loss = bandit_loss(actor, lambda s, a: s[..., 1:] * a, **W2 | {"metric": metric}, damping=0)
    assert minus_gradient(loss.actor_loss(batch)[0], actor).item() == pytest.approx(expected)


def test_it_is_refused_for_other_families_and_for_the_step_in_each_state():
    with pytest.raises(ValueError, match="needs fisher='parameters'"):
        bandit_loss(family_actor("tanh"), lambda a: a.sum(-1), metric="w2")
    loss = bandit_loss(family_actor("cholesky"), lambda a: a.sum(-1), **W2)
    with pytest.raises(TypeError, match="needs a diagonal Gaussian"):
        loss.actor_loss(transitions(4))
