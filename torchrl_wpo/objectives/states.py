"""The states of a batch: their shape, and how much each one counts."""

from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor


class States:
    """The states of a batch. With several agents, each agent's view is a state of its own.

    Args:
        loss: the loss whose masks, priority weights and reduction apply.
        batch: the batch.
        like: a tensor with one number for each state.
    """

    def __init__(self, loss: Any, batch: TensorDictBase, like: Tensor) -> None:
        self._loss, self._batch, self._like = loss, batch, like
        self.shape, self.ndim = like.shape, like.ndim

    def reduce(self, values: Tensor, reduction: str | None = None) -> Tensor:
        """``values``, one in each state, under the masks, priority weights and reduction."""
        priority = self._loss._maybe_get_priority_weight(self._batch)
        return self._loss._reduce_loss(values, self._batch, reduction=reduction, weights=priority)

    def mean(self, values: Tensor) -> Tensor:
        """The plain mean over the states that are not masked, for a diagnostic."""
        return self._loss._reduce_loss(values, self._batch, reduction="mean")

    def weights(self) -> Tensor:
        """Each state's priority weight, or 1 if there are none, and 0 where it is masked."""
        return self.reduce(torch.ones_like(self._like), "none").to(self._like.dtype)

    def shares(self) -> Tensor:
        """The weights, scaled so that they sum to 1."""
        weights = self.weights()
        return weights / weights.sum().clamp_min(torch.finfo(weights.dtype).tiny)
