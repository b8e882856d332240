"""WPO's transport: each sampled action's velocity, and the cross term that projects it.

The derivatives of the log-density come from autograd, so they define WPO for every family.
"""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from torchrl_wpo._torch.autodiff import gradient as differentiate
from torchrl_wpo.geometry.shapes import Tensors
from torchrl_wpo.geometry.squash import Squash

VelocityMap = Callable[[Tensor], Tensor]
LogProb = Callable[[Tensors, Tensor], Tensor]


def identity(gradient: Tensor) -> Tensor:
    """Return the gradient itself, which is the velocity under the quadratic cost."""
    return gradient


def power(gradient: Tensor, exponent: float) -> Tensor:
    """Return ``sign(x)|x|^exponent``, elementwise. It keeps signs, but not the direction."""
    return gradient.sign() * gradient.abs() ** exponent


def radial(gradient: Tensor, exponent: float) -> Tensor:
    """Return ``‖x‖^(exponent−1) x`` over the last dimension, and 0 at 0. It keeps the direction."""
    # Scaled by the largest entry, the norm neither overflows nor underflows.
    peak = gradient.abs().amax(-1, keepdim=True)
    scaled = gradient / torch.where(peak > 0, peak, 1.0)
    norm = torch.linalg.vector_norm(scaled, dim=-1, keepdim=True).clamp_min(1)
    return scaled * norm ** (exponent - 1) * peak**exponent


def velocity_map(velocity: str | VelocityMap, exponent: float) -> VelocityMap:
    """Return the map from gradient to velocity of this name. A callable is its own map."""
    if callable(velocity):
        return velocity
    maps: dict[str, VelocityMap] = {
        "identity": identity,
        "cube_root": partial(power, exponent=1 / 3),
        "power": partial(power, exponent=exponent),
        "radial": partial(radial, exponent=exponent),
    }
    if velocity not in maps:
        raise ValueError(f"velocity must be one of {tuple(maps)} or a callable, got {velocity!r}.")
    return maps[velocity]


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
    """Return the velocity of the latent samples ``u``, and the energy rate ``⟨v, ∇(Q − α log π)⟩``.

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
    if squash is None:
        gradient = value_gradient + entropy_gradient
    elif move_action:
        # Beyond this floor tanh is flat in floating point, and a division would overflow.
        floor = torch.finfo(latent.dtype).eps
        slope = (squash.slope(latent) / squash.radius).clamp_min(floor) * squash.radius
        gradient = value_gradient + entropy_gradient / slope
    else:
        gradient = squash.slope(latent) * value_gradient + entropy_gradient
    if simplex:
        gradient = gradient - gradient.mean(-1, keepdim=True)

    flat = gradient.reshape(*gradient.shape[:ndim], -1)
    mapped = velocity_map(flat)
    if mapped.shape != flat.shape:
        raise ValueError(
            f"velocity must keep its input's shape, {tuple(flat.shape)}, "
            f"but returned {tuple(mapped.shape)}."
        )
    velocity = mapped.reshape(gradient.shape)
    if simplex:
        velocity = velocity - velocity.mean(-1, keepdim=True)
    if squash is not None and move_action:
        velocity = velocity / slope
    return velocity, (mapped * flat).sum(-1)


def _per_sample(params: Tensors, actions: Tensor) -> Tensors:
    # With a copy of the parameters for each sample, one backward pass keeps the samples apart.
    return tuple(p.detach().expand(actions.shape[0], *p.shape).clone() for p in params)


def _gradient(function: Callable[[Tensors], Tensor], at: Tensors, nested: bool = False) -> Tensors:
    return differentiate(lambda x: (function(x).sum(), ()), at, nested=nested)[0]


def action_score(log_prob: LogProb, params: Tensors, actions: Tensor) -> Tensor:
    """Return ``∇ₐ log π(a)``, shaped like ``actions``."""
    return _gradient(lambda a: log_prob(params, *a), (actions,))[0]


def parameter_score(log_prob: LogProb, params: Tensors, actions: Tensor) -> Tensors:
    """Return ``∇φ log π(a)`` for each sample: ``[samples, *p.shape]`` for each parameter."""
    return _gradient(lambda p: log_prob(p, actions), _per_sample(params, actions))


def cross_term(log_prob: LogProb, params: Tensors, actions: Tensor, velocity: Tensor) -> Tensors:
    """Return ``∇φ∇ₐ log π(a) · v`` for each sample (Pfau et al., 2025).

    Args:
        log_prob: maps parameters and actions to log-densities, and broadcasts over samples.
        params: the distribution's parameters φ, each ``[*states, ...]``.
        actions: ``[samples, *states, *action]``, held constant.
        velocity: shaped like ``actions``, held constant.

    Returns:
        ``[samples, *p.shape]`` for each ``p`` in ``params``.
    """

    def rate(p: Tensors) -> Tensor:
        return _gradient(lambda a: log_prob(p, *a), (actions,), nested=True)[0] * velocity

    return _gradient(rate, _per_sample(params, actions))
