"""The config of a resumed run: its own, with those of the command's overrides that may change."""

from typing import Any

from torchrl_wpo._errors import RunError
from torchrl_wpo.config.parsing import GROUPS, parse_config, unknown_key
from torchrl_wpo.config.schema import Config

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


def resumed_config(stored: Config, composed: dict[str, Any], paths: list[list[str]]) -> Config:
    """``paths`` lead to the values in ``composed`` that the user has overridden."""
    values = stored.model_dump(exclude_unset=True) | stored.model_dump(include={"network"})
    for path in sorted(paths, key=len):
        if path[0] == "resume" or path[0] not in composed:  # Hydra's own, or an experiment's name
            continue
        if path[0] not in values:
            raise RunError(unknown_key(path[0]))
        *parents, name = path
        given, saved = composed, values
        for parent in parents:
            given, saved = given[parent], _section(saved, parent)
        new, old = given.get(name), saved.get(name)
        if not parents and name in GROUPS:
            new, old = given[name][GROUPS[name]], saved[name][GROUPS[name]]
        if new == old:  # a pre-empted job repeats its whole command line
            continue
        if path[0] not in _MAY_CHANGE:
            raise RunError(
                f"{'.'.join(path)} is {old} in this run, and cannot change on resume. "
                f"These can: {', '.join(_MAY_CHANGE)}."
            )
        saved[name] = given.get(name)
    return parse_config(values)


def _section(saved: dict[str, Any], key: str) -> dict[str, Any]:
    """The values below a key. There are none below one that is null, such as an encoder's."""
    below = saved.setdefault(key, {})
    return below if isinstance(below, dict) else {}
