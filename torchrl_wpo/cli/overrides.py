"""Preparing and reading Hydra's overrides."""

import ast
import json
import os
import re
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser

from torchrl_wpo._errors import RunError
from torchrl_wpo._schema import GROUPS, leaves
from torchrl_wpo.runs.saved_run import SavedRun

_HYDRAS_FLAGS = ("cfg", "package", "info")  # the others that take a value have a hyphen
_TEXT_KEYS = (
    "resume|init_from|demonstrations|run|video|export|hydra.run.dir|hydra.sweep.dir|env.name|eval.env.name|device"
    "|logger.name|logger.project|logger.group|logger.entity"
)
_TEXT_OVERRIDE = re.compile(rf"(\+*(?:{_TEXT_KEYS}))=([^'\"].*)", re.DOTALL)
# The keys below these are the keywords of the user's own parts, so no config file lists them.
_OPEN_SECTIONS = r"network\.(?:encoder|actor|critic)|algo\.(?:loss|optimizer|replay)|callbacks"
_OPEN_KEY = re.compile(rf"\+*((?:{_OPEN_SECTIONS})(?:\.|=\{{).+)", re.DOTALL)


def from_an_agent(argument: str) -> list[str]:
    """The overrides in an argument as W&B's agent writes it: with dashes, nested, or as JSON."""
    key, sign, text = argument.removeprefix("--").partition("=")
    is_json = argument.startswith('{"')
    if not (is_json or (sign and re.fullmatch(r"\+*[\w./]+", key) and key not in _HYDRAS_FLAGS)):
        return [argument]
    if not (is_json or text.startswith(("{'", '{"'))):
        return [f"{key}={text}"]
    try:
        read = ast.literal_eval if text.startswith("{'") else json.loads
        values = json.loads(argument) if is_json else {key: read(text)}
    except (SyntaxError, ValueError) as error:
        raise RunError(f"The argument {argument} cannot be read: {error}") from error
    overrides = []
    for path, value in leaves([], values):
        key = path[0] if GROUPS.get(path[0]) == ".".join(path[1:]) else ".".join(path)
        is_bare = isinstance(value, str) and re.fullmatch(r"\w+", value) and key in GROUPS
        sign = "++" if ".kwargs." in key and not key.startswith("+") else ""
        overrides.append(
            f"{sign}{key}={value if is_bare else json.dumps(value, ensure_ascii=False)}"
        )
    return overrides


def as_hydra_reads(argument: str, sweep: bool) -> str:
    """An override in the form that makes Hydra do what its user meant."""
    # W&B's agent writes null as Python does. Elsewhere, a name may really be "None".
    is_text = _TEXT_OVERRIDE.fullmatch(argument) and "WANDB_SWEEP_ID" not in os.environ
    if not (is_text or re.search("['\"]", argument)):
        argument = re.sub(r"(?<=[=,\[ ])None(?=$|[,\]])", "null", argument)
    match = _OPEN_KEY.fullmatch(argument)
    return f"++{match[1]}" if match else _as_text(argument, sweep)


def open_swept_groups(arguments: list[str]) -> list[str]:
    """Let keys be set below a group that is swept, though its default option lacks them.

    Hydra first composes a sweep with that default. Each job's schema still refuses a wrong key.
    """
    swept = [match[1] for one in arguments if (match := re.fullmatch(r"(\w+)=.*[,(].*", one))]
    below = tuple(f"{group}." for group in swept if group in GROUPS)
    return [f"++{one}" if one.startswith(below) else one for one in arguments]


def _as_text(argument: str, sweep: bool) -> str:
    """Quote a name or a path, in which Hydra would read ``1.10`` as a number and refuse ``é``."""
    match = _TEXT_OVERRIDE.fullmatch(argument)
    if match is None or re.fullmatch(r".*?=null|(video|export)=(?i:true|false)", argument):
        return argument
    if sweep and re.fullmatch(r"choice\(.*\)", match[2]):  # as Hydra's sweepers take it
        return argument
    values = match[2].split(",") if sweep and not match[1].startswith("hydra") else [match[2]]
    escaped = (
        re.sub(r"(\\*)('|$)", lambda m: 2 * m[1] + "\\" * len(m[2]) + m[2], v) for v in values
    )
    return match[1] + "=" + ",".join(f"'{value}'" for value in escaped)


def resumed_groups(arguments: list[str]) -> list[str]:
    """Overrides that choose the resumed run's groups, so that Hydra knows their keys."""
    given = dict(argument.split("=", 1) for argument in arguments if "=" in argument)
    try:
        saved = SavedRun(given["resume"].strip("'\"")).read_config().model_dump()
    except (KeyError, RunError):  # no resume, or a fault that the run itself will name
        return []
    return [f"{group}={saved[group][key]}" for group, key in GROUPS.items() if group not in given]


def name_experiment(values: dict[str, Any], choices: Any, overrides: list[str]) -> None:
    """Put the name of the chosen experiment file, or of several, into a composed config."""
    parsed = OverridesParser.create().parse_overrides(overrides)
    asked = [one.value() for one in parsed if one.key_or_group == "experiment"]
    chosen = asked[-1] if asked else choices.get("experiment")
    if not chosen:
        return
    if isinstance(values.get("experiment"), dict):
        raise RunError(f'The file of experiment={chosen} must begin with "# @package _global_".')
    is_plain_value = asked and values.get("experiment") == chosen and "experiment" not in choices
    if is_plain_value and values["resume"] is None:
        raise RunError(
            f"No file experiment/{chosen}.yaml was found: give its folder as --config-dir."
        )
    names = chosen if isinstance(chosen, list) else [choices.get("experiment") or chosen]
    values.setdefault("experiment", "+".join(str(name).removesuffix(".yaml") for name in names))


def overridden_paths(overrides: list[str]) -> list[list[str]]:
    """The path to each value that the overrides set."""
    parsed = OverridesParser.create().parse_overrides(overrides)
    return [path for o in parsed for path, _ in leaves(o.key_or_group.split("."), o.value())]
