"""Reading numbers from a step's ``info``, in the forms in which environments give it."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from tensordict import TensorDictBase
from torch import Tensor

from torchrl_wpo.envs.simulator import holds_objects

_FINAL = "final_info"


class NoNumber(Exception):
    """The value, which is the argument, is not one number for each copy."""


def infos_in(after: TensorDictBase) -> Iterator[TensorDictBase]:
    """Where TorchRL's environments put such numbers: at the top, or in any group's ``"info"``."""
    yield after
    for key, value in after.items():
        if isinstance(value, TensorDictBase):
            if key == "info":
                yield value
            elif isinstance(inner := value.get("info", None), TensorDictBase):
                yield inner


def _holder(info: Any, key: str) -> tuple[Any, str]:
    """The innermost part of ``info`` that a key with dots leads to, and the rest of that key."""
    while isinstance(info, Mapping) and key not in info and "." in key:
        group, _, key = key.partition(".")
        info = info.get(group, None)
    return info, key


def number(info: Any, key: str) -> float | None:
    """The value in one copy's ``info``, or ``None`` if it has none."""
    info, key = _holder(info, key)
    return _as_number(info.get(key, None)) if isinstance(info, Mapping) else None


def _as_number(value: Any) -> float | None:
    if value is None or isinstance(value, float | int):
        return value
    return float(_as_column(value, 1))


def _as_column(value: Any, copies: int) -> Tensor:
    if holds_objects(value):
        value = np.array([_as_number(own) for own in value.flat], float)  # None becomes NaN
    try:
        column = value if isinstance(value, Tensor) else torch.from_numpy(np.array(value))
    except (TypeError, ValueError):
        raise NoNumber(value) from None
    if column.numel() not in (1, copies):
        raise NoNumber(value)
    return column.detach().to(torch.float64, copy=True).flatten().expand(copies)


def column(info: Any, key: str, copies: int) -> Tensor | None:
    """Each copy's value in a simulator's ``info``. It is NaN for a copy that gave none."""
    info, key = _holder(info, key)
    if holds_objects(info):
        numbers = [number(own, key) for own in info]
        return None if set(numbers) == {None} else _as_column(np.array(numbers, float), copies)
    if not isinstance(info, Mapping) or (value := info.get(key, None)) is None:
        return None
    values = _as_column(value, copies)
    if (given := info.get(f"_{key}", None)) is None:  # Gymnasium flags the copies that gave it
        return values
    return values.where(torch.as_tensor(given).to(values.device), torch.nan)


def column_of_step(info: Any, key: str, done: Tensor) -> Tensor | None:
    """As :func:`column`. A copy that has restarted has its last step's values in ``final_info``."""
    values = column(info, key, len(done))
    if _FINAL not in info:
        return values
    final = column(info[_FINAL], key, len(done))
    if final is None and values is None:
        return None
    last, latest = (torch.nan if x is None else x.to(done.device) for x in (final, values))
    return torch.where(done, last, latest)
