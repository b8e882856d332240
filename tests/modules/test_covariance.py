"""The heads that reach a real covariance, and the low-rank family's algebra."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from pipelines import assert_near, free_actor, minus_gradient, on_policy_batch, wpo_step
from torch import distributions as D

from torchrl_wpo import NPGLoss
from torchrl_wpo.modules import CholeskyHead, LowRankHead, LowRankNormal
from torchrl_wpo.trainers import LineSearchStepper


def fitted_kl(head):
    rotation = torch.linalg.qr(torch.randn(24, 24)).Q
    goal = D.MultivariateNormal(torch.zeros(24), rotation * torch.logspace(-2, 0, 24) @ rotation.T)
    raw = torch.zeros(head.in_features, requires_grad=True)
    optimizer = torch.optim.LBFGS([raw], max_iter=300, line_search_fn="strong_wolfe")

    def kl():
        optimizer.zero_grad()
        loc, factor = head(raw)
        value = D.kl_divergence(D.MultivariateNormal(loc, scale_tril=factor), goal)
        value.backward()
        return value

    optimizer.step(kl)
    return kl().item()


def test_only_the_spectrum_limit_fits_a_rotated_gaussian():
    assert fitted_kl(CholeskyHead(24)) < 0.1 < 1 < fitted_kl(CholeskyHead(24, limit="entries"))


def test_the_default_head_reaches_strong_correlations():
    head, goal = CholeskyHead(17), D.MultivariateNormal(torch.zeros(17), 0.8 + 0.2 * torch.eye(17))
    raw = torch.zeros(head.in_features, requires_grad=True)
    optimizer = torch.optim.Adam([raw], 0.05)
    for _ in range(1000):
        loc, factor = head(raw)
        optimizer.zero_grad()
        D.kl_divergence(goal, D.MultivariateNormal(loc, scale_tril=factor)).backward()
        optimizer.step()
    correlations = (factor.detach() @ torch.randn(17, 20_000)).corrcoef()
    assert correlations[~torch.eye(17, dtype=torch.bool)].min() > 0.77


@settings(max_examples=60, deadline=None, derandomize=True)
@given(
    st.integers(1, 40),
    st.sampled_from([1.01, 3, 10, 100, 1e3, 1e5, 1e12]),
    st.sampled_from([0, 1, 30, 1e4, 1e30, math.inf]),
    st.booleans(),
)
def test_no_input_passes_the_condition_limit(size, limit, magnitude, half):
    head = CholeskyHead(size, limit="spectrum", max_condition=limit)
    raw = (torch.randn(16, head.in_features) * magnitude).requires_grad_()
    with torch.autocast("cpu", torch.bfloat16, half):
        factor = head(raw)[1]
    assert torch.equal(factor, factor.tril())
    assert (factor.diagonal(0, -2, -1) > 0).all()
    assert torch.linalg.cond(factor.double()).max() <= limit
    assert torch.autograd.grad(factor.sum(), raw)[0].isfinite().all()


def parameters(size=5, rank=2):
    loc, scale, factor = (torch.randn(3, *x).double() for x in ([size], [size], [size, rank]))
    return loc, scale.exp(), factor


def dense(loc, scale, factor):
    return D.MultivariateNormal(loc, scale.square().diag_embed() + factor @ factor.mT)


SIZES = pytest.mark.parametrize(("size", "rank"), [(1, 1), (5, 2), (4, 4)])


def low_rank_actor(size, rank):
    loc, scale, factor = (x[0] for x in parameters(size, rank))
    actor = free_actor(LowRankNormal, loc=loc, scale=scale, factor=factor)
    return actor, tuple(weight.detach().clone() for weight in actor.parameters())


@SIZES
def test_the_low_rank_density_equals_the_dense_one(size, rank):
    params = parameters(size, rank)
    ours, theirs = LowRankNormal(*params), dense(*params)
    points = ours.sample([7])
    torch.testing.assert_close(ours.log_prob(points), theirs.log_prob(points))
    torch.testing.assert_close(ours.entropy(), theirs.entropy())


@SIZES
def test_a_flat_critic_moves_a_low_rank_mean_by_the_dense_score(size, rank):
    (actor, params), seen = low_rank_actor(size, rank), []

    def flat(action):
        seen.append(action.tolist())
        return 0 * action.sum(-1)

    step = wpo_step(actor, flat, num_samples=1, entropy_bonus=True)
    action = torch.tensor(seen[-1], dtype=torch.float64, requires_grad=True)
    (score,) = torch.autograd.grad(dense(*params).log_prob(action).sum(), action)
    np.testing.assert_allclose(step[:size], -score[0], atol=1e-7)


@SIZES
def test_the_low_rank_fisher_matrix_and_divergence_equal_the_dense_ones(size, rank):
    actor, params = low_rank_actor(size, rank)
    batch = on_policy_batch(actor, 16, dtype=torch.float64)
    loss = NPGLoss(actor, max_kl=None, damping=1.0, cg_iterations=100, entropy_bonus=False)
    step = minus_gradient(loss(batch)["loss_objective"], actor)
    log_prob = dense(*actor.parameters()).log_prob(batch["action"])
    gradient = minus_gradient(-(batch["advantage"][:, 0] * log_prob).mean(), actor)
    pieces = step.split([x.numel() for x in params])
    curvature = torch.autograd.functional.vhp(
        lambda *moved: D.kl_divergence(dense(*params), dense(*moved)),
        params,
        tuple(piece.view_as(x) for piece, x in zip(pieces, params, strict=True)),
    )[1]
    torch.testing.assert_close(torch.cat([x.flatten() for x in curvature]) + step, gradient)

    kl = LineSearchStepper(loss, backtrack=False, step_size=0.1)(batch)["kl"]
    torch.testing.assert_close(kl, D.kl_divergence(dense(*params), dense(*actor.parameters())))


def test_low_rank_samples_have_its_covariance():
    dist = LowRankNormal(*(x[0] for x in parameters()))
    assert_near(dist.sample([200_000]).T.cov(), dist.covariance_matrix, 0.02)


def test_the_low_rank_step_is_the_gradient_of_the_soft_value():
    params = [x[0].requires_grad_() for x in parameters(3, 2)]
    curvature = torch.tensor([[2, 0.5, 0], [0.5, 1, -0.3], [0, -0.3, 1]]).double()
    dist = dense(*params)
    square = params[0] @ curvature @ params[0] + (curvature * dist.covariance_matrix).sum()
    expected = torch.autograd.grad(0.5 * dist.entropy() - square / 2, params)
    actor = free_actor(LowRankNormal, **dict(zip(["loc", "scale", "factor"], params, strict=True)))
    options = {"entropy_bonus": True, "alpha_init": 0.5}
    step = wpo_step(actor, lambda a: -((a @ curvature) * a).sum(-1) / 2, **options)
    assert_near(torch.tensor(step), torch.cat([x.flatten() for x in expected]), 0.02)


def test_a_low_rank_head_stays_finite_and_refuses_too_high_a_rank():
    head = LowRankHead(100, 4)
    dist = LowRankNormal(*head(torch.randn(8, head.in_features).clamp_max(0.1) * 1e30))
    dist.loc = torch.zeros_like(dist.loc)
    assert dist.log_prob(dist.sample()).isfinite().all()
    with pytest.raises(ValueError, match="rank must be at most the number of actions, 3, got 4"):
        LowRankHead(3, 4)
