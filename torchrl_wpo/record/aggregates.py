"""Comparing arms across tasks, with the statistics of Agarwal et al. (2021)."""

from collections.abc import Callable, Mapping, Sequence
from itertools import combinations
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from scipy import stats

from torchrl_wpo._files import staged
from torchrl_wpo.record.curves import Groups, as_text, style_of

Tasks = Sequence[np.ndarray]
"""An arm's normalised scores in each task, as ``[runs, ...]``."""
Estimate = tuple[Any, Any, Any]
"""A statistic, and the ends of its 95% interval."""
_RESAMPLES, _POINTS = 2000, 41


def _stratified(statistic: Callable[..., Any], *arms: Tasks) -> Estimate:
    """The runs are drawn again within each task, and apart for each arm."""
    rng = np.random.default_rng(0)
    if all(len(runs) == 1 for arm in arms for runs in arm):  # one seed shows no spread
        return (value := statistic(*arms)), value * np.nan, value * np.nan
    draws = [
        statistic(*([rng.choice(runs, len(runs)) for runs in arm] for arm in arms))
        for _ in range(_RESAMPLES)
    ]
    return statistic(*arms), *np.percentile(draws, [2.5, 97.5], axis=0)


def interquartile_mean(arm: Tasks) -> Estimate:
    return _stratified(lambda tasks: stats.trim_mean(np.concatenate(tasks), 0.25), arm)


def profile(arm: Tasks, levels: np.ndarray) -> Estimate:
    """The share of a task's runs that pass each level, as a mean over the tasks."""
    passes = [runs[:, None] > levels for runs in arm]
    return _stratified(lambda tasks: np.mean([runs.mean(0) for runs in tasks], 0), passes)


def chance_to_beat(one: Tasks, other: Tasks) -> Estimate:
    """That a run of ``one`` scores more than a run of ``other`` on a task. A tie counts half."""

    def chance(*arms: Tasks) -> Any:
        return (
            0.5 + np.mean([np.sign(x[:, None] - y).mean() for x, y in zip(*arms, strict=True)]) / 2
        )

    return _stratified(chance, one, other)


class Aggregates:
    """The normalised scores of those arms that have run every task.

    Args:
        panels: the curves of each task and arm.
        ranges: the values that count as 0 and 1 in some tasks. In any other they are the least
            and the greatest value that a run has logged.

    Attributes:
        scores: each arm's interquartile mean of its runs' last scores.
        chances: for pairs of arms, the probability that the first beats the second. Among more
            than four arms, the first is always the best.
    """

    def __init__(self, panels: Mapping[str, Groups], ranges: Mapping[str, Sequence[float]]) -> None:
        labels = [x for x in next(iter(panels.values())) if all(x in y for y in panels.values())]
        self._curves: dict[str, list[list[Any]]] = {label: [] for label in labels}
        for task, groups in panels.items():
            values = [x for curves in groups.values() for curve in curves for x in curve.values()]
            low, high = ranges.get(task, (min(values), max(values)))
            for label in labels:
                scaled = [
                    (list(curve), (np.array(list(curve.values())) - low) / (high - low or 1))
                    for curve in groups[label]
                ]
                self._curves[label].append(scaled)
        self._last = {label: self._at(label, np.inf) for label in labels}
        self.scores = {label: interquartile_mean(arm) for label, arm in self._last.items()}
        ranked = sorted(labels, key=lambda label: -self.scores[label][0])
        pairs = [x for x in combinations(ranked, 2) if len(ranked) <= 4 or x[0] == ranked[0]]
        self.chances = {x: chance_to_beat(self._last[x[0]], self._last[x[1]]) for x in pairs}

    def _at(self, label: str, places: Any) -> Tasks:
        return [np.array([np.interp(places, *run) for run in runs]) for runs in self._curves[label]]

    def save(self, path: Path, xlabel: str, order: Sequence[str]) -> None:
        """Four panels. A label's place in ``order`` decides its colour."""
        figure = Figure(figsize=(11, 7 + 0.25 * len(self.chances)), layout="constrained")
        (curves, profiles), (scores, chances) = figure.subplots(2, 2, height_ratios=(2, 1))
        last = np.concatenate([runs for arm in self._last.values() for runs in arm])
        levels = np.linspace(min(last.min(), 0), max(last.max(), 1), 4 * _POINTS)
        for label, arm in self._last.items():
            spans = np.array([(x[0], x[-1]) for runs in self._curves[label] for x, _ in runs])
            start, end = spans[:, 0].max(), spans[:, 1].min()  # where every run has data
            places, style = (
                np.linspace(start, end, _POINTS * (start <= end)),
                style_of(label, order),
            )
            for axes, x, (line, *band) in [
                (curves, places, interquartile_mean(self._at(label, places))),
                (profiles, levels, profile(arm, levels)),
            ]:
                axes.plot(x, line, label=as_text(label), **style)
                axes.fill_between(x, *band, color=style["color"], alpha=0.2, lw=0)
        pairs = {f"{one} over {other}": x for (one, other), x in self.chances.items()}
        for axes, estimates in ((scores, self.scores), (chances, pairs)):
            for row, (label, (value, low, high)) in enumerate(estimates.items()):
                colour = style_of(label, order)["color"] if axes is scores else "0.3"
                axes.plot([low, high], [row, row], [value], [row], "o", color=colour)
            axes.set_yticks(range(len(estimates)), list(map(as_text, estimates)))
            axes.set_ylim(max(len(estimates), 1) - 0.5, -0.5)
        curves.set(xlabel=xlabel, ylabel="interquartile mean of the normalised score")
        profiles.set(xlabel="final normalised score", ylabel="share of the runs above that score")
        scores.set(xlabel="interquartile mean of the final normalised score")
        chances.set(xlabel="probability of improvement", xlim=(-0.03, 1.03))
        chances.axvline(0.5, color="0.6", linestyle=":")
        curves.legend(fontsize="small")
        for axes in figure.axes:
            axes.grid(alpha=0.3)
        with staged(path) as stage:
            figure.savefig(stage, dpi=110, format=path.suffix[1:] or "png")
