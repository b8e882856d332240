"""Cutting a batch along its first dimension, so that a network's activations fit in memory."""

from collections.abc import Callable
from functools import partial
from itertools import pairwise
from typing import Any, TypeVar

import torch
from tensordict import TensorDictBase
from torch import nn
from torch.utils.checkpoint import checkpoint, set_checkpoint_early_stop
from torchrl.modules import set_recurrent_mode

T = TypeVar("T")
WHOLE = slice(None)


def has_memory(network: nn.Module) -> bool:
    """Return whether ``network`` reads the batch's last dimension as time."""
    if "is_init" in getattr(network, "in_keys", ()):
        return True
    return any(isinstance(module, nn.RNNBase) for module in network.modules())


def is_one_sequence(batch: TensorDictBase, network: nn.Module) -> bool:
    """Return whether ``network`` reads the rows as consecutive steps, which cannot be reordered."""
    return batch.ndim == 1 and has_memory(network)


def cut(batch: TensorDictBase, size: int | None, network: nn.Module) -> list[slice]:
    """Return slices of at most ``size`` rows. An episode that ``network`` remembers is not cut."""
    if size is None or batch.ndim == 0 or len(batch) <= size:
        return [WHOLE]
    if not is_one_sequence(batch, network):
        return [slice(start, start + size) for start in range(0, len(batch), size)]
    is_init = batch.get("is_init", None)
    if is_init is None:
        return [WHOLE]
    starts = is_init.reshape(len(batch), -1).all(-1).nonzero().flatten().tolist()
    edges = [0]
    for start, end in pairwise([*starts, len(batch)]):
        if start > edges[-1] and end - edges[-1] > size:
            edges.append(start)
    return [slice(*pair) for pair in pairwise([*edges, len(batch)])]


def map_chunks(
    function: Callable[[TensorDictBase], T],
    batch: TensorDictBase,
    size: int | None,
    network: nn.Module,
) -> list[T]:
    """Return ``function`` of each chunk, with one chunk's activations in memory at a time."""
    rows = cut(batch, size, network)
    if len(rows) == 1:
        return [function(batch)]
    return [checkpointed(partial(function, batch[part]), batch) for part in rows]


def checkpointed(function: Callable[[], T], batch: TensorDictBase) -> T:
    """Return ``function()``, which keeps no activations, and runs again in the backward pass."""

    def run(*_: Any) -> T:
        with set_recurrent_mode(True):  # the loss that set this mode may have returned by then
            return function()

    if not torch.is_grad_enabled():
        return run()
    # It draws the same random numbers again only on the devices of its arguments.
    devices = {x.device for x in batch.values(True, True)}
    with set_checkpoint_early_stop(False):  # it stops by an exception, which TensorDict intercepts
        return checkpoint(run, *(torch.empty(0, device=x) for x in devices), use_reentrant=False)
