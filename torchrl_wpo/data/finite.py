"""Stopping a run at the first NaN or infinity."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch
from tensordict import TensorDictBase

from torchrl_wpo._errors import RunError


class NotFinite(RunError):
    def __init__(self, what: str, frame: int | None = None) -> None:
        super().__init__(what, frame)

    def __str__(self) -> str:
        what, frame = self.args
        where = "" if frame is None else f" at frame {frame}"
        return f"{what} is not finite (NaN or infinity){where}. No checkpoint holds it."


def check_rows(
    batch: TensorDictBase,
    observations: Callable[[TensorDictBase], Mapping[str, torch.Tensor]],
    frames: int,
    repeat: int,
) -> None:
    """Name the first bad observation or reward of ``[environments, steps]``, after ``frames``."""
    suspects = [
        (f"The observation {name!r}", value)
        for side in (batch["next"], batch)
        for name, value in observations(side).items()
    ]
    suspects.append(("The reward", batch["next", "reward"]))
    if _all_finite([value for _, value in suspects]):
        return
    faults = []
    for what, value in suspects:
        bad = ~value.isfinite().reshape(*batch.shape, -1).all(-1)
        if bad.any():
            faults.append((int(bad.mT.flatten().nonzero()[0]), what))
    index, what = min(faults)
    raise NotFinite(what, frames + (index + 1) * repeat)


def check_values(values: Any, name: str = "", frame: int | None = None) -> None:
    """Name the first bad tensor in nested mappings."""
    tensors = dict(_tensors(values, name))
    if not _all_finite(tensors.values()):
        raise NotFinite(next(key for key, x in tensors.items() if not _all_finite([x])), frame)


def _tensors(values: Any, name: str) -> Iterator[tuple[str, torch.Tensor]]:
    if isinstance(values, Mapping):
        for key, value in values.items():
            yield from _tensors(value, f"{name}.{key}" if name else str(key))
    elif isinstance(values, torch.Tensor):
        yield name, values


def _all_finite(tensors: Iterable[torch.Tensor]) -> bool:
    """It waits for each device once, and copies nothing, since a tensor may be the whole replay."""
    extremes: dict[torch.device, list[torch.Tensor]] = defaultdict(list)
    for tensor in tensors:
        if tensor.is_floating_point() and tensor.numel():
            extremes[tensor.device] += torch.aminmax(tensor.detach())
    return all(torch.stack(values).isfinite().all() for values in extremes.values())
