"""The states of a batch: their shape, and how much each one counts."""

import copy
from typing import Any, Self

import torch
from tensordict import NestedKey, TensorDictBase
from torch import Tensor, nn
from torchrl.modules import MultiAgentNetBase

from torchrl_wpo import _private
from torchrl_wpo._torch import ranks


def normalized(weights: Tensor) -> Tensor:
    """``weights``, scaled so that they sum to 1."""
    return weights / ranks.total(weights.sum()).clamp_min(torch.finfo(weights.dtype).tiny)


def acting_shape(
    batch: TensorDictBase, actor: nn.Module, key: NestedKey, log_prob: Tensor, advantage: Tensor
) -> torch.Size:
    """The shape of an on-policy batch's states: the batch's own, then any dimensions of agents.

    Agents show as further dimensions of the advantage, or of the group of the action's ``key``.
    Failing those, a group or a multi-agent network says that the log-probability has one. Its other
    dimensions are coordinates of one action.
    """
    ndim = max(batch.ndim, advantage.ndim - 1)
    grouped = isinstance(key, tuple) and len(key) > 1
    if grouped:
        ndim = max(ndim, batch.get(key[:-1]).ndim)
    if ndim == batch.ndim < log_prob.ndim:
        action = batch.get(key)
        by_coordinate = action.is_floating_point() and action.shape == log_prob.shape
        has_agents = grouped or any(isinstance(m, MultiAgentNetBase) for m in actor.modules())
        ndim += has_agents and log_prob.ndim - by_coordinate > ndim
    return log_prob.shape[:ndim]


class States:
    """The states of a batch. With several agents, each agent's view is a state of its own.

    Args:
        loss: the loss whose masks, priority weights and reduction apply.
        batch: the batch.
        like: a tensor with one number for each state.
    """

    def __init__(self, loss: Any, batch: TensorDictBase, like: Tensor) -> None:
        self._loss, self._batch, self._like = loss, batch, like
        self._priority = _private.priority_weight(loss, batch)
        self.shape, self.ndim = like.shape, like.ndim

    @property
    def is_weighted(self) -> bool:
        """Whether the batch has masks or priority weights."""
        masks = (self._batch.get(key, None) for key in _private.mask_keys(self._loss))
        return self._priority is not None or any(mask is not None for mask in masks)

    def reduce(self, values: Tensor, reduction: str | None = None) -> Tensor:
        """``values``, one in each state, under the masks, priority weights and reduction."""
        return self._over_ranks(values, reduction or self._loss.reduction, self._priority)

    def mean(self, values: Tensor) -> Tensor:
        """The plain mean over the states that are not masked, for a diagnostic."""
        return self._over_ranks(values, "mean", None)

    def _over_ranks(self, values: Tensor, reduction: str, priority: Tensor | None) -> Tensor:
        loss, batch = self._loss, self._batch
        if reduction == "none" or ranks.count() == 1:
            return _private.reduce_loss(loss, values, batch, reduction, priority)
        whole, weight = (
            ranks.total(_private.reduce_loss(loss, x, batch, "none", priority).sum())
            for x in (values, torch.ones_like(values))
        )
        return whole if reduction == "sum" else whole / weight.clamp_min(1e-30)

    def weights(self) -> Tensor:
        """Each state's priority weight, or 1 if there are none, and 0 where it is masked."""
        return self.reduce(torch.ones_like(self._like), "none").to(self._like.dtype)

    def shares(self) -> Tensor:
        """The weights, scaled so that they sum to 1."""
        return normalized(self.weights())

    def credit(self, values: Tensor) -> Tensor:
        """What each agent's action is judged by, given ``values``, ``[samples, *states]``.

        An action may move the Q of every agent, so it is the weighted sum over the agents, in
        units of the agent's own weight.
        """
        agents = tuple(range(self._batch.ndim + 1, values.ndim))
        if not agents:
            return values
        weights = self.weights()
        team = torch.where(weights > 0, weights * values, 0.0).sum(agents, keepdim=True)
        return torch.where(weights > 0, team / weights, 0.0)

    @property
    def is_reduced(self) -> bool:
        return self._loss.reduction != "none"

    def reweighted(self, factors: Tensor) -> Self:
        """The same states, each with its weight times its one of ``factors``."""
        twin = copy.copy(self)
        twin._priority = factors * self.weights()
        return twin

    def from_mean(self, mean: Tensor) -> Tensor:
        """A weighted mean over the states, which becomes their sum if the loss reduces so."""
        return mean * ranks.total(self.weights().sum()) if self._loss.reduction == "sum" else mean
