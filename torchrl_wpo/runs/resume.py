"""The config of a resumed run: its own, with those of the command's overrides that may change."""

from typing import Any

from torchrl_wpo._errors import RunError
from torchrl_wpo._schema import GROUPS, follows_copies, resolved, unknown_key, value_at
from torchrl_wpo.runs.config import Config, parse_config
from torchrl_wpo.runs.unused import refuse_unused

_MAY_CHANGE = [
    "total_frames",
    "device",
    "progress",
    "summary",
    "log_interval",
    "checkpoint",
    "collector",
    "eval",
    "logger",
    "update",
    "stop",
    "callbacks",
    "algo.lr",
    "algo.lr_schedule",
    "algo.search_frames",
    "env.info",
]
_STAY_AUTO = ("algo.loss.alpha_init", "algo.loss.target_entropy", "algo.loss.ensemble")


def _may_change(key: str) -> bool:
    return any(f"{key}.".startswith(f"{free}.") for free in _MAY_CHANGE)


def _refusal(key: str, old: Any) -> RunError:
    return RunError(
        f"{key} is {old} in this run, and cannot change on resume. "
        f"These can: {', '.join(_MAY_CHANGE)}."
    )


def resumed_config(
    stored: Config, composed: dict[str, Any], paths: list[list[str]]
) -> tuple[Config, dict[str, str]]:
    """The config, and the sizes such as ``8*envs`` that :func:`check_sizes` must yet compare.

    A pre-empted job repeats its whole command line, so an override is compared with the saved value
    only once both have been parsed. ``paths`` lead to the overridden values in ``composed``.
    """
    values = stored.model_dump(exclude_unset=True) | stored.model_dump(include={"network"})
    before, keys, sizes = stored.model_dump(), [], {}
    for path in sorted(paths, key=len):
        if path[0] == "resume" or path[0] not in composed:  # Hydra's own, or a group with no key
            continue
        if path[0] not in before:
            raise RunError(unknown_key(path[0]))
        while len(path) > 1 and not isinstance(value_at(composed, ".".join(path[:-1])), dict):
            path = path[:-1]  # an index into a list stands for the list
        if path[0] == "callbacks":  # they are saved as a list, whatever names they had
            path = path[:1]
        new = value_at(composed, key := ".".join(path))
        if key in GROUPS and new[GROUPS[key]] == before[key][GROUPS[key]]:
            continue
        if key in GROUPS and not _may_change(key):
            raise _refusal(key, before[key][GROUPS[key]])
        if key == "experiment" and stored.experiment is None:  # it was saved with no name
            continue
        if key.startswith("algo.") and not _may_change(key):
            if new == "auto" and key not in _STAY_AUTO:  # it has been worked out
                continue
            if follows_copies(new) and isinstance(value_at(before, key), int | float):
                sizes[key] = new
                continue
            if isinstance(new, list):
                new = [
                    value_at(before, f"{key}.{i}", x) if x == "auto" else x
                    for i, x in enumerate(new)
                ]
        section = values
        for parent in path[:-1]:
            if not isinstance(section := section.setdefault(parent, {}), dict):
                raise _refusal(key, None)
        section[path[-1]] = new
        keys.append(key)
    cfg = parse_config(values)
    after = cfg.model_dump()
    changed = [x for x in keys if value_at(after, x) != value_at(before, x)]
    for key in changed:
        if not _may_change(key):
            raise _refusal(key, value_at(before, key))
    refuse_unused(cfg, changed)
    return cfg, sizes


def check_sizes(cfg: Config, sizes: dict[str, str], envs: int) -> None:
    """Refuse a repeated size that does not come to the saved number for ``envs`` copies."""
    for key, text in sizes.items():
        if resolved(key, text, None, envs) != (old := value_at(cfg.model_dump(), key)):
            raise _refusal(key, old)
