"""What the losses need from a policy family."""

import copy
from abc import ABC, abstractmethod
from typing import NamedTuple, Self

import torch
from torch import Tensor

from torchrl_wpo.geometry import cross_term as derivatives
from torchrl_wpo.geometry.shapes import Tensors, at_least_float32, sum_to
from torchrl_wpo.geometry.squash import Squash


class Draw(NamedTuple):
    """Samples from before the squash, ``[samples, *states, ...]``, with no gradient."""

    latent: Tensor
    log_prob: Tensor
    noise: Tensor | None = None
    paired: bool = False
    """Whether the second half mirrors the first."""
    path: tuple[Tensor, Tensor] | None = None
    """The samples and their log-density with their gradients, if the step is to follow those."""


def standard_noise(like: Tensor, count: int, antithetic: bool) -> Tensor:
    """``count`` standard normal tensors shaped like ``like``, in ±ε pairs if asked."""
    shape = (count // 2 if antithetic else count, *like.shape)
    noise = torch.randn(shape, dtype=like.dtype, device=like.device)
    return torch.cat([noise, -noise]) if antithetic else noise


class Family(ABC):
    """The distributions over a batch of states, for one action key.

    Log-densities and divergences may keep trailing dimensions of independent coordinates.
    Methods that take ``ndim``, the number of state dimensions, sum over those.

    Attributes:
        params: the parameters φ, each ``[*states, ...]``, attached to the actor's graph.
    """

    params: Tensors
    discrete = False
    """Whether the action has no gradient, so that WPO can only reweight it."""
    gaussian = False
    """Whether it is a Gaussian, plain or squashed, whose first parameter is its mean."""
    importance_sampled = True
    """Whether ``follow`` keeps the samples, which then need importance weights."""
    hides_weights = False
    """Whether the distribution depends on weights other than through :attr:`params`."""
    at_edge: Tensor | None = None
    """Whether a concentration is too low for WPO's cross term, if the family has any."""

    @property
    def frozen(self) -> Tensors:
        return tuple(p.detach() for p in self.params)

    def at(self, params: Tensors) -> Self:
        """This policy, with its log-probabilities and entropy as functions of ``params``."""
        twin = copy.copy(self)
        twin.params = params
        return twin

    def over(self, shape: torch.Size) -> Self:
        """This policy, once the shape of the states is known, agents included."""
        for param in self.params:
            if param.shape[: len(shape)] != shape:
                raise ValueError(
                    f"The batch has states of shape {tuple(shape)}, agents included, but a "
                    f"parameter of the actor's distribution has shape {tuple(param.shape)}. "
                    "Give the distribution its own parameters in every state."
                )
        return self

    @abstractmethod
    def stored_log_prob(self, action: Tensor, ndim: int) -> Tensor:
        """The log-probability of one action in each state."""

    @abstractmethod
    def fisher_product(self, vectors: Tensors) -> Tensors:
        """``Fφ x`` in each state."""

    @abstractmethod
    def kl(self, params: Tensors) -> Tensor:
        """The KL divergence from this policy, held constant, to the one with ``params``."""

    def entropy_draw(self, count: int) -> Draw | None:
        """The samples from which :meth:`entropy` is estimated, if it has no closed form."""
        return None

    @abstractmethod
    def entropy(self, draw: Draw | None, ndim: int) -> Tensor:
        """The entropy. ``draw`` may come from this policy before its weights moved."""


class SampledFamily(Family):
    """A family from which WPO can draw actions."""

    @abstractmethod
    def draw(self, count: int, antithetic: bool = False) -> Draw:
        """Fresh samples, in ±ε pairs where the family allows."""

    @abstractmethod
    def follow(self, draw: Draw) -> tuple[Tensor, Tensor]:
        """Carry another policy's draw over to this one: its samples and their log-probability."""

    @abstractmethod
    def score(self, draw: Draw) -> Tensors:
        """``∇φ log π``, for each sample."""

    @abstractmethod
    def natural_score(self, draw: Draw) -> Tensors:
        """``Fφ⁻¹ ∇φ log π``, for each sample."""

    def action(self, latent: Tensor) -> Tensor:
        """The actions that a draw's samples stand for."""
        return latent

    def action_log_prob(self, latent: Tensor, log_prob: Tensor, ndim: int) -> Tensor:
        """The log-probability of those actions, ``[samples, *states]``, from the draw's own."""
        return sum_to(log_prob, ndim + 1)


class ContinuousFamily(SampledFamily):
    """A family with a density: a latent distribution, then an optional fixed squash."""

    squash: Squash | None
    simplex = False
    """Whether the action's last dimension sums to 1."""

    def __init__(self, params: Tensors, squash: Squash | None) -> None:
        self.params = params
        self.squash = squash

    @abstractmethod
    def log_prob(self, params: Tensors, latent: Tensor) -> Tensor:
        """The latent log-density, differentiable in both arguments."""

    @abstractmethod
    def step(self, draw: Draw, velocity: Tensor) -> Tensors:
        """``Fφ⁻¹`` times the cross term, for each sample."""

    def cross_term(self, draw: Draw, velocity: Tensor) -> Tensors:
        return derivatives.cross_term(self.log_prob, self.frozen, draw.latent, velocity)

    def score(self, draw: Draw) -> Tensors:
        return derivatives.parameter_score(self.log_prob, self.frozen, draw.latent)

    def latent_score(self, draw: Draw) -> Tensor:
        """``∇ᵤ`` of the latent log-density."""
        return derivatives.action_score(self.log_prob, self.frozen, draw.latent)

    def follow(self, draw: Draw) -> tuple[Tensor, Tensor]:
        return draw.latent, self.log_prob(self.params, draw.latent)

    def action(self, latent: Tensor) -> Tensor:
        return latent if self.squash is None else self.squash(latent)

    def action_log_prob(self, latent: Tensor, log_prob: Tensor, ndim: int) -> Tensor:
        log_prob = sum_to(log_prob, ndim + 1)
        if self.squash is None:
            return log_prob
        return log_prob - sum_to(self.squash.log_slope(latent), ndim + 1)

    def action_log_prob_gradient(self, draw: Draw) -> Tensor:
        """``∇ᵤ`` of the action's log-density."""
        score = self.latent_score(draw)
        return score if self.squash is None else score - self.squash.log_slope_gradient(draw.latent)

    def latent(self, action: Tensor) -> Tensor:
        """The latent sample of a stored action."""
        return at_least_float32(action) if self.squash is None else self.squash.inverse(action)

    def stored_log_prob(self, action: Tensor, ndim: int) -> Tensor:
        latent = self.latent(action).unsqueeze(0)
        return self.action_log_prob(latent, self.log_prob(self.params, latent), ndim)[0]

    def entropy_draw(self, count: int) -> Draw | None:
        return self.draw(count)

    def entropy(self, draw: Draw | None, ndim: int) -> Tensor:
        assert draw is not None
        latent, log_prob = self.follow(draw)
        surprise = -self.action_log_prob(latent, log_prob, ndim)
        if self.importance_sampled:
            surprise = surprise * sum_to(log_prob - draw.log_prob, ndim + 1).exp()
        return surprise.mean(0)
