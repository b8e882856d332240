"""The ``auto`` values of ``trpo`` and ``npg``: one step on each batch, or many on minibatches."""

import math
from typing import Any

from torchrl_wpo.config.algorithms import NPGConfig
from torchrl_wpo.config.schema import Config

_MANY_ACTIONS, _EPOCHS, _BATCH_OF_EPOCHS, _MINIBATCHES = 16, 4, 8000, 8
_FISHER_ROWS = 4000
WIDTHS = {name: [f"algo.{name}.0", f"algo.{name}.1"] for name in ("actor_hidden", "critic_hidden")}
_ALL_WIDTHS = (*WIDTHS["actor_hidden"], *WIDTHS["critic_hidden"])
FOLLOW_THE_EPOCHS = (
    *_ALL_WIDTHS,
    "algo.lr",
    "algo.gae_lambda",
    "algo.critic_steps",
    "algo.recent_share",
    "algo.loss.regression",
)
"""The keys that may be ``auto``, beside ``algo.epochs`` and the sizes."""


def natural_recipe(cfg: Config, least_batch: int, dimensions: int) -> dict[str, Any]:
    """The value of each key, which is valid once those above it have theirs in ``cfg``."""
    algo = cfg.algo
    assert isinstance(algo, NPGConfig)
    # With more copies, a batch's minibatches would be too large for the regression.
    is_large = dimensions >= _MANY_ACTIONS and least_batch <= _BATCH_OF_EPOCHS
    has_epochs = algo.epochs > 1
    regresses = has_epochs and algo.batch_size is not None and algo.loss.fisher_fraction == 1
    batch = max(least_batch, _BATCH_OF_EPOCHS) if has_epochs else least_batch
    rows = min(algo.batch_size or batch, algo.frames_per_batch)
    fraction = 1 if algo.loss.regression else min(1, _FISHER_ROWS / rows)  # that fits every row
    minibatch = max(100, math.ceil(algo.frames_per_batch / _MINIBATCHES))
    return {
        "algo.epochs": _EPOCHS if is_large else 1,
        "algo.frames_per_batch": batch,
        "algo.batch_size": minibatch if has_epochs else None,
        "algo.loss.fisher_fraction": fraction,
        **dict.fromkeys(_ALL_WIDTHS, 256 if has_epochs else 64),
        "algo.lr": 1e-3 if has_epochs else 3e-3,
        "algo.gae_lambda": 0.95 if has_epochs else 0.97,
        "algo.critic_steps": 2 if has_epochs else 20,
        "algo.recent_share": 0.0 if has_epochs else 0.5,
        "algo.loss.regression": "npg" if regresses else None,
    }
