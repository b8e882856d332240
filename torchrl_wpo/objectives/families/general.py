"""Families whose cross term comes from ``torch.func``."""

from collections.abc import Callable
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from torchrl_wpo.geometry import fisher
from torchrl_wpo.geometry.shapes import Tensors, pack, sum_to, unpack
from torchrl_wpo.geometry.squash import Squash
from torchrl_wpo.objectives.families.base import ContinuousFamily, Draw


class Estimation(NamedTuple):
    """How to treat a Fisher matrix that has no closed form.

    Attributes:
        samples: the draws in each state from which it is estimated.
        damping: added to that estimate.
        block_damping: if given, a Gaussian mixture takes its block matrix, with this damping.
        over_weights: whether WPO solves once over the weights, and not in each state.
    """

    samples: int
    damping: float
    block_damping: float | None = None
    over_weights: bool = False


def _spread(param: Tensor, shape: torch.Size) -> Tensor:
    """``param``, expanded along those dimensions of the states in which its size is 1."""
    sizes = [state if own == 1 else own for own, state in zip(param.shape, shape, strict=False)]
    return param.expand(*sizes, *param.shape[len(sizes) :]) if sizes else param


class GeneralFamily(ContinuousFamily):
    """Any distribution with ``sample`` and a ``log_prob`` that is differentiable in the action.

    Its Fisher matrix is estimated from draws of its own. Being independent of the actions that
    the critic sees, they leave the control variate unbiased.

    Args:
        build: makes the latent distribution from its parameters.
        params: those parameters.
        squash: the map from latent samples to actions, if any.
        ndim: the number of state dimensions.
        estimation: the settings of the estimate.
    """

    def __init__(
        self,
        build: Callable[..., Any],
        params: Tensors,
        squash: Squash | None,
        ndim: int,
        estimation: Estimation,
    ) -> None:
        super().__init__(params, squash)
        self._build = build
        self._ndim = ndim
        self._estimation = estimation
        self._fisher_draw: Draw | None = None
        self._fisher_scores: Tensor | None = None

    def over(self, shape: torch.Size) -> Self:
        """Each agent gets a Fisher matrix of its own, and its own copy of a shared parameter."""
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
            self._fisher_draw = self.draw(self._estimation.samples)
        return self._fisher_draw

    def _scores(self) -> Tensor:
        if self._fisher_scores is None:
            self._fisher_scores = pack(self.score(self._draw_for_fisher()), self._ndim + 1)
        return self._fisher_scores

    def _solve(self, vectors: Tensors) -> Tensors:
        packed = pack(vectors, self._ndim + 1)
        solution = fisher.sampled_solve(self._scores(), packed, self._estimation.damping)
        return unpack(solution, self.params, self._ndim)

    def step(self, draw: Draw, velocity: Tensor) -> Tensors:
        return self._solve(self.cross_term(draw, velocity))

    def natural_score(self, draw: Draw) -> Tensors:
        return self._solve(self.score(draw))

    def fisher_product(self, vectors: Tensors) -> Tensors:
        scores = self._scores()
        product = fisher.sampled_product(scores, pack(vectors, self._ndim))
        return unpack(product, self.params, self._ndim)

    def kl(self, params: Tensors) -> Tensor:
        draw = self._draw_for_fisher()
        log_ratio = sum_to(self.log_prob(params, draw.latent) - draw.log_prob, self._ndim + 1)
        return (log_ratio.expm1() - log_ratio).mean(0)  # unbiased, and never negative


class BetaFamily(GeneralFamily):
    """Beta, whose Fisher matrix is known. The parameters are ``concentration1`` and ``0``."""

    def _solve(self, vectors: Tensors) -> Tensors:
        return fisher.beta_solve(self.frozen, vectors)

    def fisher_product(self, vectors: Tensors) -> Tensors:
        return fisher.beta_product(self.frozen, vectors)

    def entropy_draw(self, count: int) -> Draw | None:
        return None if self.squash is None else self.draw(count)

    def entropy(self, draw: Draw | None, ndim: int) -> Tensor:
        if draw is not None:
            return super().entropy(draw, ndim)
        return sum_to(self._build(*self.params).entropy(), ndim)


class MixtureFamily(GeneralFamily):
    """A mixture of diagonal Gaussians, which allows the block Fisher matrix."""

    def _solve(self, vectors: Tensors) -> Tensors:
        if self._estimation.block_damping is None:
            return super()._solve(vectors)
        return fisher.mixture_block_solve(self.frozen, vectors, self._estimation.block_damping)


class PairedMixtureFamily(MixtureFamily):
    """Our ``GaussianMixture``, which also allows ±ε pairs."""

    def draw(self, count: int, antithetic: bool = False) -> Draw:
        if not antithetic:
            return super().draw(count)
        dist = self._build(*self.frozen)
        loc, scale = dist.sample_component((count // 2,))
        offset = scale * torch.randn_like(loc)
        latent = torch.cat([loc + offset, loc - offset])
        return Draw(latent, dist.log_prob(latent), paired=True)
