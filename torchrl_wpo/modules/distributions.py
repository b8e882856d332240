"""Distributions for the heads."""

import math
from collections.abc import Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch import distributions as D
from torch.distributions import Distribution, MultivariateNormal, constraints

from torchrl_wpo.geometry.low_rank import LowRank
from torchrl_wpo.geometry.squash import Squash

FORBIDDEN = -1e9
"""The logit of a choice that cannot be made. Unlike −∞, it gives no NaN in an entropy."""


def standard_log_prob(noise: Tensor) -> Tensor:
    """The standard normal log-density, elementwise."""
    return -0.5 * (noise.square() + math.log(2 * math.pi))


def with_gumbel_noise(logits: Tensor, sample_shape: Sequence[int]) -> Tensor:
    """Scores whose argmax is a categorical sample. ``torch.multinomial`` would sync the host."""
    uniform = torch.rand_like(logits.expand(*sample_shape, *logits.shape))
    return logits - (-uniform.log()).log()


class GaussianMixture(Distribution):
    """A mixture of diagonal Gaussians. It has no ``rsample``, and WPO needs none.

    Args:
        logits: ``[*batch, K]``.
        loc: ``[*batch, K, d]``.
        scale: ``[*batch, K, d]``.
    """

    arg_constraints: ClassVar[dict[str, Any]] = {}  # type: ignore[misc]
    support = constraints.real_vector

    def __init__(self, logits: Tensor, loc: Tensor, scale: Tensor) -> None:
        self.logits, self.loc, self.scale = logits, loc, scale
        super().__init__(logits.shape[:-1], loc.shape[-1:], validate_args=False)

    def _component(self, scores: Tensor) -> tuple[Tensor, Tensor]:
        """The mean and scale of the component with the highest score."""
        index = torch.arange(scores.shape[-1], device=scores.device)
        chosen = (scores.argmax(-1, keepdim=True) == index).unsqueeze(-1)
        return (self.loc * chosen).sum(-2), (self.scale * chosen).sum(-2)

    def sample_component(self, sample_shape: Sequence[int] = ()) -> tuple[Tensor, Tensor]:
        """Draw components, and return their means and scales."""
        return self._component(with_gumbel_noise(self.logits, sample_shape))

    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        loc, scale = self.sample_component(sample_shape)
        return (loc + scale * torch.randn_like(loc)).detach()

    def log_prob(self, value: Tensor) -> Tensor:
        noise = (value.unsqueeze(-2) - self.loc) / self.scale
        components = (standard_log_prob(noise) - self.scale.log()).sum(-1)
        return (components + self.logits.log_softmax(-1)).logsumexp(-1)

    @property
    def mean(self) -> Tensor:
        return (self.logits.softmax(-1).unsqueeze(-1) * self.loc).sum(-2)

    @property
    def deterministic_sample(self) -> Tensor:
        """The heaviest component's mean. The mixture's own may lie between two good actions."""
        return self._component(self.logits)[0]


class LowRankNormal(Distribution):
    """The Gaussian ``μ + σ∘ε + Uξ``, whose covariance is ``diag(σ²) + UUᵀ``.

    WPO moves σ and ``U`` along the reparameterised gradient, which needs no inverse. torch's
    ``LowRankMultivariateNormal`` takes the far costlier step with an estimated Fisher matrix.

    Args:
        loc: μ, ``[*batch, d]``.
        scale: σ, ``[*batch, d]``.
        factor: ``U``, ``[*batch, d, r]``.
    """

    arg_constraints: ClassVar[dict[str, Any]] = {}  # type: ignore[misc]
    support = constraints.real_vector
    has_rsample = True

    def __init__(self, loc: Tensor, scale: Tensor, factor: Tensor) -> None:
        self.loc, self.scale, self.factor = loc, scale, factor
        super().__init__(loc.shape[:-1], loc.shape[-1:], validate_args=False)

    def rsample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        size = sum(self.factor.shape[-2:])
        noise = self.loc.new_empty((*sample_shape, *self.batch_shape, size)).normal_()
        return self.loc + LowRank(self.scale, self.factor).colour(noise)

    def log_prob(self, value: Tensor) -> Tensor:
        return LowRank(self.scale, self.factor).log_density(value - self.loc)

    def entropy(self) -> Tensor:
        return LowRank(self.scale, self.factor).entropy()

    @property
    def mean(self) -> Tensor:
        return self.loc

    mode = deterministic_sample = mean

    @property
    def variance(self) -> Tensor:
        return self.scale.square() + self.factor.square().sum(-1)

    @property
    def covariance_matrix(self) -> Tensor:
        return self.scale.square().diag_embed() + self.factor @ self.factor.mT


def diagonal_normal(loc: Tensor, scale: Tensor) -> Distribution:
    return D.Independent(D.Normal(loc, scale, validate_args=False), 1, validate_args=False)


def diagonal_beta(concentration1: Tensor, concentration0: Tensor) -> Distribution:
    beta = D.Beta(concentration1, concentration0, validate_args=False)
    return D.Independent(beta, 1, validate_args=False)


def likeliest(distribution: Any) -> Tensor:
    """The action that a policy takes when it does not explore."""
    if isinstance(inner := getattr(distribution, "base_dist", distribution), D.Categorical):
        return inner.logits.argmax(-1)
    action = getattr(distribution, "deterministic_sample", None)
    return distribution.mode if action is None else action


class Squashed(Distribution):
    """``base_dist`` passed through tanh and scaled to ``[low, high]``."""

    arg_constraints: ClassVar[dict[str, Any]] = {}  # type: ignore[misc]
    support = constraints.real_vector

    def __init__(
        self, base_dist: Any, like: Tensor, low: Tensor | float, high: Tensor | float
    ) -> None:
        self.base_dist = base_dist
        self.squash = Squash(*(x.to(like) if isinstance(x, Tensor) else x for x in (low, high)))
        super().__init__(base_dist.batch_shape, base_dist.event_shape, validate_args=False)

    def _log_prob(self, latent: Tensor) -> Tensor:
        return self.base_dist.log_prob(latent) - self.squash.log_slope(latent).sum(-1)

    def log_prob(self, value: Tensor) -> Tensor:
        return self._log_prob(self.squash.inverse(value))

    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        return self.squash(self.base_dist.sample(sample_shape)).detach()

    def sample_and_log_prob(self, sample_shape: Sequence[int] = ()) -> tuple[Tensor, Tensor]:
        """A sample, scored before the squash, which stays accurate when tanh saturates."""
        latent = self.base_dist.sample(sample_shape)
        return self.squash(latent), self._log_prob(latent)


class SquashedGaussian(Squashed):
    """A squashed Gaussian, which can be reparameterised."""

    has_rsample = True

    def rsample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        return self.squash(self.base_dist.rsample(sample_shape))

    def rsample_and_log_prob(self, sample_shape: Sequence[int] = ()) -> tuple[Tensor, Tensor]:
        """A reparameterised sample, scored before the squash. ``SACLoss`` calls this."""
        latent = self.base_dist.rsample(sample_shape)
        return self.squash(latent), self._log_prob(latent)

    @property
    def deterministic_sample(self) -> Tensor:
        return self.squash(self.base_dist.mean)


class TanhDiagonalNormal(SquashedGaussian):
    """``TanhNormal`` on ``[-1, 1]``, without the checks that slow it and stop ``torch.export``."""

    def __init__(self, loc: Tensor, scale: Tensor) -> None:
        super().__init__(diagonal_normal(loc, scale), loc, -1.0, 1.0)


def _bounded(loc: Tensor, tanh_loc: bool, upscale: Tensor | float) -> Tensor:
    return (loc / upscale).tanh() * upscale if tanh_loc else loc


class TanhMultivariateNormal(SquashedGaussian):
    """A full-covariance Gaussian squashed onto ``[low, high]``, for :class:`CholeskyHead`.

    Args:
        loc: ``[*batch, d]``.
        scale_tril: ``[*batch, d, d]``, lower triangular with a positive diagonal.
        low: the lower bound, a number or ``[d]``.
        high: the upper bound.

    Keyword Args:
        tanh_loc: hold ``loc`` softly within ``±upscale``, as ``TanhNormal`` does.
        upscale: that limit.
        safe_tanh: taken so that ``TanhNormal``'s call works. The inverse is always safe.
    """

    def __init__(
        self,
        loc: Tensor,
        scale_tril: Tensor,
        low: Tensor | float = -1.0,
        high: Tensor | float = 1.0,
        *,
        tanh_loc: bool = False,
        upscale: Tensor | float = 5.0,
        safe_tanh: bool = True,
    ) -> None:
        loc = _bounded(loc, tanh_loc, upscale)
        base = MultivariateNormal(loc, scale_tril=scale_tril, validate_args=False)
        super().__init__(base, loc, low, high)


class TanhLowRankNormal(SquashedGaussian):
    """A :class:`LowRankNormal` squashed onto ``[low, high]``, for :class:`LowRankHead`.

    Its keywords are those of :class:`TanhMultivariateNormal`.
    """

    def __init__(
        self,
        loc: Tensor,
        scale: Tensor,
        factor: Tensor,
        low: Tensor | float = -1.0,
        high: Tensor | float = 1.0,
        *,
        tanh_loc: bool = False,
        upscale: Tensor | float = 5.0,
        safe_tanh: bool = True,
    ) -> None:
        loc = _bounded(loc, tanh_loc, upscale)
        super().__init__(LowRankNormal(loc, scale, factor), loc, low, high)


class TanhGaussianMixture(Squashed):
    """A :class:`GaussianMixture` squashed onto ``[low, high]``, for :class:`MixtureHead`.

    Its keywords are those of :class:`TanhMultivariateNormal`.
    """

    def __init__(
        self,
        logits: Tensor,
        loc: Tensor,
        scale: Tensor,
        low: Tensor | float = -1.0,
        high: Tensor | float = 1.0,
        *,
        tanh_loc: bool = False,
        upscale: Tensor | float = 5.0,
        safe_tanh: bool = True,
    ) -> None:
        loc = _bounded(loc, tanh_loc, upscale)
        super().__init__(GaussianMixture(logits, loc, scale), loc, low, high)

    @property
    def deterministic_sample(self) -> Tensor:
        return self.squash(self.base_dist.deterministic_sample)
