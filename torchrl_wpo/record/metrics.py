"""Gathering metrics between two rows of the log."""

from collections import defaultdict
from collections.abc import Mapping
from statistics import fmean
from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor


class Metrics:
    """Means of the losses' outputs, and of the returns of the episodes that have ended."""

    def __init__(self) -> None:
        self._values: dict[str, list[float]] = defaultdict(list)

    def add(self, values: Mapping[str, Any]) -> None:
        for name, value in values.items():
            self._values[f"train/{name}"].append(float(value))

    def add_episodes(self, after: TensorDictBase) -> None:
        """Take the return of each episode that ends in a collected batch's ``"next"``."""
        if returns := after["episode_reward"][after["done"]].tolist():
            self._values["train/return"] += returns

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
