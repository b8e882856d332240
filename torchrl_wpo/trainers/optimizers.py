"""What both steppers need in order to follow a loss as it changes."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor


class GrowingOptimizer:
    """An optimiser of those among ``weights`` that are trainable, now or later.

    A weight that is unfrozen joins in a group of its own, so the earlier ones keep their state.

    Args:
        make: makes the optimiser from a list of weights.
        weights: all the weights that it may come to hold.

    Attributes:
        optimizer: the optimiser, or ``None`` while no weight has been trainable.
    """

    def __init__(
        self, make: Callable[[list[Tensor]], torch.optim.Optimizer], weights: list[Tensor]
    ) -> None:
        self._make, self._weights = make, weights
        self._groups: list[list[int]] = []
        self._waiting = list(range(len(weights)))
        self.optimizer: torch.optim.Optimizer | None = None
        self.grow()

    def grow(self) -> None:
        """Take in the weights that have become trainable."""
        self._add([index for index in self._waiting if self._weights[index].requires_grad])

    def _add(self, group: list[int]) -> None:
        if not group:
            return
        self._groups.append(group)
        self._waiting = [index for index in self._waiting if index not in group]
        weights = [self._weights[index] for index in group]
        if self.optimizer is None:
            self.optimizer = self._make(weights)
        else:
            self.optimizer.add_param_group({"params": weights})

    def trainable(self) -> list[Tensor]:
        return [weight for weight in self._weights if weight.requires_grad]

    def state_dict(self) -> dict[str, Any]:
        """``"groups"`` lists the weights of each group, unless one group holds them all."""
        state = {"optimizer": {} if self.optimizer is None else self.optimizer.state_dict()}
        is_whole = len(self._groups) <= 1 and not self._waiting
        return state if is_whole else {**state, "groups": [list(group) for group in self._groups]}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state.get("groups", self._groups) != self._groups:
            self._groups, self._waiting, self.optimizer = [], list(range(len(self._weights))), None
            for group in state["groups"]:
                self._add(list(group))
        if self.optimizer is not None:
            self.optimizer.load_state_dict(state["optimizer"])


@contextmanager
def target_actor_waiting(loss: Any) -> Iterator[None]:
    """Within it, a target updater leaves the loss's target actor where it is, if it has one."""
    targets = list(loss.target_actor_network_params.values(True, True)) if loss.delay_actor else []
    saved = [target.clone() for target in targets]
    yield
    for target, old in zip(targets, saved, strict=True):
        target.data.copy_(old)
