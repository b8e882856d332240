"""TensorDict keys, and checks of a batch that name the key at fault."""

from collections.abc import Iterable

from tensordict import NestedKey, TensorDictBase, unravel_key
from torch import Tensor


def as_list(keys: NestedKey | list[NestedKey]) -> list[NestedKey]:
    return keys if isinstance(keys, list) else [keys]


def as_path(key: NestedKey) -> tuple[str, ...]:
    """Return ``key`` as a flat tuple, even if it is one name."""
    return unravel_key((key, ""))[:-1]


def overlap(keys: Iterable[NestedKey], others: Iterable[NestedKey]) -> list[NestedKey]:
    """Return those of ``keys`` that are one of ``others``, or lie above or below one."""
    paths = [as_path(other) for other in others]
    return [key for key in keys if any(all(map(str.__eq__, as_path(key), x)) for x in paths)]


def require_keys(batch: TensorDictBase, keys: Iterable[NestedKey]) -> None:
    for key in keys:
        if batch.get(key, None) is None:
            raise KeyError(
                f"The batch has no {key!r}. If it goes by another name, call loss.set_keys()."
            )


def require_shape(key: NestedKey, value: Tensor, shape: tuple[int, ...]) -> None:
    if value.shape != shape:
        raise ValueError(f"{key!r} has shape {tuple(value.shape)}, and needs {tuple(shape)}.")
