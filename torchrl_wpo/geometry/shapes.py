"""Moving between per-state, per-coordinate and flat views of tensors."""

from collections.abc import Sequence

import torch
from torch import Tensor

Tensors = tuple[Tensor, ...]
HALF = (torch.float16, torch.bfloat16)


def at_least_float32(x: Tensor) -> Tensor:
    """Return ``x`` in float32 or better. Networks may run in half precision, but not geometry."""
    return x.float() if x.dtype in HALF else x


def as_real(x: Tensor) -> Tensor:
    """Return a complex tensor's two parts in a new last dimension, or a real tensor as it is."""
    return torch.view_as_real(x.resolve_conj()) if x.is_complex() else x


def sum_to(x: Tensor, ndim: int) -> Tensor:
    """Sum over every dimension after the first ``ndim``."""
    return x.flatten(ndim).sum(-1) if x.ndim > ndim else x


def where_rows(which: Tensor, these: Tensor, others: Tensor) -> Tensor:
    """Return the rows of ``these`` that the flags ``which`` choose, and the rest of ``others``."""
    return torch.where(align(which, these), these, others)


def total(terms: Sequence[Tensor]) -> Tensor:
    """Return the sum of some tensors. Unlike ``sum``, it spends no operation on a single one."""
    return sum(terms[1:], terms[0])


def dot(xs: Sequence[Tensor], ys: Sequence[Tensor]) -> Tensor:
    """Return the inner product of two vectors that are each held in several tensors."""
    return total([(as_real(x) * as_real(y)).sum() for x, y in zip(xs, ys, strict=True)])


def peak(x: Tensor) -> Tensor:
    """Return the largest magnitude in ``x``, and never 0. Over it, ``x`` has a finite square."""
    return x.abs().max().clamp_min(torch.finfo(x.dtype).tiny)


def align(weight: Tensor, like: Tensor) -> Tensor:
    """Append unit dimensions to ``weight`` until it broadcasts against ``like``."""
    return weight.reshape(weight.shape + (1,) * (like.ndim - weight.ndim))


def pack(parts: Sequence[Tensor], ndim: int) -> Tensor:
    """Join tensors into one vector for each index of their first ``ndim`` dimensions."""
    return torch.cat([part.reshape(*part.shape[:ndim], -1) for part in parts], -1)


def unpack(packed: Tensor, like: Sequence[Tensor], ndim: int) -> Tensors:
    """Invert ``pack(like, ndim)``. ``packed`` may have further leading dimensions."""
    shapes = [part.shape[ndim:] for part in like]
    pieces = packed.split([shape.numel() for shape in shapes], -1)
    return tuple(
        piece.reshape(packed.shape[:-1] + shape)
        for piece, shape in zip(pieces, shapes, strict=True)
    )


def unflatten(vector: Tensor, weights: Tensors) -> Tensors:
    """Return a flat real vector as tensors that are shaped like ``weights``, complex or not."""
    pairs = zip(unpack(vector, [as_real(weight) for weight in weights], 0), weights, strict=True)
    return tuple(torch.complex(*x.unbind(-1)) if w.is_complex() else x for x, w in pairs)
