"""Velocity maps ``∇c*``, which turn an action gradient into a velocity (c-Wasserstein flows)."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

VelocityMap = Callable[[Tensor], Tensor]


def identity(gradient: Tensor) -> Tensor:
    """The quadratic cost's map."""
    return gradient


def power(gradient: Tensor, exponent: float) -> Tensor:
    """``sign(x)|x|^exponent``, elementwise. It keeps signs, but not the direction."""
    return gradient.sign() * gradient.abs() ** exponent


def radial(gradient: Tensor, exponent: float) -> Tensor:
    """``‖x‖^(exponent−1) x`` over the last dimension, and 0 at 0. It keeps the direction."""
    # Scaled by the largest entry, the norm neither overflows nor underflows.
    peak = gradient.abs().amax(-1, keepdim=True)
    scaled = gradient / torch.where(peak > 0, peak, 1.0)
    norm = torch.linalg.vector_norm(scaled, dim=-1, keepdim=True).clamp_min(1)
    return scaled * norm ** (exponent - 1) * peak**exponent


def velocity_map(velocity: str | VelocityMap, exponent: float) -> VelocityMap:
    """The map of that name. A callable is its own map."""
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
