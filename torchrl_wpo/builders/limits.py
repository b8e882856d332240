"""Refusing sizes that no run could finish or hold."""

from collections.abc import Iterator
from typing import Any

from torchrl_wpo._errors import RunError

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


def _numbers(values: Any, key: str) -> Iterator[float]:
    for name in key.split("."):
        values = values.get(name) if isinstance(values, dict) else None
    yield from filter(None, values if isinstance(values, list) else [values])


def check_sizes(values: dict[str, Any]) -> None:
    """``values`` is a whole config that fits the schema."""
    for limit, keys in LIMITS.items():
        for key in keys:
            for number in _numbers(values, key):
                if number > limit:
                    raise RunError(f"{key}={number:,.0f} is too large: the limit is {limit:,}.")
