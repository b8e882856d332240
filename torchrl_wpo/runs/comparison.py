"""Grouping saved runs by the settings in which they differ."""

import logging
import re
from collections import defaultdict
from pathlib import Path

from torchrl_wpo._schema import leaves
from torchrl_wpo.record.curves import Curve
from torchrl_wpo.runs.config import Config
from torchrl_wpo.runs.saved_run import SavedRun

_log = logging.getLogger(__name__)
_LEARNING_KEYS = {"algo", "policy", "network", "collector", "update", "total_frames"}
_EXACT = " (exact)"
# A run that lacks such a key differs from one that has it. Other keys follow from a group's name.
_OPEN = re.compile(r"env\.|algo\.(loss|optimizer|replay)|network\.(encoder|actor|critic)")


def unit_of(title: str) -> str:
    """What the runs of a panel count."""
    return "iterations" if title.endswith(_EXACT) else "frames"


def _settings(cfg: Config) -> dict[str, str]:
    """All that can change what a run learns or scores, apart from its seed."""
    values = cfg.model_dump(include=_LEARNING_KEYS, exclude_unset=True)
    values["env"] = cfg.env.model_dump(exclude={"name", "factory", "from_python", "info"})
    values["eval"] = cfg.eval.model_dump(include={"max_steps", "env"})
    values |= {"experiment": cfg.experiment, "demonstrations": cfg.demonstrations}
    # Each seed may start from a run of its own.
    values |= {"stop": cfg.stop.model_dump(), "init_from": cfg.init_from is not None}
    return {".".join(path): str(value) for path, value in leaves([], values)}


def _label(settings: dict[str, str], rivals: list[dict[str, str]]) -> str:
    """Any experiment, the algorithm, and the settings that tell it from other runs of those."""
    title = ("experiment", "algo.name")
    rivals = [rival for rival in rivals if all(rival[key] == settings[key] for key in title)]
    apart = [
        f"{key.removesuffix('.name')}={value}"
        for key, value in settings.items()
        if any(rival.get(key, None if _OPEN.search(key) else value) != value for rival in rivals)
    ]
    return " ".join([*(settings[key] for key in title if settings[key] != "None"), *apart])


def group_runs(paths: list[Path], metric: str) -> dict[str, dict[str, list[Curve]]]:
    """The curves of the runs in or below ``paths``, by environment and label."""
    found = {
        scalars.parents[1].resolve() for path in paths for scalars in path.rglob("metrics/scalars")
    }
    runs = defaultdict(list)
    for folder in map(SavedRun, sorted(found)):
        if curve := folder.read_metric(metric):
            cfg = folder.read_config()
            exact = getattr(cfg.algo, "exact", False)
            title = cfg.env.title + _EXACT if exact else cfg.env.title
            runs[title].append((_settings(cfg), cfg.seed, curve))
        else:
            _log.warning(f"{folder.path} has not logged {metric}, so it is left out.")
    panels: dict[str, dict[str, list[Curve]]] = {env: defaultdict(list) for env in runs}
    for env, members in runs.items():
        seeds = defaultdict(list)
        for settings, seed, curve in members:
            label = _label(settings, [rival for rival, *_ in members])
            panels[env][label].append(curve)
            seeds[label].append(seed)
        for label in (label for label, used in seeds.items() if len(set(used)) < len(used)):
            _log.warning(
                f"Runs of {label} on {env} share a seed, and are drawn as one curve. If they "
                "differ in what was passed from Python, which no config shows, plot them apart."
            )
    return panels
