"""Turning plain values into a checked config, with errors that name the key."""

import copy
import re
from functools import reduce
from typing import Any, TypeVar

from pydantic import ValidationError

from torchrl_wpo._errors import RunError
from torchrl_wpo.config.natural_recipe import FOLLOW_THE_EPOCHS
from torchrl_wpo.config.schema import Config
from torchrl_wpo.config.sizes import automatic_size
from torchrl_wpo.config.values import Schema
from torchrl_wpo.envs.actions import Action
from torchrl_wpo.migrations import upgrade_config

SchemaT = TypeVar("SchemaT", bound=Schema)
GROUPS = {
    "algo": "name",
    "policy": "name",
    "network": "name",
    "collector": "name",
    "logger": "backend",
}
"""Hydra's groups, each with the key that holds the name of the chosen option."""
SIZES = (
    "total_frames",
    "log_interval",
    "eval.interval",
    "eval.steps_without_limit",
    "checkpoint.interval",
    "algo.frames_per_batch",
    "algo.warmup_frames",
    "algo.search_frames",
    "algo.batch_size",
    "algo.replay_size",
    "algo.updates_per_step",
    "algo.n_steps",
    "algo.actor_interval",
    "algo.replay_recency",
    "algo.critic_bins",
    "algo.loss.fisher_fraction",
)
"""The keys that may follow the number of environments, or of the action's dimensions."""
AUTOMATIC = ("algo.epochs", *SIZES, *FOLLOW_THE_EPOCHS)
"""Every key whose ``auto`` a run saves as a plain value, in the order of working them out."""


def value_at(values: Any, path: list[str], absent: Any = None) -> Any:
    """The value at a path in a plain config, or ``absent`` if there is none."""
    for name in path:
        if isinstance(values, list):
            values = {str(index): x for index, x in enumerate(values)}
        values = values.get(name, absent) if isinstance(values, dict) else absent
    return values


def unknown_key(key: str) -> str:
    group, dot, _ = key.partition(".")
    where = f" of the chosen {group}" if dot and group in GROUPS else ""
    return f"{key} is not a config key{where}. The flag --cfg job lists the keys."


def parse(schema: type[SchemaT], values: Any) -> SchemaT:
    """Check plain values against a schema, and name the first key that is wrong."""
    try:
        return schema.model_validate(values)
    except ValidationError as error:
        fault = error.errors()[0]
    # The location also holds the members of unions, which are no keys.
    path, node = [], values
    for part in fault["loc"]:
        if isinstance(node, dict) and (part in node or part == fault["loc"][-1]):
            path.append(str(part))
            node = node.get(part)
    key, value = ".".join(path), fault["input"]
    if fault["type"] == "extra_forbidden":
        raise RunError(unknown_key(key))
    if fault["type"] == "missing":
        raise RunError(f"The config has no {key}.")
    if fault["type"] == "less_than_equal":
        raise RunError(
            f"{key}={float(value):,.15g} is too large: the limit is {fault['ctx']['le']:,}."
        )
    hint = " Put it in quotes." if fault["type"] == "string_type" else ""
    reason = fault["msg"].removeprefix("Value error, ").replace("Input", "it")
    raise RunError(f"{key}={value!r} is not valid: {reason}.{hint}")


def parse_config(values: Any) -> Config:
    """A run's config. A size such as ``auto`` or ``8*envs`` is 1 until :func:`resolve_sizes`."""
    values, per_env = upgrade_config(copy.deepcopy(values)), {}
    is_natural = value_at(values, ["algo", "name"]) in ("trpo", "npg")
    for key in AUTOMATIC if is_natural else SIZES:
        *parents, name = key.split(".")
        text = value_at(values, [*parents, name])
        if key in SIZES and isinstance(text, str) and "envs" in text:
            value_for(key, text, envs=1)  # so that a wrong form is refused at once
        elif text != "auto" or key == "eval.interval":  # which follows the episodes too
            continue
        section, per_env[key] = value_at(values, parents), text
        section[int(name) if name.isdigit() else name] = None if name == "regression" else 1
    cfg = parse(Config, values)
    cfg.per_env.update(per_env)
    return cfg


def resolve_sizes(cfg: Config, envs: int, is_simulator: bool, action: Action) -> None:
    """Work out the sizes for ``envs`` copies, separate or in a simulator. A run saves them."""
    for key, text in cfg.per_env.items():
        *parents, name = key.split(".")
        if text == "auto":
            value = automatic_size(key, cfg, envs, is_simulator, action)
        else:
            value = value_for(key, text, envs)
        section: Any = reduce(getattr, parents, cfg)
        if name.isdigit():
            section[int(name)] = value
        else:
            setattr(section, name, value)
    cfg.per_env.clear()
    parse(Config, cfg.model_dump())  # the numbers must keep their limits


def value_for(key: str, text: str, envs: int) -> float:
    is_ratio = key in ("algo.updates_per_step", "algo.loss.fisher_fraction")
    if match := re.fullmatch(r"\s*(\d+\.?\d*(?:e[+-]?\d+)?)\s*([*/])\s*envs\s*", text):
        number, operator = float(match[1]), match[2]
        if is_ratio:
            return number * envs if operator == "*" else number / envs
        if operator == "*" and number.is_integer():
            return int(number) * envs
    form = "a number, as in 2/envs" if is_ratio else "a whole number, as in 8*envs"
    raise RunError(f"{key}={text} is not valid: it should begin with {form}.")
