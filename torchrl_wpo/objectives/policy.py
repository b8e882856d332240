"""A policy over a batch of states, as a tuple of independent parts."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from tensordict import NestedKey, TensorDictBase
from torch import Tensor

from torchrl_wpo._torch.autodiff import may_read
from torchrl_wpo.geometry.shapes import Tensors, sum_to, total
from torchrl_wpo.objectives.families.base import Draw
from torchrl_wpo.objectives.families.categorical import CategoricalFamily

Draws = tuple[Draw, ...]
"""One draw for each part."""
NO_DRAWS: Any = (None,)
"""The draws of one categorical choice whose every value is known, so that nothing is sampled."""


class Part(NamedTuple):
    """The distribution of the action that is stored under one key."""

    key: NestedKey
    family: Any


class Policy:
    """The product of its parts' distributions. Its parameters φ are theirs, in order.

    Args:
        parts: the parts.
        ndim: the number of dimensions that index states, agents included. Log-probabilities,
            entropies and divergences are summed over all later dimensions, and over the parts.
    """

    def __init__(self, parts: Sequence[Part], ndim: int) -> None:
        self.parts, self.ndim = tuple(parts), ndim
        self.families = tuple(part.family for part in parts)

    @property
    def params(self) -> Tensors:
        return tuple(param for family in self.families for param in family.params)

    @property
    def frozen(self) -> Tensors:
        return tuple(param.detach() for param in self.params)

    def _by_part(self, tensors: Tensors) -> Iterator[tuple[Any, Tensors]]:
        """Each family, with its share of tensors that are laid out like φ."""
        start = 0
        for family in self.families:
            yield family, tensors[start : start + len(family.params)]
            start += len(family.params)

    def _with(self, families: Sequence[Any], ndim: int) -> "Policy":
        return Policy([Part(p.key, f) for p, f in zip(self.parts, families, strict=True)], ndim)

    def at(self, params: Tensors) -> "Policy":
        """This policy, with its log-probabilities and entropy as functions of ``params``."""
        return self._with([family.at(own) for family, own in self._by_part(params)], self.ndim)

    def over(self, shape: torch.Size) -> "Policy":
        """This policy, once the shape of the states is known, agents included."""
        return self._with([family.over(shape) for family in self.families], len(shape))

    def _with_draws(self, draws: Sequence[Any]) -> Iterator[tuple[Any, Any]]:
        """Each family, with its own draw."""
        return zip(self.families, draws, strict=True)

    def draw(self, count: int, antithetic: bool = False) -> Draws:
        return tuple(family.draw(count, antithetic) for family in self.families)

    def follow(self, draws: Draws) -> Draws:
        """Another policy's draws, carried over to this one, with gradients in its parameters."""
        return tuple(Draw(*family.follow(draw)) for family, draw in self._with_draws(draws))

    def actions(self, draws: Draws) -> dict[NestedKey, Tensor]:
        """The drawn actions by their keys, each ``[samples, *states, ...]``."""
        pairs = zip(self.parts, draws, strict=True)
        return {part.key: part.family.action(draw.latent) for part, draw in pairs}

    def log_probs(self, draws: Draws) -> list[Tensor]:
        """The log-probability of each part's drawn actions, ``[samples, *states]``."""
        pairs = self._with_draws(draws)
        return [f.action_log_prob(d.latent, d.log_prob, self.ndim) for f, d in pairs]

    def mean_log_probs(self, draws: Draws) -> list[Tensor]:
        """Their means over the samples. That of a categorical part is exact."""
        return [
            -family.entropy(None, self.ndim).detach()
            if isinstance(family, CategoricalFamily)
            else family.action_log_prob(draw.latent, draw.log_prob, self.ndim).mean(0)
            for family, draw in self._with_draws(draws)
        ]

    def check_masks(self, counted: Callable[[], Tensor]) -> Tensor | float:
        """Refuse a mask that forbids every choice, in a state where ``counted()`` is true.

        A compiled or captured graph cannot raise. There this gives NaN, to add to a loss.
        """
        fault: Any = 0.0
        for key, family in self.parts:
            if getattr(family, "empty", None) is not None:
                if may_read(family.empty) and not family.empty.any():
                    continue
                found = ((sum_to(family.empty, self.ndim) > 0) & counted()).any()
                if may_read(found) and found:
                    raise ValueError(f"The mask of {key!r} forbids every choice in some state.")
                fault = fault + torch.where(found, torch.nan, 0.0)
        return fault

    def check_edges(self) -> Tensor | float:
        """NaN, to add to a loss, if a graph that cannot branch met too low a concentration."""
        flags = [family.at_edge for family in self.families if family.at_edge is not None]
        return torch.where(torch.stack(flags).any(), torch.nan, 0.0) if flags else 0.0

    def stored_log_prob(self, batch: TensorDictBase) -> Tensor:
        """The log-probability of the batch's actions."""
        return total([f.stored_log_prob(batch.get(key), self.ndim) for key, f in self.parts])

    def fisher_product(self, vectors: Tensors) -> Tensors:
        """``Fφ x`` in each state. The parts are independent, so ``Fφ`` is block-diagonal."""
        return tuple(x for f, own in self._by_part(vectors) for x in f.fisher_product(own))

    def kl(self, params: Tensors) -> Tensor:
        """The KL divergence from this policy, held constant, to the one with ``params``."""
        return total([sum_to(family.kl(own), self.ndim) for family, own in self._by_part(params)])

    def entropy_draws(self, count: int) -> tuple[Draw | None, ...]:
        return tuple(family.entropy_draw(count) for family in self.families)

    def entropies(self, draws: Sequence[Draw | None]) -> list[Tensor]:
        """Each part's entropy."""
        return [family.entropy(draw, self.ndim) for family, draw in self._with_draws(draws)]
