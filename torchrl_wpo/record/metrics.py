"""Gathering metrics between two rows of the log."""

from collections import defaultdict
from collections.abc import Mapping
from statistics import fmean
from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor

from torchrl_wpo.data.sequences import episode_numbers


class Metrics:
    """Means of the losses' outputs, and of the returns of the episodes that have ended."""

    def __init__(self) -> None:
        self._values: dict[str, list[float]] = defaultdict(list)
        self._unfinished: tuple[Tensor, Tensor] | None = None  # episodes, and their returns so far

    def add(self, values: Mapping[str, Any]) -> None:
        for name, value in values.items():
            self._values[f"train/{name}"].append(float(value))

    def add_episodes(self, batch: TensorDictBase) -> None:
        """Follow the episodes of ``[environments, steps]``, from one batch to the next."""
        if (sums := batch.get(("next", "episode_reward"), None)) is not None:
            if whole := sums[batch["next", "done"]].tolist():
                self._values["train/return"] += whole
            return
        episodes = episode_numbers(batch["collector", "traj_ids"]).flatten()
        rewards, ends = (batch["next", key].flatten() for key in ("reward", "done"))
        last = episodes[ends]
        if self._unfinished is not None:
            episodes, rewards = map(
                torch.cat, zip(self._unfinished, (episodes, rewards), strict=True)
            )
        episodes, places = episodes.unique(return_inverse=True)
        returns = rewards.new_zeros(len(episodes)).index_add(0, places, rewards)
        ended = torch.isin(episodes, last)
        self._unfinished = episodes[~ended], returns[~ended]
        if len(last):
            self._values["train/return"] += returns[ended].tolist()

    def forget_episodes(self) -> None:
        """Drop those in progress, which will never end."""
        self._unfinished = None

    def take(self) -> dict[str, float]:
        means = {name: fmean(values) for name, values in self._values.items()}
        self._values.clear()
        return means


def covariance_metrics(distribution: Any) -> dict[str, Tensor]:
    """Means over the states, or nothing if the policy has no covariance between actions.

    ``policy_correlation`` is the largest size of a correlation between two actions.
    ``policy_condition`` is the scale in the widest direction over that in the narrowest.
    """
    unsquashed = getattr(distribution, "base_dist", distribution)
    if (covariance := getattr(unsquashed, "covariance_matrix", None)) is None:
        return {}
    covariance = covariance.double().cpu()
    scale = covariance.diagonal(dim1=-2, dim2=-1).sqrt()
    correlation = (covariance / scale.unsqueeze(-1) / scale.unsqueeze(-2)).tril(-1)
    spectrum = torch.linalg.eigvalsh(covariance)
    return {
        "policy_correlation": correlation.abs().amax((-2, -1)).mean(),
        "policy_condition": (spectrum[..., -1] / spectrum[..., 0]).sqrt().mean(),
    }
