"""The action that an environment takes, and the map to it from the policy's own."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Any

import torch
from torch import Tensor, nn

from torchrl_wpo._errors import RunError
from torchrl_wpo.modules.distributions import Hybrid
from torchrl_wpo.modules.networks import one_hots

# Where a bound cannot be infinite, people write a type's largest number, or one nearly as large.
_NO_BOUND = 1e18


@dataclass(frozen=True)
class Action:
    """One array of an action, or several of them.

    Several arrays travel through the collectors as one float64 vector, which holds them in turn.

    Attributes:
        key: TorchRL's name for it.
        shape: its shape.
        dtype: the name of its type.
        choices: for one choice, how many classes there are.
        start: the first class's number.
        one_hot: whether each choice is given as a one-hot.
        low: for a vector, each element's lower bound, or ``None`` where it has none.
        high: likewise, the upper bounds.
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
            return f"one of {self.choices} choices" + f" from {self.start}" * bool(self.start)
        if self.classes:
            origin = f" from {list(self.starts)}" * any(self.starts)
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
        """With ``None`` for each bound that only stands in for infinity."""
        if self.parts:
            return joined([part.with_real_bounds() for part in self.parts])
        limit = 2**31 - 1 if self.dtype == "int32" else _NO_BOUND
        low, high = (
            tuple(bound if bound is not None and abs(bound) < limit else None for bound in side)
            for side in (self.low, self.high)
        )
        return replace(self, low=low, high=high)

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


class ActionWriter(nn.Module):
    """Turns the policy's action into the environment's.

    The policy gives a vector in ``[-1, 1]``, an index, several indices, or a vector and then
    indices. An element with two bounds is stretched between them. Any other keeps its unit, and is
    centred as near to 0 as it can be while one unit inside its bound. All are clipped to their
    bounds.

    Attributes:
        action: what the environment takes.
        dimensions: the length of the vector. It is 0 if there is none.
        classes: the number of classes of each choice.
        discrete: whether the whole action is one choice, which the policy gives as a bare index.
        size: the classes of that choice, or else ``dimensions``.
        bounded: whether there is a vector, and its every element has both bounds.
    """

    low: Tensor
    high: Tensor
    centre: Tensor
    radius: Tensor
    starts: Tensor

    def __init__(self, action: Action) -> None:
        super().__init__()
        self.action, self._dtype = action, getattr(torch, action.dtype)
        self.dimensions, self.classes = len(action.low), action.counts
        self.discrete = len(self.classes) == 1 and not self.dimensions
        self.size = self.classes[0] if self.discrete else self.dimensions
        self.bounded = bool(self.dimensions) and None not in action.low + action.high
        self.parts = nn.ModuleList(map(ActionWriter, action.parts)) if action.parts else None
        self._least = -1.0
        if action.classes:
            self.register_buffer("starts", torch.tensor(action.starts), persistent=False)
        if action.parts or self.classes:
            return
        low, high = (
            torch.tensor([infinity if x is None else x for x in side], dtype=torch.float64)
            for side, infinity in ((action.low, -math.inf), (action.high, math.inf))
        )
        both = (high - low).isfinite()
        whole = not self._dtype.is_floating_point  # then each number gets an equal share
        bounds = {
            "low": low,
            "high": high,
            "centre": torch.where(both, (high + low) / 2, (low + 1).clamp_min(0).minimum(high - 1)),
            "radius": torch.where(both, (high - low + whole) / 2, 1.0),
        }
        for name, value in bounds.items():
            self.register_buffer(name, value if whole else value.to(self._dtype))

    @property
    def kind(self) -> str:
        """``"continuous"``, ``"discrete"`` for one choice, ``"multi-discrete"`` or ``"hybrid"``."""
        if not self.classes:
            return "continuous"
        return "hybrid" if self.dimensions else "discrete" if self.discrete else "multi-discrete"

    def start_at_zero(self) -> None:
        """Take vectors in ``[0, 1]``."""
        self._least = 0.0
        parts: Any = self.parts
        for part in parts or ():
            part.start_at_zero()
        if self.dimensions and not parts:
            whole = not self._dtype.is_floating_point
            self.centre, self.radius = self.low - whole / 2, 2 * self.radius

    def uniform_like(self, action: Tensor) -> Tensor:
        """Uniformly random actions of the policy's, one for each row of ``action``."""
        shares = torch.rand(action.shape, device=action.device).reshape(len(action), -1)
        vector, rest = shares.split([self.dimensions, len(self.classes)], -1)
        indices = (rest * rest.new_tensor(self.classes)).floor()
        vector = self._least + (1 - self._least) * vector
        return Hybrid.join(vector, indices).reshape(action.shape).to(action.dtype)

    def forward(self, action: Tensor) -> Tensor:
        if not self.classes:
            return self.write(action, action)
        if self.dimensions:
            return self.write(*Hybrid.split(action, len(self.classes)))
        indices = action.unsqueeze(-1) if self.discrete else action
        return self.write(indices, indices)

    def write(self, vector: Tensor, indices: Tensor) -> Tensor:
        """Each array reads only the argument of its own kind."""
        if self.parts is not None:
            return self._write_parts(vector, indices)
        if not self.classes:
            action = self.centre + self.radius * vector
            action = action if self._dtype.is_floating_point else action.round()
            action = action.clamp(self.low, self.high)
        elif self.action.one_hot:
            action = one_hots(indices, self.classes)
        else:
            action = indices + (self.starts if self.action.classes else self.action.start)
        return action.reshape((*action.shape[:-1], *self.action.shape)).to(self._dtype)

    def _write_parts(self, vector: Tensor, indices: Tensor) -> Tensor:
        parts: Any = self.parts
        written, numbers, choices = [], 0, 0
        for part in parts:
            own = vector[..., numbers : numbers + part.dimensions]
            array = part.write(own, indices[..., choices : choices + len(part.classes)])
            written.append(array.reshape(*own.shape[:-1], math.prod(part.action.shape)).double())
            numbers, choices = numbers + part.dimensions, choices + len(part.classes)
        return torch.cat(written, -1)
