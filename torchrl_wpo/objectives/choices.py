"""Q at every choice of a policy's categorical parts."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from torchrl_wpo.geometry.shapes import align
from torchrl_wpo.objectives.critics import Actions
from torchrl_wpo.objectives.families.categorical import CategoricalFamily
from torchrl_wpo.objectives.policy import Draws, Policy

_MOST_VARIANTS = 128


class Choices(NamedTuple):
    """One categorical part of a policy, whose choices are tried with the other parts held.

    Attributes:
        policy: the policy.
        draws: its samples, at which the other parts are held.
        part: the categorical part's position.
        ndim: the number of that part's dimensions that index separate cases. Later ones, up to
            the last, index choices that the critic reads together, and which vary one at a time.
        is_free: whether one call of the critic gives every choice's value.
    """

    policy: Policy
    draws: Draws
    part: int
    ndim: int
    is_free: bool

    @property
    def family(self) -> CategoricalFamily:
        return self.policy.families[self.part]

    @property
    def size(self) -> int:
        """The number of ways to set one of the choices."""
        return self.family.probs.shape[self.ndim :].numel()

    @property
    def is_single(self) -> bool:
        """Whether the part is one choice."""
        return self.size == self.family.probs.shape[-1]

    @property
    def is_few(self) -> bool:
        return self.is_free or self.size <= _MOST_VARIANTS

    @property
    def inflation(self) -> float:
        """The number of variants, over the number that are tried."""
        return 1.0 if self.is_few else self.size / _MOST_VARIANTS

    def actions(self, variants: Tensor | None = None) -> Actions:
        """Each sample with each of the numbered ``variants``, or all: ``[variants × S, ...]``."""
        latent = self.draws[self.part].latent
        classes, numbers = latent.shape[-1], torch.arange(self.size, device=latent.device)
        variants = numbers if variants is None else variants
        shape = (len(variants), *[1] * (self.ndim + 1), *latent.shape[self.ndim + 1 :])
        chosen = (variants.unsqueeze(-1) == numbers).reshape(shape)
        replaced = (variants.unsqueeze(-1) // classes == numbers // classes).reshape(shape)
        actions = {
            key: action.expand(len(variants), *action.shape)
            for key, action in self.policy.actions(self.draws).items()
        }
        key = self.policy.parts[self.part].key
        actions[key] = self.family.action(torch.where(replaced, chosen, latent))
        return {key: action.flatten(0, 1) for key, action in actions.items()}

    def expectation(self, values: Tensor) -> Tensor:
        """The mean under a single choice, ``[S, *states]``, of the values of :meth:`actions`."""
        values = values.unflatten(0, (self.size, -1))
        probs = self.family.probs.reshape(*values.shape[2 : 2 + self.ndim], -1).movedim(-1, 0)
        probs = align(probs.unsqueeze(1), values)
        return torch.where(probs > 0, probs * values, 0.0).sum(0)

    def values(
        self,
        evaluate: Callable[[Actions], Tensor],
        credit: Callable[[Tensor], Tensor],
        base: Tensor,
    ) -> Tensor:
        """Q at each choice, averaged over the other parts, and shaped like the probabilities.

        Where there are many, a random subset is tried. The result is then each one's gain over
        the samples' own Q, and 0 for the others. Times :attr:`inflation`, that is unbiased and,
        unlike a sampled score, holds no ``1/π``.

        Args:
            evaluate: gives Q, ``[samples, *states]``.
            credit: turns such values into what each agent's own action is judged by.
            base: Q at the samples.
        """
        tried = None
        if not self.is_few:
            tried = torch.rand(self.size, device=base.device).topk(_MOST_VARIANTS).indices
        values = evaluate(self.actions(tried)).unflatten(0, (-1, len(base))).mean(1)
        if tried is not None:
            gains = values - base.mean(0)
            values = gains.new_zeros(self.size, *gains.shape[1:]).index_copy(0, tried, gains)
        values, probs = credit(values).movedim(0, -1), self.family.probs
        if values.numel() == probs.numel():
            return values.reshape(probs.shape)
        # Each agent has its own row of values, of which its own choices are wanted.
        agents = values.shape[self.ndim : -1].numel()
        rows = values.reshape(*probs.shape[: self.ndim], agents, agents, -1)
        return rows.diagonal(dim1=-3, dim2=-2).mT.reshape(probs.shape)
