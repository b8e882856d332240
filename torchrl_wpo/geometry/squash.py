"""The fixed map from a latent sample to a bounded action."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from torchrl_wpo.geometry.shapes import at_least_float32


class Squash:
    """``a = centre + radius · tanh(u)``, elementwise, from ``low`` to ``high`` in either order."""

    def __init__(self, low: Tensor | float, high: Tensor | float) -> None:
        self.centre = (high + low) / 2
        self.radius = (high - low) / 2

    def __call__(self, latent: Tensor) -> Tensor:
        return self.centre + self.radius * latent.tanh()

    def inverse(self, action: Tensor) -> Tensor:
        """``u`` for a stored action. Saturation loses it, so keep ``u`` wherever it is known."""
        limit = 1 - torch.finfo(action.dtype).resolution
        return ((at_least_float32(action) - self.centre) / self.radius).clamp(-limit, limit).atanh()

    def log_slope(self, latent: Tensor) -> Tensor:
        """``log |da/du|``, accurate where tanh has saturated."""
        radius: Any = abs(self.radius)
        log_radius = radius.log() if isinstance(radius, Tensor) else math.log(radius)
        return log_radius + 2 * (math.log(2) - latent - F.softplus(-2 * latent))

    def slope(self, latent: Tensor) -> Tensor:
        """``da/du``."""
        size = self.log_slope(latent).exp()
        if isinstance(self.radius, Tensor):
            return size.copysign(self.radius)
        return size if self.radius > 0 else -size

    def log_slope_gradient(self, latent: Tensor) -> Tensor:
        """``d(log da/du)/du``."""
        return -2 * latent.tanh()
