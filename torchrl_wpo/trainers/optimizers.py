"""What both steppers need in order to follow a loss as it changes."""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor


class GrowingOptimizer:
    """An optimiser of those among ``weights`` that are trainable, now or later.

    A weight that is unfrozen joins in a group of its own, so the earlier ones keep their state.

    Args:
        make: makes the optimiser from a list of weights.
        weights: the weights that it holds whenever they are trainable.
        spare: further weights, which it holds only once :meth:`adopt` has been given them.

    Attributes:
        optimizer: the optimiser, or ``None`` while no weight has been trainable.
    """

    def __init__(
        self,
        make: Callable[[list[Tensor]], torch.optim.Optimizer],
        weights: list[Tensor],
        spare: Sequence[Tensor] = (),
    ) -> None:
        self._make, self._weights, self._count = make, [*weights, *spare], len(weights)
        self._groups: list[list[int]] = []
        self._waiting = list(range(len(weights)))
        self.optimizer: torch.optim.Optimizer | None = None
        self.grow()

    def grow(self) -> None:
        """Take in the weights that have become trainable."""
        self._add([index for index in self._waiting if self._weights[index].requires_grad])

    def adopt(self, ids: Collection[int]) -> None:
        """Take in the spare weights that have these ids."""
        held = {index for group in self._groups for index in group}
        spare = range(self._count, len(self._weights))
        self._add([i for i in spare if id(self._weights[i]) in ids and i not in held])

    def _add(self, group: list[int]) -> None:
        if not group:
            return
        self._groups.append(group)
        self._waiting = [index for index in self._waiting if index not in group]
        weights = [self._weights[index] for index in group]
        if self.optimizer is None:
            self.optimizer = self._make(weights)
            rates = [float(group.get("lr") or 1) for group in self.optimizer.param_groups]
            usual = float(self.optimizer.defaults.get("lr") or 1)
            self._shares = {index: x / usual for index, x in enumerate(rates) if x != usual}
        else:
            self.optimizer.add_param_group({"params": weights})

    def set_lr(self, lr: Any) -> None:
        """A group that was made with a rate of its own keeps that in proportion."""
        for index, group in enumerate(self.optimizer.param_groups if self.optimizer else ()):
            group["lr"] = lr * self._shares[index] if index in self._shares else lr

    def trainable(self) -> list[Tensor]:
        held = (self._weights[index] for group in self._groups for index in group)
        return [weight for weight in held if weight.requires_grad]

    def state_dict(self) -> dict[str, Any]:
        """``"groups"`` lists the weights of each group, unless one group holds them all."""
        state = {"optimizer": {} if self.optimizer is None else self.optimizer.state_dict()}
        if self._groups == [list(range(self._count))] or not (self._groups or self._count):
            return state
        return {**state, "groups": [list(group) for group in self._groups]}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state.get("groups", self._groups) != self._groups:
            self._groups, self._waiting, self.optimizer = [], list(range(self._count)), None
            for group in state["groups"]:
                self._add(list(group))
        if self.optimizer is not None:
            self.optimizer.load_state_dict(state["optimizer"])


@contextmanager
def target_actor_waiting(loss: Any) -> Iterator[None]:
    """Within it, a target updater leaves the loss's target actor where it is, if it has one."""
    params = dict(loss.named_children()).get("target_actor_network_params")
    targets = [] if params is None else list(params.values(True, True))
    saved = [target.clone() for target in targets]
    yield
    for target, old in zip(targets, saved, strict=True):
        target.data.copy_(old)
