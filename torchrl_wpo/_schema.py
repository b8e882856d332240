"""The kinds of value that a config holds, and checking it with errors that name the key."""

import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

import pydantic
from hydra.errors import InstantiationException
from hydra.utils import instantiate
from pydantic import BeforeValidator, Field

from torchrl_wpo._errors import RunError, locate

_PACKAGE = Path(__file__).parent
CONF = _PACKAGE / "conf" if (_PACKAGE / "conf").is_dir() else _PACKAGE.parent / "conf"
GROUPS = dict.fromkeys(["algo", "policy", "network", "collector"], "name") | {"logger": "backend"}
"""Hydra's groups, each with the key that holds the name of the chosen option."""
T = TypeVar("T")
SchemaT = TypeVar("SchemaT", bound="Schema")


class Schema(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(extra="forbid", allow_inf_nan=False)


def _not_boolean(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("it should be a number")
    return value


def as_list(value: Any) -> Any:
    if value is None:  # as YAML reads a key whose entries have all been commented out
        return []
    return list(value) if isinstance(value, list | tuple) else [value]


def _as_target(value: Any) -> Any:
    value = {"_target_": value} if isinstance(value, str) else value
    if not (isinstance(value, dict) and isinstance(value.get("_target_"), str)):
        raise ValueError("it should be an import path, or have one as its _target_")
    return value


def _unless_auto(value: Any, check: Callable[[Any], Any]) -> Any:
    return value if value == "auto" else check(value)


def follows_copies(value: Any) -> bool:
    return isinstance(value, str) and "envs" in value


def _unless_per_copy(value: Any, check: Callable[[Any], Any]) -> Any:
    return value if follows_copies(value) else check(value)


Natural = Annotated[int, Field(ge=0, lt=2**63), BeforeValidator(_not_boolean)]
Count = Annotated[Natural, Field(gt=0)]
Size = Annotated[Count, Field(le=100_000)]
Number = Annotated[float, BeforeValidator(_not_boolean)]
NonNegative = Annotated[float, Field(ge=0), BeforeValidator(_not_boolean)]
Positive = Annotated[NonNegative, Field(gt=0)]
Share = Annotated[NonNegative, Field(le=1)]
PositiveShare = Annotated[Share, Field(gt=0)]
Switch = Literal["auto"] | bool
Target = Annotated[dict[str, Any], BeforeValidator(_as_target)]
Auto = Annotated[T, pydantic.WrapValidator(_unless_auto), pydantic.PlainSerializer(lambda x: x)]
"""A value that may be ``auto``, until :func:`resolved` has given it one."""
PerCopy = Annotated[Auto[T], pydantic.WrapValidator(_unless_per_copy)]
"""One that may also follow the number of environments, as ``8*envs`` and ``2/envs`` do."""


def resolved(key: str, value: Any, automatic: Any, copies: int) -> Any:
    """The value of a key, with ``automatic`` in place of ``auto`` and ``copies`` for ``envs``."""
    if isinstance(value, list):
        return [resolved(key, entry, automatic, copies) for entry in value]
    if not follows_copies(value):
        return automatic if value == "auto" else value
    is_ratio = key in ("algo.updates_per_step", "algo.loss.fisher_fraction")
    if match := re.fullmatch(r"\s*(\d+\.?\d*(?:e[+-]?\d+)?)\s*([*/])\s*envs\s*", value):
        number, operator = float(match[1]), match[2]
        if is_ratio:
            return number * copies if operator == "*" else number / copies
        if operator == "*" and number.is_integer():
            return int(number) * copies
    form = "a number, as in 2/envs" if is_ratio else "a whole number, as in 8*envs"
    raise RunError(f"{key}={value} is not valid: it should begin with {form}.")


def value_at(values: Any, key: str, absent: Any = None) -> Any:
    """The value of a dotted key in a plain config, or ``absent`` if there is none."""
    for name in key.split("."):
        if isinstance(values, list):
            values = {str(index): x for index, x in enumerate(values)}
        values = values.get(name, absent) if isinstance(values, dict) else absent
    return values


def leaves(path: list[str], value: Any) -> Iterator[tuple[list[str], Any]]:
    """Each value of a plain config that is no dictionary, with its path."""
    if isinstance(value, dict):
        for key, inner in value.items():
            yield from leaves([*path, str(key)], inner)
    else:
        yield path, value


def unknown_key(key: str) -> str:
    group, dot, _ = key.partition(".")
    where = f" of the chosen {group}" if dot and group in GROUPS else ""
    return f"{key} is not a config key{where}. The flag --cfg job lists the keys."


def parse(schema: type[SchemaT], values: Any) -> SchemaT:
    """Check plain values against a schema, and name the first key that is wrong."""
    try:
        return schema.model_validate(values)
    except pydantic.ValidationError as error:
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
        raise too_large(key, value, fault["ctx"]["le"])
    hint = " Put it in quotes." if fault["type"] == "string_type" else ""
    reason = fault["msg"].removeprefix("Value error, ").replace("Input", "it")
    raise RunError(f"{key}={value!r} is not valid: {reason}.{hint}")


def too_large(key: str, value: Any, limit: float) -> RunError:
    return RunError(f"{key}={float(value):,.15g} is too large: the limit is {limit:,}.")


def maker(key: str, target: dict[str, Any]) -> Callable[..., Any]:
    """The target as a ``functools.partial`` with its keywords, among which may be other targets."""
    made = locate(key, target["_target_"])
    if not callable(made):
        raise RunError(f"{key}={target['_target_']} is no class or function.")
    try:
        return instantiate(target | {"_target_": made, "_partial_": True, "_convert_": "all"})
    except InstantiationException as error:
        raise RunError(f"{key} cannot be made. {error}") from error
