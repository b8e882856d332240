"""Families whose cross term comes from ``torch.func``."""

from typing import Any, Self

import torch
from torch import Tensor

from torchrl_wpo.geometry import fisher as matrices
from torchrl_wpo.geometry.shapes import Tensors, pack, sum_to, unpack
from torchrl_wpo.geometry.squash import Squash
from torchrl_wpo.modules.distributions import GaussianMixture
from torchrl_wpo.objectives.families.base import ContinuousFamily, Draw, FisherOptions


def _spread(param: Tensor, shape: torch.Size) -> Tensor:
    """Return ``param``, expanded along those dimensions of the states in which its size is 1."""
    sizes = [state if own == 1 else own for own, state in zip(param.shape, shape, strict=False)]
    return param.expand(*sizes, *param.shape[len(sizes) :]) if sizes else param


class GeneralFamily(ContinuousFamily):
    """Any distribution with ``sample`` and a ``log_prob`` that is differentiable in the action.

    ``build`` makes it from ``params``, whose first ``ndim`` dimensions index states. Its Fisher
    matrix is estimated from draws of its own. Being independent of the actions that the critic
    sees, they leave the control variate unbiased.
    """

    def __init__(
        self, build: Any, params: Tensors, squash: Squash | None, ndim: int, fisher: FisherOptions
    ) -> None:
        super().__init__(params, squash)
        self._build, self._ndim, self._fisher = build, ndim, fisher
        self._fisher_draw: Draw | None = None
        self._fisher_scores: Tensor | None = None

    def over(self, shape: torch.Size) -> Self:
        """Give each agent a Fisher matrix of its own, and its own copy of a shared parameter."""
        ndim = len(shape)
        twin = self.at(tuple(_spread(param, shape) for param in self.params))
        if ndim != self._ndim:
            twin._ndim, twin._fisher_scores = ndim, None
        return super(GeneralFamily, twin).over(shape)

    def log_prob(self, params: Tensors, latent: Tensor) -> Tensor:
        return self._build(*params).log_prob(latent)

    def draw(self, count: int, antithetic: bool = False) -> Draw:
        dist = self._build(*self.frozen)
        latent = dist.sample(torch.Size([count]))
        return Draw(latent, dist.log_prob(latent))

    def _draw_for_fisher(self) -> Draw:
        if self._fisher_draw is None:
            self._fisher_draw = self.draw(self._fisher.samples)
        return self._fisher_draw

    def _scores(self) -> Tensor:
        if self._fisher_scores is None:
            self._fisher_scores = pack(self.score(self._draw_for_fisher()), self._ndim + 1)
        return self._fisher_scores

    def _solve(self, vectors: Tensors) -> Tensors:
        packed = pack(vectors, self._ndim + 1)
        solution = matrices.sampled_solve(self._scores(), packed, self._fisher.damping)
        return unpack(solution, self.params, self._ndim)

    def step(self, draw: Draw, velocity: Tensor) -> Tensors:
        return self._solve(self.cross_term(draw, velocity))

    def natural_score(self, draw: Draw) -> Tensors:
        return self._solve(self.score(draw))

    def fisher_product(self, vectors: Tensors) -> Tensors:
        product = matrices.sampled_product(self._scores(), pack(vectors, self._ndim))
        return unpack(product, self.params, self._ndim)

    def entropy(self, draw: Any, ndim: int) -> Tensor:
        if draw is None:
            return sum_to(self._build(*self.params).entropy(), ndim)
        return super().entropy(draw, ndim)

    def kl(self, params: Tensors) -> Tensor:
        draw = self._draw_for_fisher()
        log_ratio = sum_to(self.log_prob(params, draw.latent) - draw.log_prob, self._ndim + 1)
        return (log_ratio.expm1() - log_ratio).mean(0)  # unbiased, and never negative


class BetaFamily(GeneralFamily):
    """Beta, whose Fisher matrix is known. The parameters are ``concentration1`` and ``0``."""

    def _solve(self, vectors: Tensors) -> Tensors:
        return matrices.beta_solve(self.frozen, vectors)

    def fisher_product(self, vectors: Tensors) -> Tensors:
        return matrices.beta_product(self.frozen, vectors)

    def entropy_draw(self, count: int) -> Draw | None:
        return None if self.squash is None else self.draw(count)


class MixtureFamily(GeneralFamily):
    """A mixture of diagonal Gaussians, which allows the block Fisher matrix."""

    def _solve(self, vectors: Tensors) -> Tensors:
        if self._fisher.block_damping is None:
            return super()._solve(vectors)
        return matrices.mixture_block_solve(self.frozen, vectors, self._fisher.block_damping)

    def draw(self, count: int, antithetic: bool = False) -> Draw:
        if not (antithetic and self._build is GaussianMixture):  # torch's mixture has no ±ε pairs
            return super().draw(count)
        dist = self._build(*self.frozen)
        loc, scale = dist.sample_component((count // 2,))
        offset = scale * torch.randn_like(loc)
        latent = torch.cat([loc + offset, loc - offset])
        return Draw(latent, dist.log_prob(latent), paired=True)
