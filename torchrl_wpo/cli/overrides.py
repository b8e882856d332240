"""Reading Hydra's overrides, for a run that resumes."""

from collections.abc import Iterator
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser

from torchrl_wpo._errors import RunError
from torchrl_wpo.builders.resume import saved_groups
from torchrl_wpo.builders.saved_run import SavedRun


def resumed_groups(arguments: list[str]) -> list[str]:
    """Overrides that choose the resumed run's groups, so that Hydra knows their keys."""
    given = dict(argument.split("=", 1) for argument in arguments if "=" in argument)
    try:
        groups = saved_groups(SavedRun(given["resume"].strip("'\"")))
    except (KeyError, RunError):  # no resume, or a fault that the run itself will name
        return []
    return [f"{group}={option}" for group, option in groups.items() if group not in given]


def overridden_paths(overrides: list[str]) -> list[list[str]]:
    """The path to each value that the overrides set."""
    parsed = OverridesParser.create().parse_overrides(overrides)
    return [path for o in parsed for path in _leaves(o.key_or_group.split("."), o.value())]


def _leaves(path: list[str], value: Any) -> Iterator[list[str]]:
    if isinstance(value, dict):
        for key, inner in value.items():
            yield from _leaves([*path, key], inner)
    else:
        yield path
