"""Gathering metrics between two rows of the log."""

import logging
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchrl_wpo.envs.reports import RETURN, SUCCESS

_log = logging.getLogger(__name__)
_RECENT_EPISODES = 10


def has_given(values: Any) -> bool:
    """Whether any of some episodes has reported a value."""
    return not np.isnan(np.asarray(values)).all()


def episode_means(episodes: Mapping[str, Any], has_success: bool) -> dict[str, float]:
    """The mean of each report, over the episodes that gave it.

    In a task that is known to report success, an episode that does not has failed.
    """
    columns = {name: np.asarray(values) for name, values in episodes.items() if len(values)}
    if SUCCESS in columns and has_success:
        columns[SUCCESS] = np.nan_to_num(columns[SUCCESS])
    return {name: float(np.nanmean(x)) for name, x in columns.items() if has_given(x)}


class Metrics:
    """Means of the losses' outputs, and of the reports of the episodes that have ended.

    Args:
        reported: the names of those reports.

    Attributes:
        latest_evaluation: plain values that describe it, for a resumed run.
    """

    def __init__(self, reported: Sequence[str]) -> None:
        self._reported = reported
        self.latest_evaluation: dict[str, Any] = {}
        self._given: set[str] = set()
        self._unread: list[tuple[Tensor, Tensor]] = []  # they stay on their device until needed
        self._values: dict[str, list[float]] = defaultdict(list)
        self._episodes: dict[str, list[float]] = defaultdict(list)
        self._recent: dict[str, list[float]] = defaultdict(list)
        self._unfinished: dict[str, list[float]] = {}

    def add(self, values: Mapping[str, Any]) -> None:
        for name, value in values.items():
            self._values[f"learner_{name}" if name in self._reported else name].append(float(value))

    def add_episodes(self, ended: Tensor, unfinished: Tensor) -> None:
        """Take the reports, ``[episodes, columns]``, of a batch's episodes."""
        self._unread.append((ended, unfinished.clone()))

    def _read(self) -> None:
        for ended, unfinished in self._unread:
            kept = max(_RECENT_EPISODES, len(ended))
            for name, values in zip(self._reported, ended.mT.tolist(), strict=True):
                self._episodes[name] += values
                self._recent[name] = (self._recent[name] + values)[-kept:]
            self._note(self._recent)
            if not self._recent[RETURN]:
                self._unfinished = dict(zip(self._reported, unfinished.mT.tolist(), strict=True))
        self._unread.clear()

    @property
    def given(self) -> set[str]:
        """The names of the reports that some episode has given."""
        self._read()
        return self._given

    def _note(self, episodes: Mapping[str, Any]) -> None:
        self._given |= {name for name, values in episodes.items() if has_given(values)}

    def take(self) -> dict[str, float]:
        self._read()
        means = {name: fmean(values) for name, values in self._values.items()}
        means |= episode_means(self._episodes, SUCCESS in self.given)
        self._values.clear()
        self._episodes.clear()
        return {f"train/{name}": mean for name, mean in means.items()}

    def of_evaluation(self, episodes: Mapping[str, Any]) -> dict[str, float]:
        self._note(episodes)
        means = episode_means(episodes, SUCCESS in self.given)
        return {RETURN: math.nan, "return_std": float(np.std(list(episodes[RETURN])))} | means

    def of_recent_episodes(self) -> dict[str, float]:
        """As for an evaluation, over the latest ten in training, or all of the last batch's."""
        self._read()
        if self._recent[RETURN]:
            return self.of_evaluation(self._recent)
        _log.warning("No training episode has ended, so the result is that of unfinished ones.")
        return self.of_evaluation(self._unfinished or {RETURN: [math.nan]})

    def state_dict(self) -> dict[str, Any]:
        self._read()
        parts = {"values": self._values, "episodes": self._episodes, "recent": self._recent}
        state = {name: dict(part) for name, part in parts.items()}
        state["latest_evaluation"] = self.latest_evaluation
        return state | {"unfinished": self._unfinished, "given": sorted(self.given)}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.latest_evaluation = state_dict.get("latest_evaluation", {})
        self._values.update(state_dict["values"])
        self._episodes.update(state_dict["episodes"])
        self._recent.update(state_dict["recent"])
        self._unfinished, self._given = state_dict["unfinished"], set(state_dict["given"])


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
