"""Grouping saved runs by the settings in which they differ."""

from collections import defaultdict
from pathlib import Path
from typing import Any

from torchrl_wpo.builders.saved_run import SavedRun
from torchrl_wpo.record.curves import Curve

_LEARNING_KEYS = {"algo", "policy", "network", "env", "collector"}


def _flat(values: dict[str, Any], prefix: str = "") -> dict[str, str]:
    flat: dict[str, str] = {}
    for key, value in values.items():
        name = f"{prefix}{key}"
        flat |= _flat(value, f"{name}.") if isinstance(value, dict) else {name: str(value)}
    return flat


def _label(settings: dict[str, str], rivals: list[dict[str, str]]) -> str:
    """The algorithm, and the settings that tell it from other runs of that algorithm."""
    rivals = [rival for rival in rivals if rival["algo.name"] == settings["algo.name"]]
    apart = [
        f"{key.removesuffix('.name')}={value}"
        for key, value in settings.items()
        if any(
            rival.get(key, None if key.startswith("env.") else value) != value for rival in rivals
        )
    ]
    return " ".join([settings["algo.name"], *apart])


def group_runs(paths: list[Path], metric: str) -> dict[str, dict[str, list[Curve]]]:
    """The curves of the runs in or below ``paths``, by environment and label."""
    found = {
        scalars.parents[1].resolve() for path in paths for scalars in path.rglob("metrics/scalars")
    }
    runs = defaultdict(list)
    for folder in map(SavedRun, sorted(found)):
        if curve := folder.read_metric(metric):
            cfg = folder.read_config()
            settings = _flat(cfg.model_dump(include=_LEARNING_KEYS, exclude_unset=True))
            runs[cfg.env.title].append((settings, curve))
    panels: dict[str, dict[str, list[Curve]]] = {env: defaultdict(list) for env in runs}
    for env, members in runs.items():
        for settings, curve in members:
            panels[env][_label(settings, [rival for rival, _ in members])].append(curve)
    return panels
