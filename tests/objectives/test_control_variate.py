"""The control variate's coefficient in each state."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from pipelines import actor_of, bandit_loss
from tensordict import TensorDict
from torch import nn
from torchrl.modules import IndependentNormal

ACTIONS = 6


class EachState(nn.Module):
    """Each state has a mean and a scale of its own, so their gradients are its step."""

    def __init__(self, loc):
        super().__init__()
        self.loc, self.scale = nn.Parameter(loc), nn.Parameter(torch.ones_like(loc))

    def forward(self, observation):
        return self.loc.clone(), self.scale.clone()


class Quadratics:
    """``Q = −h aᵀHa / 2``, where ``log h`` is standard normal over the states."""

    def __init__(self, count, **options):
        mixing = torch.randn(ACTIONS, ACTIONS, dtype=torch.float64)
        self.hessian = (mixing @ mixing.T / (2 * ACTIONS)).fill_diagonal_(1)
        self.h = torch.randn(count, 1, dtype=torch.float64).exp()
        self.policy = EachState(0.5 * torch.randn(count, ACTIONS, dtype=torch.float64))
        actor = actor_of(self.policy, ["loc", "scale"], IndependentNormal)

        def value(h, action):
            self.actions = action.detach().reshape(-1, count, ACTIONS)
            return -h[..., 0] * (action @ self.hessian * action).sum(-1) / 2

        self.loss = bandit_loss(actor, value, reduction="sum", **options)

    def step(self):
        value, _ = self.loss.actor_loss(TensorDict(observation=self.h, batch_size=len(self.h)))
        return -torch.cat(torch.autograd.grad(value, list(self.policy.parameters())), -1)

    def error(self):
        """The step's error in each state, after one call has fitted the pooled coefficient."""
        self.step()
        mean_step = self.policy.loc.detach() @ self.hessian
        return self.step() + self.h * torch.cat([mean_step, torch.ones_like(mean_step)], -1)


def error(**options):
    torch.manual_seed(0)
    return Quadratics(5000, **options).error()


@pytest.mark.parametrize(("samples", "share"), [(4, 0.6), (8, 0.35), (20, 0.25)])
def test_it_removes_more_variance_the_more_samples_there_are_and_adds_no_bias(samples, share):
    plain = error(num_samples=samples).square().mean()
    errors = error(num_samples=samples, control_variate=True)
    pooled = error(num_samples=samples, control_variate=True, control_variate_shrinkage=None)
    assert errors.square().mean() < share * plain
    assert 0.6 * plain < pooled.square().mean() < 0.85 * plain
    assert (errors.mean(0).abs() < 4 * errors.std(0) / len(errors) ** 0.5).all()


def test_it_adds_no_bias_to_reweighted_samples():
    plain, corrected = (
        error(num_samples=4, reweight=1.0, control_variate=x) for x in (False, True)
    )
    change = (corrected - plain)[:, ACTIONS:].mean(1)
    assert change.mean().abs() < 3 * change.std() / len(change) ** 0.5


def test_without_the_shrinking_few_samples_raise_the_variance():
    loose = error(num_samples=4, control_variate=True, control_variate_shrinkage=1e-9)
    assert loose.square().mean() > 1.3 * error(num_samples=4).square().mean()


@settings(max_examples=10)
@given(st.integers(1, 6), st.booleans(), st.floats(0.1, 10))
def test_each_sample_is_corrected_by_a_fit_on_the_others(count, pairs, shrinkage):
    options = {"num_samples": count * (1 + pairs), "antithetic": pairs, "control_variate": True}
    task = Quadratics(3, control_variate_shrinkage=shrinkage, **options)

    def estimates_and_scores():
        noise = task.actions - task.policy.loc.detach()
        velocity = -task.h * (task.actions @ task.hessian)
        both = [velocity, velocity * noise], [noise, (noise**2 - 1) / 2]
        return (torch.cat(x, -1).unflatten(0, (-1, count)).mean(0).numpy() for x in both)

    task.step()
    estimates, scores = estimates_and_scores()
    covariance, variance = (estimates * scores).mean((0, 1)), (scores**2).mean((0, 1))
    step = task.step()
    estimates, scores = estimates_and_scores()
    corrected = []
    for sample in range(count):
        above, below = shrinkage * covariance, shrinkage * variance
        if count > 1:
            x, y = (np.delete(values, sample, 0) for values in (estimates, scores))
            above = above + ((x - x.mean(0)) * (y - y.mean(0))).sum(0)
            below = below + ((y - y.mean(0)) ** 2).sum(0)
        # The mean's score cancels in a pair, and leaves nothing to fit.
        coefficient = np.where(variance > 1e-20, above / (below + 1e-300), 0)
        corrected.append(estimates[sample] - coefficient * scores[sample])
    np.testing.assert_allclose(step, np.mean(corrected, 0), atol=1e-8)
