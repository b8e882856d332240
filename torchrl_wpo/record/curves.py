"""Pictures of learning curves."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure

Curve = Mapping[int, float]


def draw_groups(axes: Any, groups: Mapping[str, Sequence[Curve]]) -> None:
    """Each group's mean, in a band from its least to its greatest, where all its runs have data."""
    for label, curves in groups.items():
        first, last = max(min(curve) for curve in curves), min(max(curve) for curve in curves)
        frames = sorted({x for curve in curves for x in curve if first <= x <= last})
        values = np.array(
            [np.interp(frames, list(curve), list(curve.values())) for curve in curves]
        )
        label = label.replace("$", r"\$") + (f" ({len(curves)} runs)" if len(curves) > 1 else "")
        (line,) = axes.plot(frames, values.mean(0), marker=".", label=label)
        axes.fill_between(
            frames, values.min(0), values.max(0), color=line.get_color(), alpha=0.2, lw=0
        )
    axes.grid(alpha=0.3)
    if groups:
        axes.legend(fontsize="small")


def save_curves(
    path: Path, panels: Mapping[str, Mapping[str, Sequence[Curve]]], xlabel: str, ylabel: str
) -> None:
    """One panel for each title. A gap is drawn on a log scale."""
    columns = min(len(panels), 3)
    rows = -(-len(panels) // columns)
    figure = Figure(figsize=(5.5 * columns, 4 * rows), layout="constrained")
    for index, (title, groups) in enumerate(panels.items()):
        axes = figure.add_subplot(rows, columns, index + 1, xlabel=xlabel, ylabel=ylabel)
        axes.set_title(title, parse_math=False)
        draw_groups(axes, groups)
        if ylabel.endswith("gap"):
            axes.set_yscale("symlog", linthresh=1e-12)
    figure.savefig(path, dpi=110)
