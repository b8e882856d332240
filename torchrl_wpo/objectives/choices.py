"""Q at every choice of a policy's categorical parts."""

from collections.abc import Callable
from typing import Any

import torch
from tensordict import NestedKey, TensorDictBase
from torch import Tensor

from torchrl_wpo.geometry.shapes import align
from torchrl_wpo.objectives.batch_weights import BatchWeights
from torchrl_wpo.objectives.families.categorical import CategoricalFamily
from torchrl_wpo.objectives.keys import overlap
from torchrl_wpo.objectives.policy import Actions, FactoredPolicy, Samples

_MOST_VARIANTS = 128
_CACHED_ROWS = 2048  # the critics' activations for this many stay in a CPU's cache


def gives_table(critic: Any, policy: FactoredPolicy) -> bool:
    """Return whether the critic of a discrete policy reads no action, and so gives every value."""
    if overlap(policy.parts, critic.in_keys):
        return False
    first, *others = policy.parts.values()
    if others or not isinstance(first, CategoricalFamily):
        raise ValueError(
            "A critic that reads no action serves only one categorical choice, whose class "
            f"overrides neither sample nor log_prob. Add {list(policy.parts)} to its in_keys."
        )
    return True


def look_up(prediction: Tensor, actions: Actions, policy: FactoredPolicy) -> Tensor:
    """Return a table's entries for ``actions`` or, if there are none, for each choice.

    ``prediction`` is ``[critics, 1, *states, choices, ...]``, and the result is
    ``[critics, samples, *states, features]``.
    """
    (family,) = policy.parts.values()
    states, given = family.probs.shape[:-1], prediction.shape[2:]
    if given[: len(states) + 1] != (*states, family.width):
        raise ValueError(
            "The critic reads no action, so it must give one value for each choice, with "
            f"shape {(*states, family.width)}. It gave {tuple(given)}."
        )
    table = prediction.reshape(len(prediction), *states, family.width, -1).movedim(-2, 1)
    if not actions and not family.is_sparse:
        return table
    index = family.index(*actions.values()) if actions else family.index(family.every_action())
    return table.gather(1, index[None, ..., None].expand(len(table), *index.shape, table.shape[-1]))


def as_stored(actions: Actions, policy: FactoredPolicy, batch: TensorDictBase) -> Actions:
    """Return ``actions``, with each discrete one in the type and shape of the batch's own."""
    converted = dict(actions)
    for key, action in actions.items():
        if policy.parts[key].discrete and (stored := batch.get(key, None)) is not None:
            action = action.to(stored.dtype)
            is_column = (*action.shape[1:], 1) == stored.shape
            converted[key] = action.unsqueeze(-1) if is_column else action
    return converted


class Choices:
    """One categorical part of a policy, whose choices are tried with the other parts held.

    A part may hold several choices that the critic reads together. They vary one at a time, and a
    *variant* is one way to set one of them. The other parts are held at ``samples``, which is empty
    if the critics give a table.

    Attributes:
        tries_all: whether every variant is tried. Where there are many, a random subset is.
        is_exact: whether the part is one choice and all are tried, so a mean over it is exact.
        inflation: the number of variants, over the number that are tried.
    """

    def __init__(self, policy: FactoredPolicy, samples: Samples, key: NestedKey) -> None:
        self._policy, self._samples, self._key = policy, samples, key
        self._family: CategoricalFamily = policy.parts[key]
        shape = self._family.probs.shape
        # These dimensions index separate cases. A table gives each agent its own values.
        self._ndim = policy.states.ndim if samples else len(shape) - 1
        self._size = shape[self._ndim :].numel()
        self.tries_all = not samples or self._size <= _MOST_VARIANTS
        self.is_exact = self.tries_all and self._size == shape[-1]
        self.inflation = 1.0 if self.tries_all else self._size / _MOST_VARIANTS

    def actions(self, variants: Tensor | None = None) -> Actions:
        """Return each sample with each numbered variant, or all: ``[variants × samples, ...]``."""
        if not self._samples:
            return {}
        latent = self._samples[self._key].latent
        classes, numbers = latent.shape[-1], torch.arange(self._size, device=latent.device)
        variants = numbers if variants is None else variants
        shape = (len(variants), *[1] * (self._ndim + 1), *latent.shape[self._ndim + 1 :])
        chosen = (variants.unsqueeze(-1) == numbers).reshape(shape)
        replaced = (variants.unsqueeze(-1) // classes == numbers // classes).reshape(shape)
        held = self._policy.actions(self._samples)
        actions = {key: x.expand(len(variants), *x.shape) for key, x in held.items()}
        actions[self._key] = self._family.action(torch.where(replaced, chosen, latent))
        return {key: action.flatten(0, 1) for key, action in actions.items()}

    def expectation(self, values: Tensor) -> Tensor:
        """Return the mean over one choice, ``[samples, *states]``, of Q at :meth:`actions`."""
        values = values.unflatten(0, (self._size, -1))
        probs = self._family.probs.reshape(*values.shape[2 : 2 + self._ndim], -1).movedim(-1, 0)
        probs = align(probs.unsqueeze(1), values)
        return torch.where(probs > 0, probs * values, 0.0).sum(0)

    def values(
        self, evaluate: Callable[[Actions], Tensor], base: Tensor, batch_weights: BatchWeights
    ) -> Tensor:
        """Return Q at each choice, averaged over the other parts, shaped like the probabilities.

        If only some are tried, the result is each one's gain over the samples' own Q, and 0 for
        the others. Times ``inflation``, that is unbiased and, unlike a score, holds no ``1/π``.

        Args:
            evaluate: gives Q, ``[samples, *states]``.
            base: Q at the samples, or the table if there are none.
            batch_weights: the weights of the states, by which agents share the credit.
        """
        if not self._samples:
            return base.movedim(0, -1)
        tried = torch.arange(self._size, device=base.device)
        if not self.tries_all:
            tried = torch.rand(self._size, device=base.device).topk(_MOST_VARIANTS).indices
        is_eager_on_cpu = base.is_cpu and not torch.compiler.is_compiling()
        groups = tried.split(max(_CACHED_ROWS // base.numel(), 1)) if is_eager_on_cpu else [tried]
        values = torch.cat([evaluate(self.actions(group)) for group in groups])
        values = values.unflatten(0, (-1, len(base))).mean(1)
        if not self.tries_all:
            gains = values - base.mean(0)
            values = gains.new_zeros(self._size, *gains.shape[1:]).index_copy(0, tried, gains)
        values, probs = batch_weights.credit(values).movedim(0, -1), self._family.probs
        if values.numel() == probs.numel():
            return values.reshape(probs.shape)
        # Each agent has its own row of values, of which its own choices are wanted.
        agents = values.shape[self._ndim : -1].numel()
        rows = values.reshape(*probs.shape[: self._ndim], agents, agents, -1)
        return rows.diagonal(dim1=-3, dim2=-2).mT.reshape(probs.shape)
