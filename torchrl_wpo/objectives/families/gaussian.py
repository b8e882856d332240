"""Gaussians, whose steps have closed forms."""

import math
from abc import abstractmethod

import torch
from torch import Tensor

from torchrl_wpo.geometry.cholesky import cholesky_step, lower_half, outer, whiten
from torchrl_wpo.geometry.low_rank import LowRank
from torchrl_wpo.geometry.shapes import Tensors, sum_to
from torchrl_wpo.modules.distributions import standard_log_prob
from torchrl_wpo.objectives.families.base import ContinuousFamily, Draw, standard_noise


class Gaussian(ContinuousFamily):
    """``u = μ + Lε``. The parameters are μ and ``L``."""

    gaussian, importance_sampled = True, False

    @abstractmethod
    def _log_diagonal(self, scale: Tensor) -> Tensor:
        """``log Lᵢᵢ``."""

    @abstractmethod
    def _colour(self, scale: Tensor, noise: Tensor) -> Tensor:
        """``Lε``."""

    @abstractmethod
    def _whiten(self, scale: Tensor, x: Tensor) -> Tensor:
        """``L⁻¹x``, for ``x`` with a leading dimension of samples."""

    @abstractmethod
    def _square_ratio(self, scale: Tensor, other: Tensor) -> Tensor:
        """The squared norm of each row of ``other⁻¹ scale``."""

    def _place(self, params: Tensors, noise: Tensor) -> tuple[Tensor, Tensor]:
        loc, scale = params
        return loc + self._colour(scale, noise), standard_log_prob(noise) - self._log_diagonal(
            scale
        )

    def log_prob(self, params: Tensors, latent: Tensor) -> Tensor:
        loc, scale = params
        if scale.ndim > self.params[1].ndim:  # one copy of the parameters for each sample
            noise = self._whiten(scale, (latent - loc).unsqueeze(0))[0]
        else:
            noise = self._whiten(scale, latent - loc)
        return standard_log_prob(noise) - self._log_diagonal(scale)

    def draw(self, count: int, antithetic: bool = False) -> Draw:
        noise = standard_noise(self.params[0], count, antithetic)
        return Draw(*self._place(self.frozen, noise), noise, antithetic)

    def follow(self, draw: Draw) -> tuple[Tensor, Tensor]:
        return self._place(self.params, _noise(draw))

    def entropy(self, draw: Draw | None, ndim: int) -> Tensor:
        if self.squash is not None:
            return super().entropy(draw, ndim)
        return sum_to(self._log_diagonal(self.params[1]) + math.log(2 * math.pi * math.e) / 2, ndim)

    def kl(self, params: Tensors) -> Tensor:
        (loc, scale), (new_loc, new_scale) = self.frozen, params
        shift = self._whiten(new_scale, (new_loc - loc).unsqueeze(0))[0]
        spread = self._square_ratio(scale, new_scale) - 1
        log_ratio = self._log_diagonal(new_scale) - self._log_diagonal(scale)
        return (shift.square() + spread) / 2 + log_ratio


def _noise(draw: Draw) -> Tensor:
    assert draw.noise is not None
    return draw.noise


class DiagonalGaussian(Gaussian):
    """``Δμ = v`` and ``Δσ = vε``."""

    def _log_diagonal(self, scale: Tensor) -> Tensor:
        return scale.log()

    def _colour(self, scale: Tensor, noise: Tensor) -> Tensor:
        return scale * noise

    def _whiten(self, scale: Tensor, x: Tensor) -> Tensor:
        return x / scale

    def _square_ratio(self, scale: Tensor, other: Tensor) -> Tensor:
        return (scale / other).square()

    def latent_score(self, draw: Draw) -> Tensor:
        return -_noise(draw) / self.frozen[1]

    def step(self, draw: Draw, velocity: Tensor) -> Tensors:
        return velocity, velocity * _noise(draw)

    def natural_score(self, draw: Draw) -> Tensors:
        scale, noise = self.frozen[1], _noise(draw)
        return scale * noise, scale * (noise.square() - 1) / 2

    def fisher_product(self, vectors: Tensors) -> Tensors:
        variance = self.frozen[1].square()
        return vectors[0] / variance, 2 * vectors[1] / variance


class FullGaussian(Gaussian):
    """``Δμ = v``, and ``ΔL`` solves a triangular Sylvester equation."""

    def _log_diagonal(self, scale: Tensor) -> Tensor:
        return scale.diagonal(dim1=-2, dim2=-1).log()

    def _colour(self, scale: Tensor, noise: Tensor) -> Tensor:
        return (scale * noise.unsqueeze(-2)).sum(-1)

    def _whiten(self, scale: Tensor, x: Tensor) -> Tensor:
        return whiten(scale, x)

    def _square_ratio(self, scale: Tensor, other: Tensor) -> Tensor:
        return torch.linalg.solve_triangular(other, scale, upper=False).square().sum(-1)

    def latent_score(self, draw: Draw) -> Tensor:
        return -whiten(self.frozen[1], _noise(draw), transpose=True)

    def step(self, draw: Draw, velocity: Tensor) -> Tensors:
        return velocity, cholesky_step(self.frozen[1], _noise(draw), velocity)

    def natural_score(self, draw: Draw) -> Tensors:
        scale, noise = self.frozen[1], _noise(draw)
        identity = torch.eye(noise.shape[-1], dtype=noise.dtype, device=noise.device)
        return self._colour(scale, noise), scale @ lower_half(outer(noise, noise) - identity)

    def fisher_product(self, vectors: Tensors) -> Tensors:
        scale = self.frozen[1]
        loc = whiten(scale, whiten(scale, vectors[0].unsqueeze(0)), transpose=True)[0]
        relative = torch.linalg.solve_triangular(scale, vectors[1].tril(), upper=False)
        factor = torch.linalg.solve_triangular(scale.mT, relative + relative.mT, upper=True)
        return loc, factor.tril()


class LowRankGaussian(ContinuousFamily):
    """``u = μ + σ∘ε + Uξ``, with ``Δμ = v``, ``Δσ = v∘ε`` and ``ΔU = vξᵀ``.

    Those are the reparameterised gradient. They are also the projection under the Fisher matrix
    of the pair (ξ, u), which :meth:`natural_score` therefore uses for σ and ``U`` too.
    """

    gaussian, importance_sampled = True, False

    def log_prob(self, params: Tensors, latent: Tensor) -> Tensor:
        return LowRank(*params[1:]).log_density(latent - params[0])

    def _place(self, loc: Tensor, covariance: LowRank, noise: Tensor) -> tuple[Tensor, Tensor]:
        offset = covariance.colour(noise)
        return loc + offset, covariance.log_density(offset)

    def draw(self, count: int, antithetic: bool = False) -> Draw:
        loc, scale, factor = self.frozen
        like = torch.cat([loc, factor[..., 0, :]], -1)
        noise = standard_noise(like, count, antithetic)
        return Draw(*self._place(loc, LowRank(scale, factor), noise), noise, antithetic)

    def follow(self, draw: Draw) -> tuple[Tensor, Tensor]:
        return self._place(self.params[0], LowRank(*self.params[1:]), _noise(draw))

    def latent_score(self, draw: Draw) -> Tensor:
        covariance = LowRank(*self.frozen[1:])
        return -covariance.solve(covariance.colour(_noise(draw)))

    def step(self, draw: Draw, velocity: Tensor) -> Tensors:
        own, shared = LowRank(*self.frozen[1:]).split(_noise(draw))
        return velocity, velocity * own, outer(shared, velocity).mT

    def natural_score(self, draw: Draw) -> Tensors:
        scale, covariance = self.frozen[1], LowRank(*self.frozen[1:])
        own, shared = covariance.split(_noise(draw))
        offset = covariance.colour(_noise(draw))
        return offset, scale * (own.square() - 1) / 2, outer(scale * own, shared)

    def fisher_product(self, vectors: Tensors) -> Tensors:
        covariance = LowRank(*self.frozen[1:])
        return covariance.solve(vectors[0]), *covariance.fisher_product(*vectors[1:])

    def kl(self, params: Tensors) -> Tensor:
        return LowRank(*self.frozen[1:]).kl(params[0] - self.frozen[0], LowRank(*params[1:]))

    def entropy(self, draw: Draw | None, ndim: int) -> Tensor:
        if self.squash is not None:
            return super().entropy(draw, ndim)
        return sum_to(LowRank(*self.params[1:]).entropy(), ndim)
