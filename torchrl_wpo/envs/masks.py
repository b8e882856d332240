"""Reading the forms in which environments say which choices are allowed."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from torchrl_wpo._errors import RunError
from torchrl_wpo.envs.spaces import MASK, Action, Mask, ObservationField, Path, Spaces, name_of

NAMES = (MASK, "action_masks")
METHOD = "action_masks"
"""The method by which sb3-contrib's users give a mask."""
_NO_VALUE = -1  # no mask holds it, so it forbids nothing


def in_info(info: Any) -> Any:
    """The mask that a step's ``info`` holds, or ``None``."""
    names = NAMES if isinstance(info, Mapping) else ()
    return next((info[name] for name in names if name in info), None)


def given_fields(mask: Any, source: str) -> list[ObservationField]:
    """A field for each array of a mask that comes beside the observation."""
    fields = []
    for path, array in _arrays(mask, (MASK,)):
        values = torch.as_tensor(array)
        largest = 2 if values.dtype == torch.int8 else 1  # see _Flags.add
        key = tuple(map(str, path))
        fields.append(
            ObservationField(path, key, tuple(values.shape), "bool", largest=largest, source=source)
        )
    return fields


def _arrays(mask: Any, path: Path) -> Iterator[tuple[Path, Any]]:
    holds_arrays = isinstance(mask, tuple | list) and not all(map(np.isscalar, mask))
    if isinstance(mask, Mapping) or holds_arrays:
        for part, inner in mask.items() if isinstance(mask, Mapping) else enumerate(mask):
            yield from _arrays(inner, (*path, part))
    elif mask is not None:
        yield path, mask


def root_in(fields: Sequence[ObservationField]) -> Path | None:
    """The shortest path among the fields' that ends in a mask's name."""
    roots = (x.path[: i + 1] for x in fields for i, part in enumerate(x.path) if part in NAMES)
    return min(roots, key=len, default=None)


def _is_named(fields: Iterable[ObservationField], root: Path) -> bool:
    """Whether a mask's arrays go by keys, and not only by their order."""
    return any(isinstance(part, str) for field in fields for part in field.path[len(root) :])


def goes_by_order(spaces: Spaces) -> bool:
    """Whether there is a mask whose flags would change their meaning with the action's order."""
    if spaces.mask is None:
        return False
    own = spaces.mask_fields
    return (root := root_in(own)) is None or not _is_named(own, root)


def describe(fields: Sequence[ObservationField], root: Path, action: Action) -> Mask:
    """How the fields at or below ``root`` mask the action.

    They hold one flag for each class of each choice, in the action's order. Or they are nested as
    the action is, as Gymnasium's ``sample`` takes them, and then a part may have no mask.
    """
    own = {i: x for i, x in enumerate(fields) if x.path[: len(root)] == root}
    paths = {index: field.path[len(root) :] for index, field in own.items()}
    flags = _Flags(own)
    is_whole = not _is_named(own.values(), root) and flags.size(list(own)) == sum(action.counts)
    if is_whole or not action.parts or not all(paths.values()):
        flags.add(list(own), action, root)
        return flags.mask()
    unused = set(own)
    for part in action.parts:
        indices = [index for index, path in paths.items() if path[: len(part.path)] == part.path]
        unused -= set(indices)
        if part.counts:
            flags.add(indices, part, (*root, *part.path))
    if unused:
        name = own[min(unused)].name
        raise RunError(f"The mask {name!r} belongs to no part of the action, which is {action}.")
    return flags.mask()


class _Flags:
    """Builds a :class:`Mask`, one array of the action at a time."""

    def __init__(self, fields: Mapping[int, ObservationField]) -> None:
        self._fields = fields
        self._used: list[int] = []
        self._flags: list[tuple[int, int]] = []

    def size(self, indices: Sequence[int]) -> int:
        return sum(math.prod(self._fields[index].shape) for index in indices)

    def add(self, indices: list[int], part: Action, path: Path) -> None:
        start, size, classes = self.size(self._used), self.size(indices), sum(part.counts)
        elements = range(start, start + size)
        holds_twos = all(self._fields[index].largest == 2 for index in indices)
        if not indices:
            self._flags += [(0, _NO_VALUE)] * classes
        elif size == classes:
            self._flags += [(element, 0) for element in elements]
        elif holds_twos and part.counts == (2,) * size:
            # Gymnasium's mask of a MultiBinary holds 0 or 1 to fix a bit, and 2 to leave it free.
            self._flags += [(element, other) for element in elements for other in (1, 0)]
        else:
            raise RunError(
                f"The mask {name_of(path)!r} has {size} flags, and the action is {part}. "
                f"It needs {classes} flags, one for each class of each choice."
            )
        self._used += indices

    def mask(self) -> Mask:
        elements, forbidding = zip(*self._flags, strict=True)
        return Mask(tuple(self._used), elements, forbidding)
