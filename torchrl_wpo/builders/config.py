"""Checking a whole config, with each named part held to the schema in its table."""

from typing import Any

from pydantic import ValidationInfo, field_validator

from torchrl_wpo._errors import RunError
from torchrl_wpo.builders.algorithms import ALGORITHMS
from torchrl_wpo.builders.families import FAMILIES
from torchrl_wpo.builders.networks import NETWORKS
from torchrl_wpo.config import schema
from torchrl_wpo.config.per_env import for_one_env

_TABLES: dict[Any, dict[str, Any]] = {"algo": ALGORITHMS, "policy": FAMILIES, "network": NETWORKS}


class Config(schema.Config):
    @field_validator(*_TABLES, mode="before")
    @classmethod
    def _by_name(cls, values: Any, info: ValidationInfo) -> Any:
        if not isinstance(values, dict):
            return values
        table, name = _TABLES[info.field_name], values.get("name")
        if not isinstance(name, str) or name not in table:
            raise RunError(
                f"{info.field_name}.name={name!r} is not valid: use one of {', '.join(table)}."
            )
        return table[name].schema.model_validate(values)


def parse_config(values: Any) -> Config:
    values, scaled = for_one_env(values)
    cfg = schema.parse(Config, values)
    cfg.per_env.update(scaled)
    return cfg
