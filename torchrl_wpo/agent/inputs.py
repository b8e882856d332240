"""What a deployed policy asks of its inputs. ``predict`` and the exports share these rules."""

from collections.abc import Iterator

import torch
from torch import Tensor

from torchrl_wpo.envs.spaces import ObservationField


def as_held(array: Tensor, field: ObservationField) -> Tensor:
    return array.to(getattr(torch, field.dtype), copy=True)  # an export keeps the cast of a copy


def requirements(
    array: Tensor, held: Tensor, field: ObservationField
) -> Iterator[tuple[Tensor, str]]:
    """Flags that must all hold of an array and its :func:`as_held`, each with its message."""
    given = array.to(torch.float64, copy=True)
    is_finite = given.isfinite() & held.isfinite() if held.is_floating_point() else given.isfinite()
    yield is_finite, f"The observation {field.name!r} is not finite."
    if not held.is_floating_point():
        yield held.double() == given, str(field.changed())
