"""Gaussians, whose steps have closed forms."""

import math
from abc import abstractmethod
from typing import Any

import torch
from torch import Tensor

from torchrl_wpo.geometry.cholesky import cholesky_step, lower_half, outer, whiten
from torchrl_wpo.geometry.low_rank import LowRank
from torchrl_wpo.geometry.shapes import Tensors, sum_to
from torchrl_wpo.modules.distributions import standard_log_prob
from torchrl_wpo.objectives.families.base import ContinuousFamily, Draw

_STANDARD_ENTROPY = math.log(2 * math.pi * math.e) / 2


class Gaussian(ContinuousFamily):
    """A family whose latent samples ``u`` are its mean μ, plus a linear map of standard noise."""

    gaussian, importance_sampled = True, False
    _is_low_rank: bool = False

    @abstractmethod
    def _from_noise(self, params: Tensors, noise: Tensor) -> tuple[Tensor, Tensor]:
        """Return the latent samples that ``noise`` gives, and their log-density."""

    @abstractmethod
    def _latent_entropy(self) -> Tensor:
        """Return the entropy before any squash."""

    def draw(self, count: int, antithetic: bool = False) -> Draw:
        loc = self.frozen[0]
        shape = [count // 2 if antithetic else count, *loc.shape]
        if self._is_low_rank:  # each column of the factor takes one more number
            shape[-1] += self.frozen[2].shape[-1]
        noise = torch.randn(shape, dtype=loc.dtype, device=loc.device)
        if antithetic:
            noise = torch.cat([noise, -noise])
        return Draw(*self._from_noise(self.frozen, noise), noise, antithetic)

    def follow(self, draw: Draw) -> tuple[Tensor, Tensor]:
        return self._from_noise(self.params, draw.noise)

    def entropy(self, draw: Any, ndim: int) -> Tensor:
        if self.squash is not None:
            return super().entropy(draw, ndim)
        return sum_to(self._latent_entropy(), ndim)


class DiagonalGaussian(Gaussian):
    """``u = μ + σε``, with ``Δμ = v`` and ``Δσ = vε``. On average, that is SAC's gradient."""

    def step(self, draw: Draw, velocity: Tensor) -> Tensors:
        return velocity, velocity * draw.noise

    def _from_noise(self, params: Tensors, noise: Tensor) -> tuple[Tensor, Tensor]:
        loc, scale = params
        return loc + scale * noise, standard_log_prob(noise) - scale.log()

    def _latent_entropy(self) -> Tensor:
        return self.params[1].log() + _STANDARD_ENTROPY

    def log_prob(self, params: Tensors, latent: Tensor) -> Tensor:
        loc, scale = params
        return standard_log_prob((latent - loc) / scale) - scale.log()

    def latent_score(self, draw: Draw) -> Tensor:
        return -draw.noise / self.frozen[1]

    def natural_score(self, draw: Draw) -> Tensors:
        scale = self.frozen[1]
        return scale * draw.noise, scale * (draw.noise.square() - 1) / 2

    def fisher_product(self, vectors: Tensors) -> Tensors:
        variance = self.frozen[1].square()
        return vectors[0] / variance, 2 * vectors[1] / variance

    def kl(self, params: Tensors) -> Tensor:
        (loc, scale), (new_loc, new_scale) = self.frozen, params
        shift, spread = (new_loc - loc) / new_scale, (scale / new_scale).square() - 1
        return (shift.square() + spread) / 2 + (new_scale.log() - scale.log())


def _log_diagonal(scale_tril: Tensor) -> Tensor:
    return scale_tril.diagonal(dim1=-2, dim2=-1).log()


def _times(scale_tril: Tensor, noise: Tensor) -> Tensor:
    return (scale_tril * noise.unsqueeze(-2)).sum(-1)


class FullGaussian(Gaussian):
    """``u = μ + Lε``, with ``Δμ = v``, and a ``ΔL`` that solves a triangular Sylvester equation."""

    def step(self, draw: Draw, velocity: Tensor) -> Tensors:
        return velocity, cholesky_step(self.frozen[1], draw.noise, velocity)

    def _from_noise(self, params: Tensors, noise: Tensor) -> tuple[Tensor, Tensor]:
        loc, scale = params
        return loc + _times(scale, noise), standard_log_prob(noise) - _log_diagonal(scale)

    def _latent_entropy(self) -> Tensor:
        return _log_diagonal(self.params[1]) + _STANDARD_ENTROPY

    def log_prob(self, params: Tensors, latent: Tensor) -> Tensor:
        loc, scale = params
        if scale.ndim > self.params[1].ndim:  # one copy of the parameters for each sample
            noise = whiten(scale, (latent - loc).unsqueeze(0))[0]
        else:
            noise = whiten(scale, latent - loc)
        return standard_log_prob(noise) - _log_diagonal(scale)

    def latent_score(self, draw: Draw) -> Tensor:
        return -whiten(self.frozen[1], draw.noise, transpose=True)

    def natural_score(self, draw: Draw) -> Tensors:
        scale, noise = self.frozen[1], draw.noise
        identity = torch.eye(noise.shape[-1], dtype=noise.dtype, device=noise.device)
        return _times(scale, noise), scale @ lower_half(outer(noise, noise) - identity)

    def fisher_product(self, vectors: Tensors) -> Tensors:
        scale = self.frozen[1]
        loc = whiten(scale, whiten(scale, vectors[0].unsqueeze(0)), transpose=True)[0]
        relative = torch.linalg.solve_triangular(scale, vectors[1].tril(), upper=False)
        factor = torch.linalg.solve_triangular(scale.mT, relative + relative.mT, upper=True)
        return loc, factor.tril()

    def kl(self, params: Tensors) -> Tensor:
        (loc, scale), (new_loc, new_scale) = self.frozen, params
        shift = whiten(new_scale, (new_loc - loc).unsqueeze(0))[0]
        spread = torch.linalg.solve_triangular(new_scale, scale, upper=False).square().sum(-1) - 1
        return (shift.square() + spread) / 2 + (_log_diagonal(new_scale) - _log_diagonal(scale))


class LowRankGaussian(Gaussian):
    """``u = μ + σ∘ε + Uξ``, with ``Δμ = v``, ``Δσ = v∘ε`` and ``ΔU = vξᵀ``.

    Those are the reparameterised gradient. They are also the projection under the Fisher matrix
    of the pair (ξ, u), which :meth:`natural_score` therefore uses for σ and ``U`` too.
    """

    _is_low_rank = True

    def step(self, draw: Draw, velocity: Tensor) -> Tensors:
        own, shared = LowRank(*self.frozen[1:]).split(draw.noise)
        return velocity, velocity * own, outer(shared, velocity).mT

    def _from_noise(self, params: Tensors, noise: Tensor) -> tuple[Tensor, Tensor]:
        covariance = LowRank(*params[1:])
        offset = covariance.colour(noise)
        return params[0] + offset, covariance.log_density(offset)

    def _latent_entropy(self) -> Tensor:
        return LowRank(*self.params[1:]).entropy()

    def log_prob(self, params: Tensors, latent: Tensor) -> Tensor:
        return LowRank(*params[1:]).log_density(latent - params[0])

    def latent_score(self, draw: Draw) -> Tensor:
        covariance = LowRank(*self.frozen[1:])
        return -covariance.solve(covariance.colour(draw.noise))

    def natural_score(self, draw: Draw) -> Tensors:
        scale, covariance = self.frozen[1], LowRank(*self.frozen[1:])
        own, shared = covariance.split(draw.noise)
        offset = covariance.colour(draw.noise)
        return offset, scale * (own.square() - 1) / 2, outer(scale * own, shared)

    def fisher_product(self, vectors: Tensors) -> Tensors:
        covariance = LowRank(*self.frozen[1:])
        return covariance.solve(vectors[0]), *covariance.fisher_product(*vectors[1:])

    def kl(self, params: Tensors) -> Tensor:
        return LowRank(*self.frozen[1:]).kl(params[0] - self.frozen[0], LowRank(*params[1:]))
