import math

import oracles
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from pipelines import family_actor, minus_gradient, mlp_critic, on_policy_batch, transitions
from torch import distributions as D
from torchrl.objectives import ClipPPOLoss, SACLoss

from torchrl_wpo.geometry import cholesky_step, cholesky_update
from torchrl_wpo.modules import CholeskyHead, TanhMultivariateNormal

seeds = st.integers(0, 2**16)


@given(seeds, st.integers(1, 8))
def test_the_batched_solve_equals_the_column_recursion(seed, d):
    torch.manual_seed(seed)
    factor = (torch.randn(2, d, d).tril(-1) + (0.5 + torch.rand(2, d)).diag_embed()).double()
    noise, velocity = torch.randn(2, 3, 2, d, dtype=torch.float64)
    step = cholesky_step(factor, noise, velocity).mean(0)
    for state in range(2):
        moment = velocity[:, state].T @ (noise[:, state] @ factor[state].T) / 3
        expected = oracles.sylvester_by_columns(factor[state].numpy(), (moment + moment.T).numpy())
        assert_allclose(step[state], expected, atol=1e-8)


def test_the_direct_update_backtracks_each_matrix_apart():
    factor = torch.eye(2).expand(3, 2, 2)
    step = torch.tensor([[[-0.5, 0], [1, 0]], [[-3, 0], [1, 0]], [[math.nan, 0], [0, 0]]])
    expected = [[[0.5, 0], [1, 1]], [[0.25, 0], [0.25, 1]], [[1, 0], [0, 1]]]
    assert cholesky_update(factor, step, 1.0).tolist() == expected


def extreme_outputs(size, magnitude):
    signs = [torch.ones(1, size), -torch.ones(1, size), torch.randn(6, size).sign()]
    sparse = torch.randn(6, size) * (torch.rand(6, size) < 3 / size)
    return magnitude * torch.cat([*signs, sparse, torch.randn(6, size)])


@given(
    seeds,
    st.sampled_from([1, 2, 3, 17, 64]),
    st.sampled_from([0.1, 3, 100, 1e6, 1e30]),
    st.sampled_from([4.0, 100.0]),
    st.sampled_from(["entries", "spectrum"]),
)
def test_the_head_bounds_the_condition_number_and_so_the_step(seed, d, magnitude, limit, kind):
    torch.manual_seed(seed)
    head = CholeskyHead(d, max_condition=limit, limit=kind)
    factor = head(extreme_outputs(head.in_features, magnitude))[1]
    assert torch.equal(factor, factor.tril())
    assert (factor.diagonal(dim1=-2, dim2=-1) > 0).all()
    assert torch.linalg.cond(factor.double()).max() <= limit * 1.001
    assert not torch.linalg.cholesky_ex(factor @ factor.mT).info.any()

    noise, velocity = torch.nn.functional.normalize(torch.randn(2, 1, len(factor), d), dim=-1)
    assert torch.linalg.matrix_norm(cholesky_step(factor, noise, velocity)).max() <= 2**0.5 * limit


def test_every_output_of_the_network_reaches_the_head():
    head = CholeskyHead(4)
    jacobian = torch.func.jacrev(lambda x: torch.cat([p.flatten() for p in head(x)]))(
        torch.randn(14)
    )
    assert torch.linalg.matrix_rank(jacobian) == head.in_features == 14


def test_the_squashed_density_is_torchs():
    loc, factor = CholeskyHead(2)(torch.randn(5).double())
    low, high = torch.tensor([-1.0, 2]).double(), torch.tensor([3.0, 2.5]).double()
    transforms = [D.TanhTransform(), D.AffineTransform((low + high) / 2, (high - low) / 2)]
    expected = D.TransformedDistribution(D.MultivariateNormal(loc, scale_tril=factor), transforms)
    ours = TanhMultivariateNormal(loc, factor, low, high)
    action, log_prob = ours.rsample_and_log_prob((10,))
    torch.testing.assert_close(log_prob, expected.log_prob(action))
    torch.testing.assert_close(ours.log_prob(action), log_prob)


@pytest.mark.parametrize("family", ["cholesky", "tanh_cholesky"])
def test_the_head_serves_sac_and_ppo(family):
    actor = family_actor(family)
    sac = SACLoss(actor, mlp_critic(), delay_qvalue=False)(transitions(8))["loss_actor"]
    ppo = ClipPPOLoss(actor, None)(on_policy_batch(actor, 8))
    assert ppo["kl_approx"].abs() < 1e-4
    for value in (sac, ppo["loss_objective"] + ppo["loss_entropy"]):
        assert (minus_gradient(value, actor).abs() > 0).all()
