"""What a run knows of its environment's observations and actions, as plain values that it saves."""

import dataclasses
import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from itertools import groupby
from typing import Any, Self

import torch
from torch import Tensor

from torchrl_wpo._errors import RunError

# Where a bound cannot be infinite, people write a type's largest number, or one nearly as large.
_NO_BOUND = 1e18
Path = tuple[str | int, ...]
MASK = "action_mask"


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


@dataclass(frozen=True)
class ObservationField:
    """One array of an observation.

    Attributes:
        path: the keys and positions that lead to it. It is empty if the array is the whole.
        key: TorchRL's name for it. Fields are ordered by this.
        shape: its shape.
        dtype: the name of the type in which we hold it.
        classes: for indices, the number of values that each element takes.
        start: for indices, each element's first value.
        discrete: whether it is one index, or already a one-hot.
        flattened: whether Gymnasium's ``flatten`` makes it, from a value that is no array.
        origin: subtracted from each element before it is rounded to float32.
        unit: what each element is then divided by.
        image: for an image, whether its channels come ``"first"`` or ``"last"``.
        stack: how many of its latest values the networks see.
        actor: whether the actor reads it.
        critic: whether the critic reads it.
        largest: the largest size of a value, if its space has bounds.
        per_element: for an image, whether each element is standardised, and not each channel.
        source: for a mask that is no part of the observation, ``"info"`` or ``"method"``.
    """

    path: Path
    key: tuple[str, ...]
    shape: tuple[int, ...]
    dtype: str
    classes: tuple[int, ...] = ()
    start: tuple[int, ...] = ()
    discrete: bool = False
    flattened: bool = False
    origin: tuple[float, ...] = ()
    unit: tuple[float, ...] = ()
    image: str = ""
    stack: int = 1
    actor: bool = True
    critic: bool = True
    largest: float | None = None
    per_element: bool = False
    source: str = ""

    def __str__(self) -> str:
        text = f"{self.name!r} {list(self.shape)}"
        if self.classes:
            text += f" of {max(self.classes)} values"
        if self.image:
            text += " (an image)"
        return f"{text} × {self.stack}" if self.stack > 1 else text

    @property
    def layout(self) -> tuple[Any, ...]:
        """All that decides which of a network's inputs each of its elements becomes."""
        return self.name, self.shape, self.classes, self.start, self.stack, self.image

    @property
    def name(self) -> str:
        return name_of(self.path)

    @property
    def size(self) -> int:
        """The number of features that it becomes."""
        return self.stack * (sum(self.classes) or math.prod(self.shape))

    @property
    def stacked_shape(self) -> tuple[int, ...]:
        """Its shape as the networks are given it, with the oldest of its values first."""
        return self.shape if self.stack == 1 else (self.stack, *self.shape)

    @property
    def image_shape(self) -> tuple[int, int, int]:
        """An image's channels, over all its stacked values, and its height and width."""
        height, width = self.shape[-3:-1] if self.image == "last" else self.shape[-2:]
        return self.size // (height * width), height, width

    def pick(self, observation: Any, path: Path | None = None) -> Any:
        """Its array in an observation, or whatever lies at a part of its ``path``."""
        try:
            for part in self.path if path is None else path:
                observation = observation[part]
        except (LookupError, TypeError):
            if self.source:
                raise RunError(f"The policy needs the mask {self.name!r}, and got none.") from None
            raise RunError(f"The observation has no {self.name!r}, which its space has.") from None
        return observation

    def held(self, array: Tensor) -> Tensor:
        """``array`` in its type. One of whole numbers must hold it with no loss."""
        held = array.to(getattr(torch, self.dtype))
        is_whole = "int" in self.dtype and held.dtype != array.dtype
        if is_whole and (held != array).any():
            raise self.changed()
        return held

    def changed(self) -> RunError:
        """The error for values that its type cannot hold."""
        return RunError(
            f"The observation {self.name!r} was {self.dtype}, and now has values that are not. "
            "If it holds real numbers, give its space a floating-point type."
        )


def largest_of(*bounds: Any) -> float | None:
    """The largest size of any element of these NumPy arrays, or ``None`` if it is infinite."""
    largest = max(float(abs(side.astype(float)).max(initial=0)) for side in bounds)
    return largest if math.isfinite(largest) else None


def name_of(path: Path) -> str:
    return ".".join(map(str, path)) or "observation"


@dataclass(frozen=True)
class Mask:
    """Where the observation says which classes of the action's choices are allowed.

    Attributes:
        fields: the positions of its arrays among the spaces' fields. They are read in this order.
        elements: for each class of each choice, the element of those arrays that decides on it.
        forbidding: for each class, the value of that element which forbids it.
        by_state: the mask in each state, if a finite MDP publishes that.
    """

    fields: tuple[int, ...]
    elements: tuple[int, ...]
    forbidding: tuple[int, ...]
    by_state: tuple[Sequence[bool], ...] = ()


@dataclass(frozen=True)
class Spaces:
    """All that is needed to build a policy for an environment, without the environment.

    Attributes:
        fields: the arrays that the actor or the critic reads, in order.
        action: what it gives.
        mask: which of those arrays allow and forbid choices, if any do.
        variance_floor: what the normaliser adds to each variance.
        features: a finite MDP's ``[states, actions, d]``. Only the shape is saved here, since
            the policy that uses them saves their values.
        gymnasium: whether the environment is Gymnasium's, and not TorchRL's.
        refuses_masks: whether its reset gave no mask, so that one from a step could not be obeyed.
    """

    fields: tuple[ObservationField, ...]
    action: Action
    mask: Mask | None = None
    variance_floor: float = 1e-70
    features: Tensor | None = dataclasses.field(default=None, compare=False)
    gymnasium: bool = False
    refuses_masks: bool = False

    @property
    def keys(self) -> list[str]:
        """The fields' keys in our batches, where no name of the user's appears."""
        return [f"observation_{index}" for index in range(len(self.fields))]

    @property
    def action_keys(self) -> list[str]:
        """The key of each of the action's arrays, where no name of the user's appears."""
        return [f"action_{index}" for index in range(len(self.action.arrays))]

    @property
    def mask_fields(self) -> list[ObservationField]:
        """The mask's arrays, in the order in which it reads them."""
        return [self.fields[index] for index in self.mask.fields] if self.mask else []

    @property
    def is_asymmetric(self) -> bool:
        """Whether the actor and the critic read different arrays."""
        return any(field.actor != field.critic for field in self.fields)

    def to_plain(self) -> dict[str, Any]:
        shape = None if self.features is None else list(self.features.shape)
        values = asdict(replace(self, features=None)) | {"features": shape}
        return {"leaves": values.pop("fields"), **values}

    @classmethod
    def from_plain(cls, values: dict[str, Any]) -> Self:
        values, shape = dict(values), values["features"]
        made: dict[str, Any] = {
            "fields": tuple(ObservationField(**_tuples(field)) for field in values.pop("leaves")),
            "action": _action(values["action"]),
            "mask": values["mask"] and Mask(**_tuples(values["mask"])),
            "features": shape and torch.zeros(shape, dtype=torch.float64),
        }
        return cls(**values | made)

    def check_fits(self, fields: list[ObservationField], action: Action) -> None:
        """Refuse an environment that has changed since these spaces were saved."""
        shapes = {field.path: field.shape for field in fields}
        for field in self.fields:
            if not field.source and (shape := shapes.get(field.path)) != field.shape:
                now = "lacks it" if shape is None else f"gives shape {list(shape)}"
                raise RunError(
                    f"The run reads the observation {field.name!r} with shape {list(field.shape)}, "
                    f"and the environment now {now}."
                )
        if str(action) != str(self.action):
            raise RunError(f"The run's action is {self.action}, and the environment's is {action}.")


def _action(values: dict[str, Any]) -> Action:
    return replace(Action(**_tuples(values)), parts=tuple(map(_action, values.get("parts", ()))))


def _tuples(values: dict[str, Any]) -> dict[str, Any]:
    return {
        key: tuple(value) if isinstance(value, list) else value for key, value in values.items()
    }
