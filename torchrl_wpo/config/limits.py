"""Refusing sizes that no run could finish or hold."""

import math
from collections.abc import Collection, Iterator
from itertools import pairwise
from typing import Any

from torchrl_wpo._errors import RunError
from torchrl_wpo.config.schema import value_at

LIMITS = {
    10**3: ["algo.loss.num_qvalue_nets"],
    10**4: [
        "algo.n_steps",
        "algo.updates_per_step",
        "algo.line_search.trials",
        "collector.workers",
        "policy.num_components",
    ],
    10**5: [
        "algo.actor_hidden",
        "algo.critic_hidden",
        "algo.critic_bins",
        "algo.critic_steps",
        "algo.epochs",
        "algo.loss.bootstrap_samples",
        "algo.loss.cg_iterations",
        "algo.loss.fisher_samples",
        "algo.loss.num_samples",
        "env.action_repeat",
        "network.channels",
        "network.image_features",
        "network.memory_size",
    ],
    5 * 10**5: ["env.num_envs"],
    10**6: ["eval.episodes"],
    10**7: ["algo.batch_size"],
    5 * 10**7: ["algo.frames_per_batch"],
}
"""The largest value of each key. The manual lists them."""
MOST_ELEMENTS = 4 * 10**9  # of one tensor
_WIDTHS = "algo.actor_hidden", "algo.critic_hidden"


def _numbers(values: Any, key: str) -> Iterator[float]:
    value = value_at(values, key.split("."))
    yield from filter(None, value if isinstance(value, list) else [value])


def _check_product(values: dict[str, Any], *factors: tuple[str, ...]) -> None:
    """Each factor is the largest value among its keys."""
    chosen = [
        max(((n, key) for key in keys for n in _numbers(values, key)), default=(1, ""))
        for keys in factors
    ]
    if math.prod(number for number, _ in chosen) > MOST_ELEMENTS:
        named = " and ".join(f"{key}={number:,}" for number, key in chosen if number > 1)
        raise RunError(f"{named} are too large together: the limit is {MOST_ELEMENTS:,} numbers.")


def check_sizes(values: dict[str, Any], waiting: Collection[str] = ()) -> None:
    """``values`` is a whole config that fits the schema. The keys ``waiting`` may yet change."""
    for limit, keys in LIMITS.items():
        for key in keys:
            for number in _numbers(values, key):
                if number > limit and key not in waiting:
                    raise RunError(f"{key}={number:,.0f} is too large: the limit is {limit:,}.")
    samples = "algo.loss.num_samples", "algo.loss.bootstrap_samples"
    _check_product(values, ("algo.batch_size",), samples, (*_WIDTHS, "algo.critic_bins"))
    for key in _WIDTHS:
        if any(a * b > MOST_ELEMENTS for a, b in pairwise(_numbers(values, key))):
            raise RunError(
                f"{key} is too large: the limit is {MOST_ELEMENTS:,} weights in a layer."
            )
