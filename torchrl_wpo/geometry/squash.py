"""The fixed map from a latent sample to a bounded action."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from torchrl_wpo.geometry.shapes import at_least_float32


class Squash:
    """``a = centre + radius · tanh(u)``, elementwise, from ``low`` to ``high`` in either order.

    Given ``like``, bounds that are not plain numbers become tensors of its type on its device.
    """

    def __init__(self, low: Any, high: Any, *, like: Tensor | None = None) -> None:
        if like is not None and not isinstance(low, int | float):
            low = torch.as_tensor(low).to(like, non_blocking=like.is_cuda)
        if like is not None and not isinstance(high, int | float):
            high = torch.as_tensor(high).to(like, non_blocking=like.is_cuda)
        self.centre = (high + low) / 2
        self.radius = (high - low) / 2

    def __call__(self, latent: Tensor) -> Tensor:
        return self.centre + self.radius * latent.tanh()

    def inverse(self, action: Tensor) -> Tensor:
        """Return ``u`` for a stored action. Saturation loses it, so keep a known ``u``."""
        limit = 1 - torch.finfo(action.dtype).resolution
        return ((at_least_float32(action) - self.centre) / self.radius).clamp(-limit, limit).atanh()

    def log_slope(self, latent: Tensor) -> Tensor:
        """Return ``log |da/du|``, accurate where tanh has saturated."""
        radius = abs(self.radius)
        log_radius = radius.log() if isinstance(radius, Tensor) else math.log(radius)
        return log_radius + 2 * (math.log(2) - latent - F.softplus(-2 * latent))

    def slope(self, latent: Tensor) -> Tensor:
        """Return ``da/du``."""
        size = self.log_slope(latent).exp()
        if isinstance(self.radius, Tensor):
            return size.copysign(self.radius)
        return size if self.radius > 0 else -size

    def log_slope_gradient(self, latent: Tensor) -> Tensor:
        """Return ``d(log da/du)/du``."""
        return -2 * latent.tanh()
