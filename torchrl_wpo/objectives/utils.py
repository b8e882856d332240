"""Pieces that both losses use."""

from collections.abc import Iterable

from tensordict import NestedKey, TensorDictBase, unravel_key
from torch import Tensor


def as_list(keys: NestedKey | list[NestedKey]) -> list[NestedKey]:
    return keys if isinstance(keys, list) else [keys]


def as_path(key: NestedKey) -> tuple[str, ...]:
    return unravel_key((key, ""))[:-1]


def overlap(keys: Iterable[NestedKey], others: Iterable[NestedKey]) -> list[NestedKey]:
    """Those of ``keys`` that are one of ``others``, or lie above or below one."""
    paths = [as_path(other) for other in others]
    return [key for key in keys if any(all(map(str.__eq__, as_path(key), x)) for x in paths)]


def require_keys(tensordict: TensorDictBase, keys: Iterable[NestedKey]) -> None:
    """Name the first of ``keys`` that the batch lacks."""
    for key in keys:
        if tensordict.get(key, None) is None:
            raise KeyError(
                f"The batch has no {key!r}. If it goes by another name, call loss.set_keys()."
            )


def require_shape(key: NestedKey, value: Tensor, shape: tuple[int, ...]) -> None:
    if value.shape != shape:
        raise ValueError(f"{key!r} has shape {tuple(value.shape)}, and needs {tuple(shape)}.")


def with_gradient_of(value: Tensor, surrogate: Tensor) -> Tensor:
    """A loss that reads as ``value`` in the logs, and has the gradient of ``surrogate``."""
    return value.detach() + (surrogate - surrogate.detach())


def is_shipped(kind: type) -> bool:
    """Whether ``kind`` comes from torch, TorchRL, tensordict or this package, and not the user."""
    return kind.__module__.split(".")[0] in ("torch", "torchrl", "tensordict", "torchrl_wpo")
