"""The velocity of each sampled action."""

import torch
from torch import Tensor

from torchrl_wpo.geometry.squash import Squash
from torchrl_wpo.geometry.velocity import VelocityMap


def transport_velocity(
    value_gradient: Tensor,
    entropy_gradient: Tensor | float,
    latent: Tensor,
    squash: Squash | None,
    *,
    velocity_map: VelocityMap,
    move_action: bool,
    ndim: int,
    simplex: bool = False,
) -> tuple[Tensor, Tensor]:
    """The velocity of the latent samples ``u``, and the energy rate ``⟨v, ∇(Q − α log π)⟩``.

    Args:
        value_gradient: ``∇ₐQ``, ``[samples, *states, *action]``.
        entropy_gradient: ``∇ᵤ(−α log π)``, where π is the density of the action itself.
        latent: ``u``.
        squash: the map from ``u`` to the action, or ``None`` if they are the same.
        velocity_map: applied to the whole gradient, with the action's dimensions flattened.
        move_action: apply the map to the gradient in the action, and not in ``u``.
        ndim: the number of dimensions in ``[samples, *states]``.
        simplex: the action's last dimension sums to 1, so a velocity must sum to 0.
    """

    def tangent(vector: Tensor) -> Tensor:
        return vector - vector.mean(-1, keepdim=True) if simplex else vector

    def flow(gradient: Tensor) -> tuple[Tensor, Tensor]:
        flat = tangent(gradient).reshape(*gradient.shape[:ndim], -1)
        velocity = velocity_map(flat)
        if velocity.shape != flat.shape:
            raise ValueError(
                f"velocity must keep its input's shape, {tuple(flat.shape)}, "
                f"but returned {tuple(velocity.shape)}."
            )
        return tangent(velocity.reshape(gradient.shape)), (velocity * flat).sum(-1)

    if squash is None:
        return flow(value_gradient + entropy_gradient)
    slope = squash.slope(latent)
    if not move_action:
        return flow(slope * value_gradient + entropy_gradient)
    # Beyond this floor tanh is flat in floating point, and the division would overflow.
    slope = (slope / squash.radius).clamp_min(torch.finfo(slope.dtype).eps) * squash.radius
    velocity, rate = flow(value_gradient + entropy_gradient / slope)
    return velocity / slope, rate
