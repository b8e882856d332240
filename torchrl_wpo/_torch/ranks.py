"""Sums over the ranks of ``torch.distributed``, by which they act as one process on all their rows.

Outside :func:`together`, or with one process, every function here leaves its argument as it is.
"""

import threading
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from functools import lru_cache
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from torchrl_wpo import _private

_PATIENCE = timedelta(seconds=60)


class _Scope(threading.local):
    chosen: Any = None  # by across_ranks
    group: Any = None  # within together


_scope = _Scope()


@contextmanager
def across_ranks(group: Any = True) -> Iterator[None]:
    """Choose the ranks that share steps and running statistics within this context.

    Args:
        group: a process group, ``True`` for all ranks, or ``False`` for this process alone.
    """
    before, _scope.chosen = _scope.chosen, group
    try:
        yield
    finally:
        _scope.chosen = before


@contextmanager
def together(group: Any = None) -> Iterator[None]:
    """Within it, sums run over the ranks that the user chose, else ``group``, else all."""
    group = group if _scope.chosen is None else _scope.chosen
    if not (dist.is_available() and dist.is_initialized()) or dist.get_world_size() == 1:
        group = False
    if group is None:
        group = _all_take_part(dist.group.WORLD)
    if isinstance(group, bool):
        group = dist.group.WORLD if group else None
    before, _scope.group = _scope.group, group
    try:
        yield
    finally:
        _scope.group = before


@lru_cache(1)
def _all_take_part(world: Any) -> bool:
    """Return whether every rank learns. A sum would wait for ever for a rank that only collects."""
    store = dist.PrefixStore("torchrl_wpo", _private.default_store())
    if store.add("arrived", 1) == world.size():
        store.compare_set("answer", "", "all")
    try:
        store.wait(["answer"], _PATIENCE)
    except RuntimeError:
        store.compare_set("answer", "", "alone")
    if store.get("answer") == b"all":
        return True
    warnings.warn(
        "Some ranks of torch.distributed did not join the first update within a minute, so each "
        "process learns alone. Say which ranks learn together with "
        "torchrl_wpo.trainers.across_ranks.",
        stacklevel=2,
    )
    return False


def count() -> int:
    return 1 if _scope.group is None else _scope.group.size()


def total(part: Tensor) -> Tensor:
    """Return the sum over the ranks. Its gradient is that of this rank's ``part`` alone."""
    return part if _scope.group is None else _reduced(part, dist.ReduceOp.SUM)


def largest(part: Tensor) -> Tensor:
    return part if _scope.group is None else _reduced(part.detach(), dist.ReduceOp.MAX)


@torch.compiler.disable
def _reduced(part: Tensor, operation: Any) -> Tensor:
    whole = part.detach().clone(memory_format=torch.contiguous_format)
    dist.all_reduce(whole, operation, _scope.group)
    return whole + (part - part.detach()) if part.requires_grad else whole


def totals(parts: Sequence[Tensor]) -> Sequence[Tensor]:
    """Return each tensor's sum over the ranks, in one exchange."""
    if _scope.group is None or not parts:
        return parts
    whole = total(torch.cat([part.flatten() for part in parts]))
    pieces = whole.split([part.numel() for part in parts])
    return [piece.view_as(part).to(part.dtype) for piece, part in zip(pieces, parts, strict=True)]


def gathered(rows: Tensor) -> Tensor:
    """Return every rank's rows, in the order of the ranks."""
    if _scope.group is None:
        return rows
    rank, sizes = _scope.group.rank(), torch.zeros(count(), dtype=torch.int64, device=rows.device)
    sizes[rank] = len(rows)
    lengths = total(sizes).tolist()
    whole = rows.new_zeros(sum(lengths), *rows.shape[1:])
    whole.split(lengths)[rank].copy_(rows)
    return total(whole)


def broadcast_from_first(tensors: Sequence[Tensor]) -> None:
    """Overwrite each tensor with the first rank's.

    All travel on the first one's device, since NCCL cannot send a tensor that is on the host.
    """
    if _scope.group is None:
        return
    for tensor in tensors:
        value = tensor.detach().to(tensors[0].device, copy=True).contiguous()
        dist.broadcast(value, dist.get_global_rank(_scope.group, 0), _scope.group)
        tensor.detach().copy_(value)
