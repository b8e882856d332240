"""How much each state of a batch counts."""

import copy
from typing import Any, Self

import torch
from tensordict import TensorDictBase
from torch import Tensor

from torchrl_wpo import _private
from torchrl_wpo._torch import ranks


def normalized(weights: Tensor) -> Tensor:
    """Return ``weights``, scaled so that they sum to 1 over all ranks."""
    return weights / ranks.total(weights.sum()).clamp_min(torch.finfo(weights.dtype).tiny)


class BatchWeights:
    """The weights that a batch's masks and priorities give to its states, under a loss.

    With several agents, each agent's view is a state of its own. So ``like``, a tensor with one
    number for each state, gives their ``shape``.
    """

    def __init__(self, loss: Any, batch: TensorDictBase, like: Tensor) -> None:
        self._loss, self._batch, self._like = loss, batch, like
        self._priority, self.is_weighted = _private.weighting(loss, batch)
        self.shape, self.reduction = like.shape, loss.reduction

    def reduce(
        self, values: Tensor, reduction: str | None = None, *, prioritized: bool = True
    ) -> Tensor:
        """Reduce ``values``, ``[*states]``, over all ranks, by ``reduction`` or the loss's own.

        Masked states never count. A diagnostic turns ``prioritized`` off, for a plain mean.
        """
        loss, batch, reduction = self._loss, self._batch, reduction or self.reduction
        priority = self._priority if prioritized else None
        if reduction == "none" or ranks.count() == 1:
            return _private.reduce_loss(loss, values, batch, reduction, priority)
        whole, weight = (
            ranks.total(_private.reduce_loss(loss, x, batch, "none", priority).sum())
            for x in (values, torch.ones_like(values))
        )
        return whole if reduction == "sum" else whole / weight.clamp_min(1e-30)

    def per_state(self) -> Tensor:
        """Return each state's priority weight, or 1 if there are none, and 0 where it is masked."""
        return self.reduce(torch.ones_like(self._like), "none").to(self._like.dtype)

    def shares(self) -> Tensor:
        """Return each state's weight, scaled so that the weights sum to 1."""
        return normalized(self.per_state())

    def credit(self, values: Tensor) -> Tensor:
        """Return what each agent's action is judged by, given Q as ``[samples, *states]``.

        An action may move the Q of every agent, so it is the weighted sum over the agents, in
        units of the agent's own weight.
        """
        agents = tuple(range(self._batch.ndim + 1, values.ndim))
        if not agents:
            return values
        weights = self.per_state()
        team = torch.where(weights > 0, weights * values, 0.0).sum(agents, keepdim=True)
        return torch.where(weights > 0, team / weights, 0.0)

    def times(self, factors: Tensor) -> Self:
        """Return these weights, each multiplied by its state's entry of ``factors``."""
        twin = copy.copy(self)
        twin._priority, twin.is_weighted = factors * self.per_state(), True
        return twin

    def from_mean(self, mean: Tensor) -> Tensor:
        """Return a weighted mean over the states, or their sum if the loss reduces by a sum."""
        return mean * ranks.total(self.per_state().sum()) if self.reduction == "sum" else mean
