"""Contexts in which a network runs: on other weights, without autocast, and in one thread."""

import functools
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

import torch
from tensordict import TensorDictBase
from torch import nn

from torchrl_wpo import _private

T = TypeVar("T")
_LOCKS: WeakKeyDictionary[nn.Module, Any] = WeakKeyDictionary()


def bound(network: nn.Module, params: TensorDictBase) -> Any:
    """Return a context in which ``network`` runs on ``params``. Detached ones stay detached."""
    if not torch.compiler.is_compiling() and _private.holds(network, params):  # as an actor does
        return nullcontext()
    return params.to_module(network, preserve_module_state=False)


def without_autocast(device: torch.device) -> Any:
    """Return a context in which operations keep the precision of their inputs."""
    if torch.is_autocast_enabled(device.type):
        return torch.autocast(device.type, enabled=False)
    return nullcontext()


@contextmanager
def in_float32() -> Iterator[None]:
    """Within it, new networks are float32, whatever default the user's program has set."""
    theirs = torch.get_default_dtype()
    torch.set_default_dtype(torch.float32)
    try:
        yield
    finally:
        torch.set_default_dtype(theirs)


def exclusive(actor: nn.Module) -> Any:
    """Return the lock of a loss's networks, whose weights and modes change while the loss runs."""
    if torch.compiler.is_compiling():
        return nullcontext()
    return _LOCKS.setdefault(actor, threading.RLock())


def one_at_a_time(method: Callable[..., T]) -> Callable[..., T]:
    """Make a loss's method hold the lock of the loss's networks."""

    @functools.wraps(method)
    def locked(loss: Any, *args: Any, **kwargs: Any) -> T:
        with exclusive(loss.actor_network):
            return method(loss, *args, **kwargs)

    return locked
