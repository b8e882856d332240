"""Policies that choose among a few actions."""

from typing import Any

import torch
from torch import Tensor

from torchrl_wpo.geometry.fisher import categorical_product
from torchrl_wpo.geometry.shapes import Tensors, sum_to
from torchrl_wpo.modules.distributions import with_gumbel_noise
from torchrl_wpo.objectives.families.base import Draw, Family
from torchrl_wpo.objectives.keys import require_shape

# People write a mask as −1e8 or less, which no trained logit reaches.
_FORBIDDEN_BELOW = -1e7
_LEAST_LOG_PROB = -100.0  # a smaller probability is 0 in float32


class CategoricalFamily(Family):
    """One or more independent choices among a few actions. φ is the log-probabilities.

    Args:
        logits: ``[*states, ..., choices]``.
        choices: the action that each logit stands for, if not its own index.
        width: the number of actions, if ``choices`` lists only some of them.
        one_hot: whether an action is a one-hot, and not an index.
        mask: which logits are allowed, if the distribution says so.
        dtype: the type of the distribution's own samples.

    Attributes:
        probs: the probabilities, with no gradient.
        is_sparse: whether the logits stand for only some of the actions.
    """

    discrete = True

    def __init__(
        self,
        logits: Tensor,
        choices: Tensor | None = None,
        width: int | None = None,
        mask: Tensor | None = None,
        one_hot: bool = False,
        dtype: torch.dtype = torch.int64,
    ) -> None:
        self.width, self._one_hot = width or logits.shape[-1], one_hot
        self.is_sparse, self._dtype = choices is not None, dtype
        if choices is None:
            choices = torch.arange(logits.shape[-1], device=logits.device)
        if mask is not None:  # an episode's last state may forbid every choice: make it uniform
            self.empty = ~mask.expand_as(logits).any(-1)
            logits = torch.where(self.empty.unsqueeze(-1), 0.0, logits)
        # Masked actions have logits of −∞, which would make 0·∞ in the sums below.
        super().__init__((logits.clamp_min(torch.finfo(logits.dtype).min / 4).log_softmax(-1),))
        self.probs, self._choices, self._mask = self.frozen[0].exp(), choices, mask

    def fitness(self, values: Tensor, alpha: Tensor) -> Tensor:
        """Return ``f = Q − α log π`` at every choice, given Q there, and 0 at forbidden ones."""
        fitness = values - alpha * self.frozen[0].clamp_min(_LEAST_LOG_PROB)
        return torch.where(self.allowed(), fitness, 0.0)

    def natural_step(self, fitness: Tensor) -> Tensor:
        """Return the natural gradient of ``E[f]`` in φ, which is ``f`` less its plain mean.

        It sums to 0, so it reaches the actor's logits unchanged, and it is 0 at forbidden choices.
        """
        allowed = self.allowed()
        mean = fitness.sum(-1, keepdim=True) / allowed.sum(-1, keepdim=True)
        return torch.where(allowed, fitness - mean, 0.0)

    def allowed(self) -> Tensor:
        """Return which choices the policy could ever make."""
        allowed = ~(self.frozen[0] < _FORBIDDEN_BELOW)
        if self._mask is None or self.empty is None:
            return allowed
        return allowed & (self._mask | self.empty.unsqueeze(-1))

    def index(self, actions: Tensor) -> Tensor:
        """Return the numbers of ``actions``, which have a first dimension of samples."""
        states = self.probs.shape[:-1]
        if self._one_hot:
            require_shape("action", actions[0], (*states, self.width))
            return actions.float().argmax(-1)
        if actions.shape[1:] != (*states, 1):
            require_shape("action", actions[0], states)
        return actions.long().reshape(len(actions), *states)

    def best(self, values: Tensor) -> Tensor:
        """Return the highest of the allowed choices' ``values``."""
        return torch.where(self.allowed(), values, -torch.inf).amax(-1, keepdim=True)

    def note_empty(self, given: Tensor) -> None:
        """Find the states in which the actor's own logits forbid every choice."""
        if given.shape == self.probs.shape and self.empty is None:
            self.empty = (given < _FORBIDDEN_BELOW).all(-1)

    def indicator(self, action: Tensor) -> Tensor:
        """Return which of the logits each action is, as booleans."""
        if self._one_hot:
            action = action.float().argmax(-1)
        elif action.ndim == self.probs.ndim:
            action = action.squeeze(-1)
        require_shape("action", action, self.probs.shape[:-1])
        match = action.unsqueeze(-1) == self._choices
        # A list of choices may be padded with the index of a real action.
        return match & (match.cumsum(-1) == 1) if self.is_sparse else match

    def draw(self, count: int, antithetic: bool = False) -> Draw:
        """Draw samples that are indicators, as :meth:`indicator` gives them."""
        log_probs = self.frozen[0]
        index = with_gumbel_noise(log_probs, [count]).argmax(-1, keepdim=True)
        chosen = index == torch.arange(log_probs.shape[-1], device=index.device)
        return Draw(chosen, torch.where(chosen, log_probs, 0.0).sum(-1))

    def fresh_score(self) -> Tensors:
        return (self.draw(1).latent[0].to(self.probs.dtype) - self.probs,)

    def action(self, latent: Tensor) -> Tensor:
        index = (latent * self._choices).sum(-1).clamp(0, self.width - 1)  # padding is no index
        if self._one_hot:
            index = index.unsqueeze(-1) == torch.arange(self.width, device=index.device)
        return index.to(self._dtype)

    def follow(self, draw: Draw) -> tuple[Tensor, Tensor]:
        return draw.latent, torch.where(draw.latent, self.params[0], 0.0).sum(-1)

    def every_action(self) -> Tensor:
        """Return each choice as an action in every state, ``[choices, *states, ...]``."""
        count = self.probs.shape[-1]
        chosen = torch.eye(count, dtype=torch.bool, device=self.probs.device)
        return self.action(chosen.expand(*self.probs.shape, count).movedim(-2, 0))

    def stored_log_prob(self, action: Tensor, ndim: int) -> Tensor:
        return sum_to(torch.where(self.indicator(action), self.params[0], 0.0), ndim)

    def fisher_product(self, vectors: Tensors) -> Tensors:
        return (categorical_product(self.probs, vectors[0]),)

    def kl(self, params: Tensors) -> Tensor:
        return self.probs * (self.frozen[0] - params[0])

    def entropy(self, draw: Any, ndim: int) -> Tensor:
        log_probs = self.params[0]
        return -sum_to(log_probs.exp() * torch.where(self.probs > 0, log_probs, 0.0), ndim)


class BernoulliFamily(CategoricalFamily):
    """Choices between 0 and 1. The logit of 0 is fixed, so that of 1 takes the whole step."""

    def __init__(self, logits: Tensor) -> None:
        # A logit of +∞ is a certain 1, which is the same as a forbidden 0.
        pair = torch.stack([torch.zeros_like(logits), logits.clamp_max(-2 * _FORBIDDEN_BELOW)], -1)
        super().__init__(pair, dtype=logits.dtype)

    def natural_step(self, fitness: Tensor) -> Tensor:
        return 2 * super().natural_step(fitness)
