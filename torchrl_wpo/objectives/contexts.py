"""The conditions under which the losses run a user's networks."""

import functools
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any, Generic, TypeVar
from weakref import WeakKeyDictionary

import torch
from tensordict import TensorDictBase
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from torchrl_wpo import _private
from torchrl_wpo._torch.autodiff import may_read
from torchrl_wpo._torch.tensor_modes import Widen
from torchrl_wpo.geometry.shapes import HALF

T = TypeVar("T")
_LOCKS: WeakKeyDictionary[nn.Module, Any] = WeakKeyDictionary()


def bound(network: nn.Module, params: TensorDictBase) -> Any:
    """Within it, ``network`` runs on ``params``."""
    return params.to_module(network, preserve_module_state=False)


def bound_unless_there(network: nn.Module, params: Any) -> Any:
    """The same, for a loss's ``TensorDictParams``. An actor usually holds these very tensors."""
    eager = not torch.compiler.is_compiling()
    if eager and isinstance(params, nn.Module) and _private.holds(network, params):
        return nullcontext()
    return bound(network, params)


def exclusive(actor: nn.Module) -> Any:
    """A lock for a loss's networks, whose weights and modes change while the loss runs."""
    if torch.compiler.is_compiling():
        return nullcontext()
    return _LOCKS.setdefault(actor, threading.RLock())


def one_at_a_time(method: Callable[..., T]) -> Callable[..., T]:
    """Makes a loss's method hold that lock."""

    @functools.wraps(method)
    def locked(loss: Any, *args: Any, **kwargs: Any) -> T:
        with exclusive(loss.actor_network):
            return method(loss, *args, **kwargs)

    return locked


def without_autocast(device: torch.device) -> Any:
    """Within it, operations keep the precision of their inputs."""
    if torch.is_autocast_enabled(device.type):
        return torch.autocast(device.type, enabled=False)
    return nullcontext()


def may_meet_half(network: Any, batch: TensorDictBase) -> bool:
    """Whether a network that was written for autocast may need :func:`widened` without it.

    It may cast a tensor itself. The compiler cannot trace every method under a tensor mode, so
    there only the inputs are looked at.
    """
    if not torch.compiler.is_compiling():
        return True
    return any(getattr(batch.get(key, None), "dtype", None) in HALF for key in network.in_keys)


def widened(active: bool) -> Any:
    """If ``active``, operations within it get float32 in place of half precision."""
    return Widen() if active else nullcontext()


class Objective:
    """A scalar function of an actor's present weights, for a line search.

    Args:
        function: gives the scalar, inside ``context()``.
        context: makes the conditions under which the networks run.

    Attributes:
        kl: where the function measures it, the mean KL of its last policy from its first.
    """

    kl: Tensor | None = None

    def __init__(self, function: Callable[[], Tensor], context: Callable[[], Any]) -> None:
        self._function, self._context, self._inside = function, context, False

    @contextmanager
    def held(self) -> Iterator[None]:
        """Take a gradient inside it, since a checkpointed layer runs again in a backward pass."""
        inside = self._inside
        with nullcontext() if inside else self._context():
            self._inside = True
            try:
                yield
            finally:
                self._inside = inside

    def __call__(self) -> Tensor:
        with self.held():
            return self._function()


class SameNoise(Generic[T]):
    """``function``, whose later calls draw the random numbers that its first call drew.

    Some networks are random in any mode. A solve or a search must see one function throughout.

    Args:
        function: runs a network.
        like: a tensor on its device.
    """

    def __init__(self, function: Callable[[], T], like: Tensor) -> None:
        self._function, self._like = function, like
        self._first: list[Tensor] | None = None

    def __call__(self) -> T:
        if not may_read(self._like):
            return self._function()
        generators = [torch.default_generator]
        if self._like.is_cuda:
            generators += torch.cuda.default_generators
        now = [generator.get_state() for generator in generators]
        if self._first is None:
            self._first = now
            return self._function()
        try:
            for generator, state in zip(generators, self._first, strict=True):
                generator.set_state(state)
            return self._function()
        finally:
            for generator, state in zip(generators, now, strict=True):
                generator.set_state(state)


@contextmanager
def unfused(network: nn.Module) -> Iterator[None]:
    """Within it, a network avoids the fused kernels that lack a second derivative."""
    with ExitStack() as stack:
        stack.enter_context(sdpa_kernel(SDPBackend.MATH))
        if any(isinstance(module, nn.RNNBase) for module in network.modules()):
            libraries: tuple[Any, ...] = (torch.backends.cudnn, torch.backends.mkldnn)
            for library in libraries:
                stack.callback(setattr, library, "enabled", library.enabled)
                library.enabled = False
        yield
