"""What a deployed policy asks of its inputs. ``predict`` and the exports share these rules."""

from collections.abc import Iterator

import torch
from torch import Tensor

from torchrl_wpo.envs.spaces import ObservationField

_FLOAT32_ROUNDING = 2.0**-23


def as_held(array: Tensor, field: ObservationField) -> Tensor:
    """``array``, whose last dimensions are the field's, in the field's type.

    Float32 cannot tell a value from the field's origin if they are within its rounding. A feature
    that stays that near its origin has so small a scale that the rounding would swamp it. So a
    rounded origin is read as the origin itself.
    """
    held = array.to(getattr(torch, field.dtype), copy=True)
    if field.dtype != "float64" or not field.origin:
        return held
    origin = torch.tensor(field.origin, dtype=held.dtype, device=held.device).reshape(field.shape)
    rounded = (
        torch.zeros_like(array).copy_(origin).to(held.dtype, copy=True)
    )  # an export keeps this
    is_near = (rounded - origin).abs() <= _FLOAT32_ROUNDING * origin.abs()
    return torch.where(is_near & (held == rounded), origin, held)


def requirements(
    array: Tensor, held: Tensor, field: ObservationField
) -> Iterator[tuple[Tensor, str]]:
    """Flags that must all hold of an array and its :func:`as_held`, each with its message."""
    given = array.to(torch.float64, copy=True)
    is_finite = given.isfinite() & held.isfinite() if held.is_floating_point() else given.isfinite()
    yield is_finite, f"The observation {field.name!r} is not finite."
    if not held.is_floating_point():
        yield held.double() == given, str(field.changed())
