import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from pipelines import FAMILIES, backward_step, family_actor, free_actor, on_policy_batch
from torch import distributions as D

from torchrl_wpo import NPGLoss
from torchrl_wpo.geometry.conjugate_gradient import conjugate_gradient
from torchrl_wpo.geometry.transport import velocity_map
from torchrl_wpo.objectives.adapters.deterministic import DeterministicActor
from torchrl_wpo.objectives.batch_weights import BatchWeights
from torchrl_wpo.objectives.weight_space import WeightSpace

seeds = st.integers(0, 2**16)


@given(seeds, st.integers(1, 6), st.sampled_from([1e-100, 1.0, 1e200]))
def test_conjugate_gradients_find_the_least_norm_solution_of_a_singular_system(seed, rank, scale):
    torch.manual_seed(seed)
    basis = torch.linalg.qr(torch.randn(6, rank, dtype=torch.float64)).Q
    matrix = basis * (0.5 + torch.rand(rank)) @ basis.T
    target = basis @ torch.randn(rank, dtype=torch.float64)
    solution = conjugate_gradient(matrix.mv, scale * target, 0.0, 50)[0] / scale
    torch.testing.assert_close(solution, torch.linalg.pinv(matrix, rtol=1e-8) @ target)


@pytest.mark.parametrize("family", FAMILIES)
def test_the_fisher_product_is_symmetric_and_positive_semi_definite(family):
    loss = NPGLoss(family_actor(family, hidden=2).double(), fisher_samples=4)
    batch = on_policy_batch(loss.actor_network, 3, dtype=torch.float64)
    actor, weights = DeterministicActor(loss, batch), BatchWeights(loss, batch, torch.ones(3))
    identity = torch.eye(sum(weight.numel() for weight in actor.weights())).double()

    def products(space):
        return torch.stack([space.product(x) for x in identity])

    matrix = WeightSpace(actor, actor.policy(), weights, "fisher").step(products).change
    torch.testing.assert_close(matrix, matrix.T)
    assert torch.linalg.eigvalsh(matrix).min() > -1e-12
    assert matrix.trace() > 1e-3


def test_the_solve_over_a_million_weights_forms_no_matrix():
    """Each mean's Fisher matrix is 4, so a damping of 1 leaves a fifth of the gradient."""
    actor = free_actor(D.Normal, loc=torch.zeros(1_000_000), scale=torch.full((1_000_000,), 0.5))
    _, scale = actor.parameters()
    scale.requires_grad_(False)
    batch = on_policy_batch(actor, 1, dtype=torch.float64)
    loss = NPGLoss(actor, max_kl=None, damping=1.0, cg_iterations=3, entropy_bonus=False)
    step = backward_step(loss(batch)["loss_objective"], actor)
    torch.testing.assert_close(step, 4 * batch["advantage"][0] * batch["action"][0] / 5)


@given(
    seeds,
    st.sampled_from(["identity", "cube_root", "power", "radial"]),
    st.floats(0.1, 1),
    st.sampled_from([0, 1e-30, 1, 1e30]),
)
def test_velocities_are_finite_and_point_uphill(seed, name, exponent, scale):
    torch.manual_seed(seed)
    gradient = scale * torch.randn(4, 3)
    velocity = velocity_map(name, exponent)(gradient)
    assert velocity.isfinite().all()
    assert torch.equal(velocity.sign(), gradient.sign())


def test_only_the_radial_map_keeps_the_direction():
    gradient = torch.tensor([8.0, -1.0, 4.0])
    torch.testing.assert_close(velocity_map("radial", 0.5)(gradient), gradient / 3)
    torch.testing.assert_close(
        velocity_map("cube_root", 0.5)(gradient)[:2], torch.tensor([2.0, -1.0])
    )
