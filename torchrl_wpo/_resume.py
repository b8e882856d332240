"""The config of a resumed run: its own, with those of the command's overrides that may change."""

from collections.abc import Iterator
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser

from torchrl_wpo.trainers import config
from torchrl_wpo.trainers.errors import RunError
from torchrl_wpo.trainers.run_folder import RunFolder

_GROUPS = {"algo": "name", "policy": "name", "collector": "name", "logger": "backend"}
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
)


def saved_groups(arguments: list[str]) -> list[str]:
    """Overrides that choose the resumed run's groups, so that Hydra knows their keys."""
    given = dict(argument.split("=", 1) for argument in arguments if "=" in argument)
    try:
        saved = RunFolder(given["resume"].strip("'\"")).read_config().model_dump()
    except (KeyError, RunError):  # no resume, or a fault that the run itself will name
        return []
    return [f"{group}={saved[group][key]}" for group, key in _GROUPS.items() if group not in given]


def _leaves(path: list[str], value: Any) -> Iterator[list[str]]:
    if isinstance(value, dict):
        for key, inner in value.items():
            yield from _leaves([*path, key], inner)
    else:
        yield path


def resumed_config(
    folder: RunFolder, composed: dict[str, Any], overrides: list[str]
) -> config.Config:
    stored = folder.read_config()
    # The whole of algo, with the keys that are newer than the run.
    values = stored.model_dump(exclude_unset=True) | stored.model_dump(include={"algo"})
    parsed = OverridesParser.create().parse_overrides(overrides)
    paths = [path for o in parsed for path in _leaves(o.key_or_group.split("."), o.value())]
    for path in sorted(paths, key=len):
        if path[0] not in values:  # resume itself, or an experiment's name
            continue
        *parents, leaf = path
        given, saved = composed, values
        for parent in parents:
            given, saved = given[parent], saved.setdefault(parent, {})
        new, old = given.get(leaf), saved.get(leaf)
        if not parents and leaf in _GROUPS:
            new, old = given[leaf][_GROUPS[leaf]], saved[leaf][_GROUPS[leaf]]
        if new == old:  # a pre-empted job repeats its whole command line
            continue
        if path[0] not in _MAY_CHANGE:
            raise RunError(
                f"{'.'.join(path)} is {old} in this run, and cannot change on resume. "
                f"These can: {', '.join(_MAY_CHANGE)}."
            )
        saved[leaf] = given.get(leaf)
    return config.parse(config.Config, values)
