import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from pipelines import FAMILIES, family_actor, transitions

from torchrl_wpo.geometry.conjugate_gradient import conjugate_gradient
from torchrl_wpo.geometry.jacobians import FuncJacobian
from torchrl_wpo.geometry.velocity import velocity_map
from torchrl_wpo.geometry.weight_space import WeightSpace
from torchrl_wpo.objectives.actor_reader import ActorReader
from torchrl_wpo.objectives.families.general import Estimation

seeds = st.integers(0, 2**16)


@given(seeds, st.integers(1, 6), st.sampled_from([1e-100, 1.0, 1e200]))
def test_conjugate_gradients_find_the_least_norm_solution_of_a_singular_system(seed, rank, scale):
    torch.manual_seed(seed)
    basis = torch.linalg.qr(torch.randn(6, rank, dtype=torch.float64)).Q
    matrix = basis * (0.5 + torch.rand(rank)) @ basis.T
    target = matrix @ torch.randn(6, dtype=torch.float64)
    solution = conjugate_gradient(matrix.mv, scale * target, 50) / scale
    torch.testing.assert_close(solution, torch.linalg.pinv(matrix, rtol=1e-8) @ target)


@pytest.mark.parametrize("family", FAMILIES)
def test_the_fisher_product_is_symmetric_and_positive_semi_definite(family):
    actor, batch = family_actor(family, hidden=2).double(), transitions(3, dtype=torch.float64)
    reader, weights = ActorReader(actor, transport=False), tuple(actor.parameters())

    def read():
        return (
            reader.policy(reader.run(batch.copy()), "action", 1, Estimation(4, 0.0)).parts[0].family
        )

    jacobian = FuncJacobian(lambda: read().params, weights)
    space = WeightSpace(jacobian, weights, read().fisher_product, torch.full((3,), 1 / 3))
    size = sum(p.numel() for p in actor.parameters())
    matrix = torch.stack([space.product(x) for x in torch.eye(size).double()])
    torch.testing.assert_close(matrix, matrix.T)
    assert torch.linalg.eigvalsh(matrix).min() > -1e-12
    assert matrix.trace() > 1e-3


def test_the_solve_over_a_million_weights_forms_no_matrix():
    weight = torch.zeros(1_000_000)
    jacobian = FuncJacobian(lambda: (2 * weight[None],), (weight,))
    space = WeightSpace(jacobian, (weight,), lambda x: x, torch.ones(1))
    torch.testing.assert_close(space.solve(weight + 1, 1.0, 3), (weight + 0.2, weight + 0.8))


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
