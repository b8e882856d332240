"""The natural gradient's view of a distribution that holds weights of its own."""

from typing import Self

import torch
from torch import Tensor

from torchrl_wpo.geometry.shapes import Tensors, sum_to
from torchrl_wpo.objectives.families.base import ContinuousFamily, Draw, Family


class LogDensities(Family):
    """A distribution, such as a normalising flow, whose φ is its log-density at fixed actions.

    φ holds that of the stored action, and those of some fresh samples in a last dimension. The
    rows of the samples' Jacobian are scores, so with the metric ``I / samples`` the Fisher matrix
    over the weights is ``E[score scoreᵀ]``.

    Args:
        family: the distribution.
        action: the stored action in each state.
        latent: the fresh samples, ``[samples, *states, ...]``.
    """

    def __init__(self, family: ContinuousFamily, action: Tensor, latent: Tensor) -> None:
        self._family, self._action, self._latent = family, action, latent
        stored = family.log_prob(family.params, family.latent(action).unsqueeze(0))[0]
        self.params = (stored, family.log_prob(family.params, latent).movedim(0, -1))

    def over(self, shape: torch.Size) -> Self:
        """Sum the log-densities over each state's coordinates, and count the squash's slope."""
        ndim, (stored, fresh) = len(shape), self.params
        stored = self._family.action_log_prob(
            self._family.latent(self._action).unsqueeze(0), stored.unsqueeze(0), ndim
        )
        fresh = self._family.action_log_prob(self._latent, fresh.movedim(-1, 0), ndim)
        return self.at((stored[0], fresh.movedim(0, -1)))

    def stored_log_prob(self, action: Tensor, ndim: int) -> Tensor:
        return self.params[0]

    def fisher_product(self, vectors: Tensors) -> Tensors:
        return torch.zeros_like(vectors[0]), vectors[1] / len(self._latent)

    def kl(self, params: Tensors) -> Tensor:
        log_ratio = params[1] - self.frozen[1]
        return (log_ratio.expm1() - log_ratio).mean(-1)  # unbiased, and never negative

    def entropy_draw(self, count: int) -> Draw:
        return Draw(self._latent, self.frozen[1])

    def entropy(self, draw: Draw | None, ndim: int) -> Tensor:
        """Its gradient is the score function's, with the other samples as each one's baseline."""
        assert draw is not None
        mean = -draw.log_prob.mean(-1, keepdim=True)
        change = (-draw.log_prob - mean) * (self.params[1] - draw.log_prob).expm1()
        return sum_to(mean + change.sum(-1, keepdim=True) / max(len(self._latent) - 1, 1), ndim)
