"""A description of the action that an environment takes."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Any

import torch
from torch import Tensor

from torchrl_wpo._errors import RunError

# Where a bound cannot be infinite, people write a type's largest number, or one nearly as large.
_NO_BOUND = 1e18


@dataclass(frozen=True)
class Action:
    """One array of an action, or several of them.

    The agent gives several arrays as one float64 vector, which holds them in turn.

    Attributes:
        key: TorchRL's name for it.
        shape: its shape.
        dtype: the name of its type.
        choices: for one choice, how many classes there are.
        start: the first class's number.
        one_hot: whether each choice is given as a one-hot.
        low: for a vector, each element's lower bound, or ``None`` where it has none.
        high: each element's upper bound, or ``None``.
        classes: for an array of choices, how many classes each has.
        starts: the number of each one's first class.
        parts: the arrays, if there are several or the one is inside a container.
        path: for such a part, the keys and positions that lead to it.
        in_tuple: for each step of that path, whether it is a position in a tuple.
    """

    key: tuple[str, ...]
    shape: tuple[int, ...]
    dtype: str
    choices: int = 0
    start: int = 0
    one_hot: bool = False
    low: tuple[float | None, ...] = ()
    high: tuple[float | None, ...] = ()
    classes: tuple[int, ...] = ()
    starts: tuple[int, ...] = ()
    parts: tuple["Action", ...] = ()
    path: tuple[str | int, ...] = ()
    in_tuple: tuple[bool, ...] = ()

    def __str__(self) -> str:
        if self.parts:
            return "; ".join(f"{part.name!r}: {part}" for part in self.parts)
        if self.choices:
            origin = f" from {self.start}" if self.start else ""
            return f"one of {self.choices} choices{origin}"
        if self.classes:
            origin = f" from {list(self.starts)}" if any(self.starts) else ""
            return f"choices among {list(self.classes)}{origin}, of shape {list(self.shape)}"
        return f"an array of shape {list(self.shape)}"

    @property
    def name(self) -> str:
        return ".".join(map(str, self.path))

    @property
    def arrays(self) -> tuple["Action", ...]:
        return self.parts or (self,)

    @property
    def counts(self) -> tuple[int, ...]:
        """The number of classes of each choice, over all the arrays."""
        return tuple(n for x in self.arrays for n in ((x.choices,) if x.choices else x.classes))

    def with_real_bounds(self) -> "Action":
        """This action, with ``None`` for each bound that only stands in for infinity."""
        if self.parts:
            return joined([part.with_real_bounds() for part in self.parts])
        limit = 2**31 - 1 if self.dtype == "int32" else _NO_BOUND
        low, high = (
            tuple(bound if bound is not None and abs(bound) < limit else None for bound in side)
            for side in (self.low, self.high)
        )
        return replace(self, low=low, high=high)

    def in_the_order_of(self, other: "Action") -> "Action":
        """This action with its parts in ``other``'s order, if the two have the same keys."""
        parts, order = {part.path: part for part in self.parts}, [part.path for part in other.parts]
        return (
            joined([parts[path] for path in order]) if parts and set(order) == set(parts) else self
        )

    def unpacked(self, action: Tensor) -> list[Tensor]:
        """Each of the ``arrays``, in its own shape and type, from ``[*batch, *shape]``."""
        if not self.parts:
            return [action]
        pieces = action.split([math.prod(part.shape) for part in self.parts], -1)
        return [
            piece.reshape((*action.shape[:-1], *part.shape)).to(getattr(torch, part.dtype))
            for piece, part in zip(pieces, self.parts, strict=True)
        ]

    def nested(self, values: Sequence[Any]) -> Any:
        """One value for each of the ``arrays``, in the environment's dictionaries and tuples."""
        return _nest(list(zip(self.arrays, values, strict=True)), 0)


def _nest(pairs: list[tuple[Action, Any]], depth: int) -> Any:
    first, value = pairs[0]
    if len(first.path) == depth:
        return value
    groups = groupby(pairs, lambda pair: pair[0].path[depth])
    inner = {name: _nest(list(group), depth + 1) for name, group in groups}
    return tuple(inner.values()) if first.in_tuple[depth] else inner


def joined(parts: Sequence[Action]) -> Action:
    """The action that is made of ``parts``. Its bounds are those of their vectors, in turn."""
    size = sum(math.prod(part.shape) for part in parts)
    if not size:
        raise RunError("The action space is empty, so there is nothing to learn.")
    low, high = (sum((getattr(x, side) for x in parts), ()) for side in ("low", "high"))
    return Action(("action",), (size,), "float64", low=low, high=high, parts=tuple(parts))
