"""The sizes that follow the number of copies that share a batch, where a config says ``auto``.

Each keeps the value that suits a few copies until another rule passes it, so it grows with no jump.
Some also follow the choice of a recipe for an action with many dimensions.
"""

import math
from typing import Any

from torchrl_wpo._errors import RunError
from torchrl_wpo.config.algorithms import NPGConfig, OffPolicyConfig
from torchrl_wpo.config.natural_recipe import natural_recipe
from torchrl_wpo.config.schema import Config
from torchrl_wpo.envs.actions import Action

_FEW, _MANY = 8, 1024
_LEAST_WARM_UP, _MOST_WARM_UP = 1000, 5000
_LEAST_STEPS, STEPS_WITH_NO_LIMIT = 1000, 10_000
_BINS, _MOST_CHOICES_WITH_BINS = 51, 32
# Each on-policy algorithm's frames and batch with a few copies, and its horizon with many.
_ON_POLICY = {
    "trpo": (100_000, 2000, 64),
    "npg": (100_000, 2000, 64),
    "ppo": (100_000, 1000, 32),
    "log_linear_npg": (1_000_000, 4000, 32),
    "q_npg": (500_000, 5000, 32),  # a pair that a batch lacks is fitted as Q = 0
}
_ON_POLICY_STEPS = 4800  # of each of many copies


def _between(few: float, many: float, envs: int) -> float:
    """A power of ``envs``, which is ``few`` up to 8 copies and ``many`` from 1,024."""
    return few * (many / few) ** math.log(min(max(envs, _FEW), _MANY) / _FEW, _MANY / _FEW)


def share_of_growth(envs: int) -> float:
    """How far a run grows to pay for its evaluation: 0 up to 8 copies, and 1 from 16."""
    return min(max(math.log2(envs / _FEW), 0), 1)


def automatic_size(key: str, cfg: Config, envs: int, is_simulator: bool, action: Action) -> Any:
    """The value of ``key``. The keys before it in ``parsing.AUTOMATIC`` have theirs."""
    algo, dimensions = cfg.algo, len(action.low)
    # A short run's training cannot have seen an episode that is longer than this.
    trained = cfg.total_frames // (cfg.env.action_repeat * min(envs, 4))
    sizes: dict[str, Any] = {
        "eval.steps_without_limit": min(max(trained, _LEAST_STEPS), STEPS_WITH_NO_LIMIT),
        "log_interval": max(1000, 32 * envs),
        "checkpoint.interval": max(50_000, 500 * envs),
    }
    if isinstance(algo, OffPolicyConfig):
        # Many copies fill the replay quickly, so there are fewer updates, on larger batches.
        # A reward must then travel further in each.
        warm_up = min(max(cfg.total_frames // 10, _LEAST_WARM_UP), _MOST_WARM_UP)
        if has_many := algo.has_many(dimensions):
            warm_up = _LEAST_WARM_UP
        # A critic of one choice has outputs for each class, which would soon be most of its cost.
        is_table = not dimensions and len(action.counts) == 1
        is_wide = is_table and action.counts[0] > _MOST_CHOICES_WITH_BINS
        sizes |= {
            "algo.critic_bins": 1 if is_wide else _BINS,
            "total_frames": max(5000, round(_between(625, 1200, envs) * envs)),
            "algo.frames_per_batch": max(100, 8 * envs),
            "algo.warmup_frames": max(warm_up, 16 * envs * cfg.env.action_repeat),
            "algo.search_frames": max(40_000, 500 * envs),
            "algo.updates_per_step": min(1, _between(_FEW, 2, envs) / envs),
            "algo.batch_size": 16 * round(_between(128, 2048, envs) / 16),
            "algo.n_steps": 3 if has_many else round(_between(1, 3, envs)),
            "algo.actor_interval": 2 if has_many else 3,
            "algo.replay_recency": 1.0 if has_many else 0.0,
        }
    else:
        total, batch, horizon = _ON_POLICY[algo.name]
        # A simulator's frames are cheap, so its run grows from fewer copies on.
        steps = _between(total / _FEW, _ON_POLICY_STEPS, envs) if is_simulator else _ON_POLICY_STEPS
        rows = min(horizon * envs, algo.frames_per_batch)
        sizes |= {
            "total_frames": max(total, round(steps * envs)),
            "algo.frames_per_batch": max(batch, horizon * envs),
            "algo.batch_size": max(100, rows // 10),
        }
        if isinstance(algo, NPGConfig):
            sizes |= natural_recipe(cfg, sizes["algo.frames_per_batch"], dimensions)
    if key not in sizes:
        raise RunError(f"{key}=auto is not valid: it should be a number.")
    return sizes[key]
