"""What the losses need from a policy family."""

import copy
from abc import ABC, abstractmethod
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from torchrl_wpo.geometry import transport
from torchrl_wpo.geometry.shapes import Tensors, at_least_float32, sum_to
from torchrl_wpo.geometry.squash import Squash


class Draw(NamedTuple):
    """Samples from before any squash, ``[samples, *states, ...]``, with no gradient."""

    latent: Tensor
    log_prob: Tensor
    noise: Any = None  # the standard normal noise from which a Gaussian made them
    paired: bool = False  # whether the second half mirrors the first
    path: Any = None  # latent and log_prob with their gradients, if the step is to follow those


class FisherOptions(NamedTuple):
    """How to treat a Fisher matrix that has no closed form.

    Attributes:
        samples: the draws in each state from which it is estimated.
        damping: added to that estimate.
        block_damping: if given, a Gaussian mixture takes its block matrix, with this damping.
        over_weights: whether WPO solves once over the weights, and not in each state.
    """

    samples: int
    damping: float = 0.0
    block_damping: float | None = None
    over_weights: bool = False


class Family(ABC):
    """The distributions of one part of the action, over a batch of states.

    Log-densities and divergences may keep trailing dimensions of independent coordinates.
    Methods that take ``ndim``, the number of state dimensions, sum over those.

    Attributes:
        params: the parameters φ, each ``[*states, ...]``, attached to the actor's graph.
        frozen: φ, detached.
        squash: the fixed map from latent samples to actions, if there is one.
        discrete: whether the action has no gradient, so that WPO can only reweight it.
        gaussian: whether it is a Gaussian, plain or squashed, whose first parameter is its mean.
        importance_sampled: whether ``follow`` keeps the samples, which then need weights.
        hides_weights: whether the distribution depends on weights other than through φ.
        at_edge: whether a concentration is too low for WPO's cross term, if the family has any.
        empty: the states in which a mask forbids every choice, if the family has a mask.
    """

    discrete = gaussian = hides_weights = False
    importance_sampled = True
    at_edge: Tensor | None = None
    empty: Tensor | None = None

    def __init__(self, params: Tensors, squash: Squash | None = None) -> None:
        self.params, self.frozen = params, tuple(param.detach() for param in params)
        self.squash = squash

    def at(self, params: Tensors) -> Self:
        """Return this family, with its log-probabilities and entropy as functions of ``params``."""
        twin = copy.copy(self)
        Family.__init__(twin, params, self.squash)
        return twin

    def over(self, shape: torch.Size) -> Self:
        """Return this family over states of ``shape``, which includes any dimensions of agents."""
        for param in self.params:
            if param.shape[: len(shape)] != shape:
                raise ValueError(
                    f"The batch has states of shape {tuple(shape)}, agents included, but a "
                    f"parameter of the actor's distribution has shape {tuple(param.shape)}. "
                    "Give the distribution its own parameters in every state."
                )
        return self

    def action_log_prob(self, latent: Tensor, log_prob: Tensor, ndim: int) -> Tensor:
        """Return the actions' log-density, ``[samples, *states]``, from that of their latents."""
        log_prob = sum_to(log_prob, ndim + 1)
        if self.squash is None:
            return log_prob
        return log_prob - sum_to(self.squash.log_slope(latent), ndim + 1)

    @abstractmethod
    def stored_log_prob(self, action: Tensor, ndim: int) -> Tensor:
        """Return the log-probability of one action in each state."""

    @abstractmethod
    def fresh_score(self) -> Tensors:
        """Return ``∇φ log π`` in each state, at an action that is drawn now."""

    @abstractmethod
    def fisher_product(self, vectors: Tensors) -> Tensors:
        """Return ``Fφ x`` in each state."""

    @abstractmethod
    def kl(self, params: Tensors) -> Tensor:
        """Return the KL divergence from this family, held constant, to the one with ``params``."""

    def entropy_draw(self, count: int) -> Draw | None:
        """Return samples from which to estimate the entropy, unless it has a closed form."""
        return None

    @abstractmethod
    def entropy(self, draw: Any, ndim: int) -> Tensor:
        """Return the entropy, given an :meth:`entropy_draw`, which may predate the last step."""


class ContinuousFamily(Family):
    """A family with a density: a latent distribution, then an optional fixed squash."""

    simplex = False  # whether the action's last dimension sums to 1

    @abstractmethod
    def draw(self, count: int, antithetic: bool = False) -> Draw:
        """Draw fresh samples, in ±ε pairs if asked and if the family allows."""

    @abstractmethod
    def log_prob(self, params: Tensors, latent: Tensor) -> Tensor:
        """Return the latent log-density, which is differentiable in both arguments."""

    @abstractmethod
    def step(self, draw: Draw, velocity: Tensor) -> Tensors:
        """Return ``Fφ⁻¹`` times the cross term, for each sample."""

    @abstractmethod
    def natural_score(self, draw: Draw) -> Tensors:
        """Return ``Fφ⁻¹ ∇φ log π``, for each sample."""

    def cross_term(self, draw: Draw, velocity: Tensor) -> Tensors:
        """Return ``∇φ∇ᵤ log π · v``, for each sample."""
        return transport.cross_term(self.log_prob, self.frozen, draw.latent, velocity)

    def score(self, draw: Draw) -> Tensors:
        """Return ``∇φ log π``, for each sample."""
        return transport.parameter_score(self.log_prob, self.frozen, draw.latent)

    def fresh_score(self) -> Tensors:
        return tuple(x[0] for x in self.score(self.draw(1)))

    def latent_score(self, draw: Draw) -> Tensor:
        """Return ``∇ᵤ`` of the latent log-density."""
        return transport.action_score(self.log_prob, self.frozen, draw.latent)

    def follow(self, draw: Draw) -> tuple[Tensor, Tensor]:
        """Carry another policy's draw over to this one. Return its samples and log-density."""
        return draw.latent, self.log_prob(self.params, draw.latent)

    def action(self, latent: Tensor) -> Tensor:
        return latent if self.squash is None else self.squash(latent)

    def action_log_prob_gradient(self, draw: Draw) -> Tensor:
        """Return ``∇ᵤ`` of the action's log-density."""
        score = self.latent_score(draw)
        return score if self.squash is None else score - self.squash.log_slope_gradient(draw.latent)

    def latent(self, action: Tensor) -> Tensor:
        return at_least_float32(action) if self.squash is None else self.squash.inverse(action)

    def stored_log_prob(self, action: Tensor, ndim: int) -> Tensor:
        latent = self.latent(action).unsqueeze(0)
        return self.action_log_prob(latent, self.log_prob(self.params, latent), ndim)[0]

    def entropy_draw(self, count: int) -> Draw | None:
        return self.draw(count)

    def entropy(self, draw: Any, ndim: int) -> Tensor:
        latent, log_prob = self.follow(draw)
        surprise = -self.action_log_prob(latent, log_prob, ndim)
        if self.importance_sampled:
            surprise = surprise * sum_to(log_prob - draw.log_prob, ndim + 1).exp()
        return surprise.mean(0)
