"""Values such as ``8*envs`` and ``2/envs``, which follow the number of environments."""

import copy
import re
from functools import reduce
from typing import Any

KEYS = (
    "total_frames",
    "log_interval",
    "eval.interval",
    "checkpoint.interval",
    "algo.frames_per_batch",
    "algo.warmup_frames",
    "algo.batch_size",
    "algo.updates_per_step",
)
_DIVISIBLE = "algo.updates_per_step"
Scaled = dict[str, int]
"""For each such key, the power of the number of environments by which its value is multiplied."""


def for_one_env(values: Any) -> tuple[Any, Scaled]:
    """A plain config with the values that one environment would have, and which they are."""
    values, scaled = copy.deepcopy(values), {}
    for key in KEYS:
        *parents, leaf = key.split(".")
        section = reduce(
            lambda x, name: x.get(name) if isinstance(x, dict) else None, parents, values
        )
        text = section.get(leaf) if isinstance(section, dict) else None
        match = isinstance(text, str) and re.fullmatch(r"\s*([\d.e]+)\s*([*/])\s*envs\s*", text)
        if match and (match[2] == "*" or key == _DIVISIBLE):
            section[leaf], scaled[key] = match[1], 1 if match[2] == "*" else -1
    return values, scaled


def scale(cfg: Any, scaled: Scaled, envs: int) -> None:
    """Put the values for ``envs`` environments in place, once. A run saves them as numbers."""
    while scaled:
        key, power = scaled.popitem()
        *parents, leaf = key.split(".")
        section = reduce(getattr, parents, cfg)
        setattr(section, leaf, getattr(section, leaf) * envs**power)
