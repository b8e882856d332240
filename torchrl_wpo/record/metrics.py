"""Gathering metrics between two rows of the log."""

from collections import defaultdict
from collections.abc import Mapping
from statistics import fmean
from typing import Any

from tensordict import TensorDictBase


class Metrics:
    """Means of the losses' outputs, and of the returns of the episodes that have ended."""

    def __init__(self) -> None:
        self._values: dict[str, list[float]] = defaultdict(list)
        self._unfinished: dict[tuple[int, int], float] = {}

    def add(self, values: Mapping[str, Any]) -> None:
        for name, value in values.items():
            self._values[f"train/{name}"].append(float(value))

    def add_episodes(self, batch: TensorDictBase) -> None:
        """Follow the episodes of ``[environments, steps]``, from one batch to the next."""
        ids = batch["collector", "traj_ids"].tolist()
        rewards, ends = (
            batch["next", key].reshape(batch.shape).tolist() for key in ("reward", "done")
        )
        for lane in range(len(ids)):
            total = self._unfinished.pop((lane, ids[lane][0]), 0.0)
            for reward, end in zip(rewards[lane], ends[lane], strict=True):
                total += reward
                if end:
                    self._values["train/return"].append(total)
                    total = 0.0
            if not ends[lane][-1]:
                self._unfinished[lane, ids[lane][-1]] = total

    def forget_episodes(self) -> None:
        """Drop those in progress, which will never end."""
        self._unfinished.clear()

    def take(self) -> dict[str, float]:
        means = {name: fmean(values) for name, values in self._values.items()}
        self._values.clear()
        return means
