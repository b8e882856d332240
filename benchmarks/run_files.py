"""Reading the files of a run's folder, as docs/runs.md describes them."""

import json
from pathlib import Path
from typing import Any


def read_metric(folder: Path, name: str) -> list[tuple[int, float]]:
    """The metric's rows of frames and value so far, in the file's order and with any repeats."""
    path = folder / "metrics/scalars" / f"{name}.csv"
    if not path.exists():
        return []
    lines = path.read_text().split("\n")[:-1]  # a running job may not have ended its last line
    rows = (line.split(",") for line in lines)
    return [(int(frames), float(value)) for frames, value in rows]


def read_result(folder: Path) -> dict[str, Any]:
    return json.loads((folder / "result.json").read_text())


def checkpoints(folder: Path) -> list[Path]:
    """The run's checkpoints, oldest first."""
    return sorted(folder.glob("checkpoints/checkpoint-*.torchrl"))
