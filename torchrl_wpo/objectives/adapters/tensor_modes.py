"""Changing the tensors that a network's operations receive, without changing the network.

A mode sees a weight wherever the network keeps it, and only in the thread that entered the mode.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor
from torch.overrides import TorchFunctionMode

from torchrl_wpo.geometry.shapes import HALF, at_least_float32

_IN_PLACE = frozenset(
    getattr(Tensor, name)
    for name in dir(Tensor)
    if name == "__setitem__" or (name.endswith("_") and not name.startswith("_"))
)


def _map(change: Callable[[Tensor], Tensor], value: Any) -> Any:
    if isinstance(value, Tensor):
        return change(value)
    if type(value) in (tuple, list):
        return type(value)([_map(change, item) for item in value])
    return value


def _call(function: Any, change: Callable[[Tensor], Tensor], args: Any, kwargs: Any) -> Any:
    named = {name: _map(change, value) for name, value in (kwargs or {}).items()}
    return function(*_map(change, args), **named)


class Substitute(TorchFunctionMode):
    """Within it, each operation gets the tensors of ``new`` in place of those of ``old``."""

    def __init__(self, old: Sequence[Tensor], new: Sequence[Tensor]) -> None:
        super().__init__()
        self._new = {id(before): after for before, after in zip(old, new, strict=True)}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return _call(func, lambda tensor: self._new.get(id(tensor), tensor), args, kwargs)


class Widen(TorchFunctionMode):
    """Within it, each operation gets float32 in place of half precision."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _IN_PLACE:  # it would write to a copy
            return func(*args, **(kwargs or {}))
        return _call(func, at_least_float32, args, kwargs)


def may_meet_half(network: Any, batch: TensorDictBase) -> bool:
    """Return whether a network that was written for autocast may need :class:`Widen` without it.

    It may cast a tensor itself. The compiler cannot trace every method under a tensor mode, so
    there only the inputs are looked at.
    """
    if not torch.compiler.is_compiling():
        return True
    return any(getattr(batch.get(key, None), "dtype", None) in HALF for key in network.in_keys)
