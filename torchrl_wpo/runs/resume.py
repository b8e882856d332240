"""The config of a resumed run: its own, with those of the command's overrides that may change."""

from typing import Any

from torchrl_wpo._errors import RunError
from torchrl_wpo.builders.config import parse_config
from torchrl_wpo.config.schema import Config, unknown_key
from torchrl_wpo.runs.saved_run import SavedRun

GROUPS = {
    "algo": "name",
    "policy": "name",
    "network": "name",
    "collector": "name",
    "logger": "backend",
}
_MAY_CHANGE = (
    "total_frames",
    "device",
    "progress",
    "log_interval",
    "checkpoint",
    "collector",
    "eval",
    "logger",
    "update",
    "stop",
    "summary",
)
# These are taken with the keys that are newer than the run, so that an override finds its key.
_WHOLE = {"algo", "network", "env", "stop", "summary", "init_from"}


def saved_groups(folder: SavedRun) -> dict[str, str]:
    """The option that a run took from each of Hydra's groups."""
    saved = folder.read_config().model_dump()
    return {group: saved[group][key] for group, key in GROUPS.items()}


def resumed_config(folder: SavedRun, composed: dict[str, Any], paths: list[list[str]]) -> Config:
    """``paths`` lead to the values in ``composed`` that the user has overridden."""
    stored = folder.read_config()
    values = stored.model_dump(exclude_unset=True) | stored.model_dump(include=_WHOLE)
    for path in sorted(paths, key=len):
        if path[0] == "resume" or path[0] not in composed:  # Hydra's own, or an experiment's name
            continue
        if path[0] not in values:
            raise RunError(unknown_key(path[0]))
        *parents, leaf = path
        given, saved = composed, values
        for parent in parents:
            given, saved = given[parent], _section(saved, parent)
        new, old = given.get(leaf), saved.get(leaf)
        if not parents and leaf in GROUPS:
            new, old = given[leaf][GROUPS[leaf]], saved[leaf][GROUPS[leaf]]
        if new == old:  # a pre-empted job repeats its whole command line
            continue
        if path[0] not in _MAY_CHANGE:
            raise RunError(
                f"{'.'.join(path)} is {old} in this run, and cannot change on resume. "
                f"These can: {', '.join(_MAY_CHANGE)}."
            )
        saved[leaf] = given.get(leaf)
    return parse_config(values)


def _section(saved: dict[str, Any], key: str) -> dict[str, Any]:
    """The values below a key. There are none below one that is null, such as an encoder's."""
    below = saved.setdefault(key, {})
    return below if isinstance(below, dict) else {}
