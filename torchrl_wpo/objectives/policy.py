"""A policy over a batch of states, as a product of independent parts."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from tensordict import NestedKey, TensorDictBase
from torch import Tensor

from torchrl_wpo._torch.autodiff import may_read
from torchrl_wpo.geometry.shapes import Tensors, sum_to, total
from torchrl_wpo.objectives.families.base import Draw
from torchrl_wpo.objectives.families.categorical import CategoricalFamily

Samples = dict[NestedKey, Draw]
"""Each part's draw. It is empty for one categorical choice whose every value the critics give."""
Actions = dict[NestedKey, Tensor]
"""Actions by their keys, each ``[samples, *states, ...]``."""


class FactoredPolicy:
    """The product of the distributions of an action's parts. Most policies have one part.

    Attributes:
        parts: each part's ``Family``, under the key of its action.
        states: a copy of the batch, with whatever the actor wrote to it.
        ndim: the number of dimensions that index states, agents included. Log-probabilities,
            entropies and divergences are summed over all later dimensions.
        params: the parameters φ of all the parts in order, attached to the actor's graph.
    """

    def __init__(self, parts: dict[NestedKey, Any], states: TensorDictBase, ndim: int) -> None:
        self.parts, self.states, self.ndim = parts, states, ndim
        self.params = tuple(param for family in parts.values() for param in family.params)
        self.has_discrete = any(family.discrete for family in parts.values())

    @property
    def frozen(self) -> Tensors:
        return tuple(param.detach() for param in self.params)

    def _split(self, tensors: Tensors) -> Iterator[tuple[NestedKey, Any, Tensors]]:
        """Yield each part's key and family, with its share of tensors that are laid out like φ."""
        start = 0
        for key, family in self.parts.items():
            yield key, family, tensors[start : start + len(family.params)]
            start += len(family.params)

    def at(self, params: Tensors) -> "FactoredPolicy":
        """Return this policy, with its log-probabilities and entropy as functions of ``params``."""
        parts = {key: family.at(own) for key, family, own in self._split(params)}
        return FactoredPolicy(parts, self.states, self.ndim)

    def over(self, shape: torch.Size) -> "FactoredPolicy":
        """Return this policy over states of ``shape``, which includes any dimensions of agents."""
        parts = {key: family.over(shape) for key, family in self.parts.items()}
        return FactoredPolicy(parts, self.states, len(shape))

    def draw(self, count: int, antithetic: bool = False) -> Samples:
        """Draw ``count`` samples in each state, with no gradient."""
        samples = {key: family.draw(count, antithetic) for key, family in self.parts.items()}
        # Only its samples may show that a custom class is discrete.
        self.has_discrete = any(family.discrete for family in self.parts.values())
        return samples

    def follow(self, samples: Samples) -> Samples:
        """Carry another policy's samples over to this one, with gradients in its parameters."""
        return {key: Draw(*self.parts[key].follow(draw)) for key, draw in samples.items()}

    def actions(self, samples: Samples) -> Actions:
        return {key: self.parts[key].action(draw.latent) for key, draw in samples.items()}

    def log_probs(self, samples: Samples) -> dict[NestedKey, Tensor]:
        """Return the log-probability of each part's sampled actions, ``[samples, *states]``."""
        return {
            key: self.parts[key].action_log_prob(draw.latent, draw.log_prob, self.ndim)
            for key, draw in samples.items()
        }

    def mean_log_probs(self, samples: Samples) -> dict[NestedKey, Tensor]:
        """Return each part's ``E[log π]``, ``[*states]``. That of a categorical part is exact."""
        means = {}
        for key, family in self.parts.items():
            if isinstance(family, CategoricalFamily):
                means[key] = -family.entropy(None, self.ndim).detach()
            else:
                draw = samples[key]
                means[key] = family.action_log_prob(draw.latent, draw.log_prob, self.ndim).mean(0)
        return means

    def stored_log_prob(self, batch: TensorDictBase) -> Tensor:
        """Return the log-probability of the batch's own actions, ``[*states]``."""
        parts = self.parts.items()
        return total([family.stored_log_prob(batch.get(key), self.ndim) for key, family in parts])

    def fresh_scores(self) -> Tensors:
        return tuple(x for family in self.parts.values() for x in family.fresh_score())

    def fisher_product(self, vectors: Tensors) -> Tensors:
        """Return ``Fφ x`` in each state. The parts are independent, so ``Fφ`` is block-diagonal."""
        blocks = [family.fisher_product(own) for _, family, own in self._split(vectors)]
        return tuple(x for block in blocks for x in block)

    def kl(self, params: Tensors) -> Tensor:
        """Return the KL divergence from this policy, held constant, to the one with ``params``."""
        return total([sum_to(family.kl(own), self.ndim) for _, family, own in self._split(params)])

    def check_masks(self, counted: Callable[[], Tensor]) -> Tensor | float:
        """Refuse a mask that forbids every choice, in a state where ``counted()`` is true.

        A compiled or captured graph cannot raise. So this returns a number to add to a loss,
        which is NaN there for such a mask, and otherwise 0.
        """
        fault: Any = 0.0
        for key, family in self.parts.items():
            if family.empty is None or (may_read(family.empty) and not family.empty.any()):
                continue
            found = ((sum_to(family.empty, self.ndim) > 0) & counted()).any()
            if may_read(found) and found:
                raise ValueError(f"The mask of {key!r} forbids every choice in some state.")
            fault = fault + torch.where(found, torch.nan, 0.0)
        return fault
