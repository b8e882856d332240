"""Pictures of learning curves."""

import textwrap
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.transforms import ScaledTranslation

from torchrl_wpo._files import staged

Curve = Mapping[Any, float]
Groups = Mapping[str, Sequence[Curve]]
Statistic = Callable[[np.ndarray], tuple[Any, Any, Any]]
"""From ``[runs, points]``, a line and the two edges of its band."""

_COLOURS, _DASHES = 10, ("-", "--", ":", "-.")
_LABEL_WIDTH, _LEGEND_LINE_INCHES = 54, 0.19
_MOST_POINTS = 500  # of a group, since each is resampled


def mean_and_range(values: np.ndarray) -> tuple[Any, Any, Any]:
    return values.mean(0), values.min(0), values.max(0)


def interquartile_mean(values: np.ndarray) -> tuple[Any, Any, Any]:
    """The mean of the middle half of the runs, and its 95% bootstrap interval.

    Agarwal et al. (2021) recommend it, since one lucky or failed seed does not move it.
    """
    from scipy import stats  # it takes a second, which training should not wait for

    middle = partial(stats.trim_mean, proportiontocut=0.25)
    if len(values) == 1:
        return mean_and_range(values)
    options = {"vectorized": True, "n_resamples": 2000, "method": "percentile", "batch": 100}
    interval = stats.bootstrap([values], middle, rng=0, **options).confidence_interval
    return middle(values), *interval


def final_scores(panels: Mapping[str, Groups]) -> list[tuple[Any, ...]]:
    """A row for each group: its names, its runs, their ends, and their last values' statistic."""
    rows = []
    for title, groups in panels.items():
        for label, curves in groups.items():
            ends = [max(curve) for curve in curves]
            last = np.array([curve[end] for curve, end in zip(curves, ends, strict=True)])
            score, *interval = interquartile_mean(last)
            span = " to ".join(dict.fromkeys(f"{end:.0f}" for end in (min(ends), max(ends))))
            interval = interval if len(curves) > 1 else [np.nan] * 2
            rows.append((title, label, len(curves), span, score, *interval))
    return rows


def arms_of(panels: Mapping[str, Groups]) -> list[str]:
    return list(dict.fromkeys(label for groups in panels.values() for label in groups))


def style_of(label: str, order: Sequence[str]) -> dict[str, str]:
    dashes, colour = divmod(order.index(label), _COLOURS)
    return {"color": f"C{colour}", "linestyle": _DASHES[dashes % len(_DASHES)]}


def as_text(label: str) -> str:
    """Matplotlib would read text between dollar signs as mathematics, and hide a leading _."""
    label = "\N{ZERO WIDTH SPACE}" * label.startswith("_") + label.replace("$", r"\$")
    return textwrap.fill(label, _LABEL_WIDTH)


def draw_groups(
    axes: Any, groups: Groups, statistic: Statistic = mean_and_range, order: Sequence[str] = ()
) -> None:
    """A line in a band for each group, where all its runs have data.

    A label's place in ``order`` decides its colour and its dashes.
    """
    for label, curves in groups.items():
        first, last = max(min(curve) for curve in curves), min(max(curve) for curve in curves)
        frames = sorted({x for curve in curves for x in curve if first <= x <= last})
        if len(curves) > 1:
            frames = frames[:: -1 - len(frames) // _MOST_POINTS][::-1]
        values = [np.interp(frames, list(curve), list(curve.values())) for curve in curves]
        line, *band = statistic(np.array(values)) if frames else ([], [], [])
        style, runs = style_of(label, order or list(groups)), f" ({len(curves)} runs)"
        axes.plot(
            frames, line, marker=".", label=as_text(label + runs * (len(curves) > 1)), **style
        )
        axes.fill_between(frames, *band, color=style["color"], alpha=0.2, lw=0)
    axes.grid(alpha=0.3)
    if groups:  # below the panel, where it hides no curve
        place = {"loc": "upper left", "bbox_to_anchor": (0, 0), "borderaxespad": 0}
        below = axes.transAxes + ScaledTranslation(0, -0.55, axes.figure.dpi_scale_trans)
        axes.legend(fontsize="small", frameon=False, handlelength=3, bbox_transform=below, **place)


def save_curves(
    path: Path,
    panels: Mapping[str, Groups],
    xlabel: str | Callable[[str], str],
    ylabel: str,
    statistic: Statistic = mean_and_range,
) -> None:
    """One panel for each title, of which ``xlabel`` may be a function. A gap has a log scale."""
    columns = min(len(panels), 3)
    rows = -(-len(panels) // columns)
    lines = max(
        sum(len(textwrap.wrap(f"{x} (99 runs)", _LABEL_WIDTH)) for x in group)
        for group in panels.values()
    )
    height = rows * (4 + _LEGEND_LINE_INCHES * lines)
    figure = Figure(figsize=(5.5 * columns, height), layout="constrained")
    for index, (title, groups) in enumerate(panels.items()):
        unit = xlabel if isinstance(xlabel, str) else xlabel(title)
        axes = figure.add_subplot(rows, columns, index + 1, xlabel=unit, ylabel=ylabel)
        axes.set_title(title, parse_math=False)
        draw_groups(axes, groups, statistic, arms_of(panels))
        if ylabel.endswith("gap"):
            axes.set_yscale("symlog", linthresh=1e-12)
    with staged(path) as stage:
        figure.savefig(stage, dpi=110, format=path.suffix[1:] or "png")
