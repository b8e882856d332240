"""Values such as ``8*envs`` and ``2/envs``, which follow the number of environments."""

import copy
import re
from functools import reduce
from typing import Any

from torchrl_wpo._errors import RunError
from torchrl_wpo.config.schema import Config, value_at

KEYS = (
    "total_frames",
    "log_interval",
    "eval.interval",
    "checkpoint.interval",
    "algo.frames_per_batch",
    "algo.warmup_frames",
    "algo.batch_size",
    "algo.replay_size",
    "algo.updates_per_step",
)
_DIVISIBLE = "algo.updates_per_step"
Scaled = dict[str, int]
"""For each such key, the power of the number of environments by which its value is multiplied."""


def _parse(key: str, text: str) -> tuple[float, str]:
    pattern = r"\s*(\d+\.?\d*(?:e[+-]?\d+)?)\s*([*/])\s*envs\s*"
    if match := re.fullmatch(pattern, text):
        number = float(match[1])
        if key == _DIVISIBLE:
            return number, match[2]
        if match[2] == "*" and number.is_integer():
            return int(number), "*"
    form = "a number, as in 2/envs" if key == _DIVISIBLE else "a whole number, as in 8*envs"
    raise RunError(f"{key}={text} is not valid: it should begin with {form}.")


def for_one_env(values: Any) -> tuple[Any, Scaled]:
    """A plain config with the values that one environment would have, and which they are."""
    values, scaled = copy.deepcopy(values), {}
    for key in KEYS:
        *parents, leaf = key.split(".")
        text = value_at(values, [*parents, leaf])
        if not isinstance(text, str) or "envs" not in text:
            continue
        number, operator = _parse(key, text)
        value_at(values, parents)[leaf], scaled[key] = number, 1 if operator == "*" else -1
    return values, scaled


def scale(cfg: Config, envs: int) -> None:
    """Put the values for ``envs`` environments in place, once. A run saves them as numbers."""
    while cfg.per_env:
        key, power = cfg.per_env.popitem()
        *parents, leaf = key.split(".")
        section = reduce(getattr, parents, cfg)
        setattr(section, leaf, getattr(section, leaf) * envs**power)
