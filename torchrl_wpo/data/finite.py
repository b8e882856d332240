"""Stopping a run at the first NaN or infinity."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from tensordict import TensorDictBase

from torchrl_wpo._errors import RunError


class NotFinite(RunError):
    """``frame`` may be filled in by whoever knows it."""

    def __init__(self, what: str, frame: int | None = None) -> None:
        super().__init__()
        self.what, self.frame = what, frame

    def __str__(self) -> str:
        where = "" if self.frame is None else f" at frame {self.frame}"
        return f"{self.what} is not finite (NaN or infinity){where}. No checkpoint holds it."


def check_batch(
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
    faults = []
    for what, value in [*suspects, ("The reward", batch["next", "reward"])]:
        # The learner works in float32, where a large float64 is infinite.
        bad = ~value.float().isfinite().reshape(*batch.shape, -1).all(-1)
        if bad.any():
            faults.append((int(bad.mT.flatten().nonzero()[0]), what))
    if faults:
        index, what = min(faults)
        raise NotFinite(what, frames + (index + 1) * repeat)


def check_values(values: Any, name: str = "") -> None:
    """Name the first bad tensor in nested mappings."""
    if isinstance(values, Mapping):
        for key, value in values.items():
            check_values(value, f"{name}.{key}" if name else str(key))
    elif isinstance(values, torch.Tensor) and not values.isfinite().all():
        raise NotFinite(name)
