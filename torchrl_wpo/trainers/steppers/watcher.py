"""Noticing that a loss is no longer the one that was compiled."""

from typing import Any

from tensordict import TensorDictBase
from torch import nn

_VALUES = (bool, int, float, str, type(None))


class Watcher:
    """Watches a loss's public settings, its parts, its networks' modes and its frozen weights.

    It compares numbers by value and all else by identity. A tensor that changes in place is no
    change, since a compiled graph reads it anew.
    """

    def __init__(self, loss: nn.Module) -> None:
        self._loss = loss
        self._look()

    def _look(self) -> None:
        loss = self._loss
        self._parts = [m for m in loss.modules() if not isinstance(m, TensorDictBase)]
        networks = [value for value in vars(loss).values() if isinstance(value, nn.Module)]
        self._layers = [layer for network in networks for layer in network.modules()]
        self._weights = list(loss.parameters())
        self._names = [
            [
                name
                for name in (*vars(part), *dict(part.named_buffers(recurse=False)))
                if name[0] != "_"
            ]
            for part in self._parts
        ]
        self._seen = self._read()

    def _read(self) -> list[Any]:
        values: list[Any] = [layer.training for layer in self._layers]
        values += [weight.requires_grad for weight in self._weights]
        values += [*self._loss.children(), *vars(self._loss.tensor_keys).values()]
        values += [getattr(self._loss, "damping", None), getattr(self._loss, "loss_mask_key", None)]
        for part, names in zip(self._parts, self._names, strict=True):
            values += [getattr(part, name, None) for name in names]
        return values

    def changed(self) -> bool:
        """Whether anything differs from the last time that this was asked."""
        now = self._read()
        same = len(now) == len(self._seen) and all(
            new is old or (type(new) in _VALUES and type(old) in _VALUES and new == old)
            for new, old in zip(now, self._seen, strict=True)
        )
        if not same:
            self._look()
        return not same
