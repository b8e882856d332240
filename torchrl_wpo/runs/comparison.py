"""Grouping saved runs by the settings in which they differ."""

import logging
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from torchrl_wpo._errors import RunError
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


def _settings(cfg: Config) -> dict[str, Any]:
    """All that can change what a run learns or scores, apart from its seed."""
    values = cfg.model_dump(include=_LEARNING_KEYS, exclude_unset=True)
    values["env"] = cfg.env.model_dump(exclude={"name", "factory", "from_python", "info"})
    values["eval"] = cfg.eval.model_dump(include={"max_steps", "env"})
    # Each seed may start from a run of its own, and each task has its own demonstrations.
    values |= {"stop": cfg.stop.model_dump(), "init_from": cfg.init_from is not None}
    values |= {"experiment": cfg.experiment, "demonstrations": cfg.demonstrations is not None}
    return {".".join(path): value for path, value in leaves([], values)}


def _varying(runs: Sequence[dict[str, Any]]) -> set[str]:
    return {
        key
        for key in set().union(*runs)
        if len({str(run.get(key, ...)) for run in runs if key in run or _OPEN.search(key)}) > 1
    }


def _telling(tasks: list[list[dict[str, Any]]]) -> set[str]:
    """The settings that tell arms apart, given those of each task's runs.

    An ``auto`` may follow both a swept key and the task. It is left out where the others suffice.
    """

    def arms(runs: list[dict[str, Any]], keys: Iterable[str]) -> frozenset[str]:
        return frozenset(str([run.get(key) for key in sorted(keys)]) for run in runs)

    keys = set().union(*map(_varying, tasks))
    # The share of a key's values that every task has.
    found = {key: [arms(runs, [key]) for runs in tasks] for key in sorted(keys)}
    shared = {k: len(x[0].intersection(*x)) / len(x[0].union(*x)) for k, x in found.items()}
    for key in sorted(shared, key=shared.__getitem__):
        if shared[key] < 1 and all(len(arms(x, keys - {key})) == len(arms(x, keys)) for x in tasks):
            keys.remove(key)
    return keys


@dataclass
class _Found:
    folder: SavedRun
    task: str
    seed: int
    settings: dict[str, Any]
    arm: str = ""

    @property
    def title(self) -> str:
        names = (self.settings["experiment"], self.settings["algo.name"])
        return " ".join(dict.fromkeys(filter(None, names)))

    def seconds(self, frames: Iterable[int]) -> np.ndarray:
        """The time of training so far, from the rate that each row holds since the one before."""
        rates = self.folder.read_metric("time/frames_per_second")
        if not rates:
            return np.full(len(list(frames)), np.nan)
        seconds = np.cumsum(np.diff([0, *rates]) / list(rates.values()))
        return np.interp(list(frames), [0, *rates], [0, *seconds])


def _find(paths: Iterable[str | PathLike[str]]) -> list[_Found]:
    """An arm's label is its title, and the settings that tell it from others on some task."""
    folders = set()
    for path in (Path(path).expanduser() for path in paths):
        if not path.is_dir():
            raise RunError(f"{path} is not a folder.")
        folders |= {scalars.parents[1].resolve() for scalars in path.rglob("metrics/scalars")}
    runs, rivals, apart = [], defaultdict(list), defaultdict[str, set[str]](set)
    for folder in map(SavedRun, sorted(folders)):
        cfg = folder.read_config()
        task = cfg.env.title + _EXACT * getattr(cfg.algo, "exact", False)
        runs.append(run := _Found(folder, task, cfg.seed, _settings(cfg)))
        rivals[run.title, task].append(run.settings)
    for title in {title for title, _ in rivals}:
        apart[title] = _telling([runs for (name, _), runs in rivals.items() if name == title])
    for run in runs:
        own = ((key, x) for key, x in run.settings.items() if key in apart[run.title])
        run.arm = " ".join([run.title, *(f"{key.removesuffix('.name')}={x}" for key, x in own)])
    return runs


def load_runs(*folders: str | PathLike[str]) -> pd.DataFrame:
    """Every logged value of the runs in or below these folders, with a row for each.

    The columns are ``run``, which is its folder, ``task``, ``arm``, ``seed``, ``frames``,
    ``seconds``, ``metric`` and ``value``. Each setting in which the runs differ adds a column, such
    as ``algo.lr``. An arm has the label that ``plot`` gives it.
    """
    if not (runs := _find(folders)):
        raise RunError(f"There is no run in {', '.join(map(str, folders)) or 'no folder'}.")
    keys, parts = sorted(_varying([run.settings for run in runs])), []
    for run in runs:
        names = run.folder.metric_names()
        rows = [(x, name, y) for name in names for x, y in run.folder.read_metric(name).items()]
        frames, metrics, values = zip(*rows, strict=True) if rows else ((), (), ())
        columns = {"run": str(run.folder.path), "task": run.task, "arm": run.arm, "seed": run.seed}
        columns |= {"frames": np.array(frames, int), "seconds": run.seconds(frames)}
        columns |= {"metric": pd.array(metrics, str), "value": np.array(values)}
        settings = {key: run.settings.get(key) for key in keys}
        settings = {key: str(x) if isinstance(x, list | dict) else x for key, x in settings.items()}
        parts.append(pd.DataFrame(columns | settings))
    return pd.concat(parts, ignore_index=True)


def group_runs(
    paths: list[Path], metric: str, against: str, labels: Mapping[str, str]
) -> dict[str, dict[str, list[Curve]]]:
    """The curves of the runs in or below ``paths``, by task and by arm or its new label."""
    runs, seeds = _find(paths), Counter[tuple[str, str, int]]()
    if unknown := labels.keys() - (arms := {run.arm for run in runs}):
        raise RunError(f"No arm is called {min(unknown)!r}: there are {sorted(arms)}.")
    panels: dict[str, dict[str, list[Curve]]] = defaultdict(lambda: defaultdict(list))
    for run in runs:
        logged = run.folder.read_metric(metric)
        curve: Curve = {frames: x for frames, x in logged.items() if np.isfinite(x)}
        if len(curve) < len(logged):
            _log.warning(f"{run.folder.path} has values that are not finite, which are left out.")
        if not curve:
            _log.warning(f"{run.folder.path} has not logged {metric}, so it is left out.")
            continue
        if against == "seconds":
            curve = dict(zip(seconds := run.seconds(curve), curve.values(), strict=True))
            if np.isnan(seconds).any():
                raise RunError(f"{run.folder.path} has not logged time/frames_per_second.")
        panels[run.task][label := labels.get(run.arm, run.arm)].append(curve)
        seeds[label, run.task, run.seed] += 1
    for label, task in {key[:2] for key, count in seeds.items() if count > 1}:
        _log.warning(
            f"Runs of {label} on {task} share a seed, and are drawn as one curve. If they "
            "differ in what was passed from Python, which no config shows, plot them apart."
        )
    if not panels:
        raise RunError(f"No run there has logged {metric}: see a run's metrics/scalars.")
    return panels
