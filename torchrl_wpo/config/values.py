"""The kinds of value that a config holds."""

from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field


class Schema(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    def imports(self) -> dict[str, str | None]:
        """The keys of this section whose values name code that loading a run would import."""
        return {}


def _not_boolean(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("it should be a number")
    return value


def as_list(value: Any) -> Any:
    if value is None:  # as YAML reads a key whose entries have all been commented out
        return []
    return list(value) if isinstance(value, list | tuple) else [value]


def _as_name(value: Any) -> Any:
    return str(value) if type(value) is int else value  # a position in a tuple


def _as_keywords(value: Any) -> Any:
    return {} if value is None else value


def _as_metric(name: str) -> str:
    """A metric's name is also the path of its file."""
    if {"", ".", ".."} & set(name.split("/")):
        raise ValueError("it cannot be the name of a file")
    return name


def _as_target(value: Any) -> Any:
    value = {"_target_": value} if isinstance(value, str) else value
    if not (isinstance(value, dict) and isinstance(value.get("_target_"), str)):
        raise ValueError("it should be an import path, or have one as its _target_")
    return value


Natural = Annotated[int, Field(ge=0, lt=2**63), BeforeValidator(_not_boolean)]
Count = Annotated[Natural, Field(gt=0)]
Size = Annotated[Count, Field(le=100_000)]
Number = Annotated[float, BeforeValidator(_not_boolean)]
NonNegative = Annotated[float, Field(ge=0), BeforeValidator(_not_boolean)]
Positive = Annotated[NonNegative, Field(gt=0)]
Share = Annotated[NonNegative, Field(le=1)]
PositiveShare = Annotated[Share, Field(gt=0)]
Ratio = Annotated[float, Field(gt=1)]
Switch = Literal["auto"] | bool
Name = Annotated[str, BeforeValidator(_as_name)]
Names = Annotated[list[Name], Field(min_length=1), BeforeValidator(as_list)]
Target = Annotated[dict[str, Any], BeforeValidator(_as_target)]
Targets = Annotated[list[Target], BeforeValidator(as_list)]
Keywords = Annotated[dict[str, Any], BeforeValidator(_as_keywords)]
MetricNames = Annotated[list[Annotated[Name, AfterValidator(_as_metric)]], BeforeValidator(as_list)]
