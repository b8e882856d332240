"""The keys under ``algo``, and the value that each ``auto`` takes on a task.

``conf/algo`` has the other values. A size that follows the number of copies keeps the value that
suits a few until another rule passes it, so it grows with no jump.
"""

import math
from collections.abc import Callable
from itertools import pairwise
from typing import Annotated, Any, ClassVar, Literal, NamedTuple, Self

from pydantic import ConfigDict, Field, field_validator, model_validator

from torchrl_wpo._errors import RunError
from torchrl_wpo._schema import (
    Auto,
    Count,
    Natural,
    NonNegative,
    PerCopy,
    Positive,
    PositiveShare,
    Schema,
    Share,
    Size,
    Switch,
    Target,
    too_large,
)
from torchrl_wpo.envs.spaces import Action

_FEW, _MANY = 8, 1024  # copies
_MOST_ELEMENTS = 4 * 10**9  # of one tensor
MANY_ACTIONS = 16
ValueNormalization = Auto[Literal["none", "layer"]]
BatchSize = Annotated[Count, Field(le=10**7)]
Choose = Callable[[str, Any], Any]
"""Takes a key and its automatic value. It returns the key's value, which may be the user's."""


class Task(NamedTuple):
    """All that a recipe adapts to before any data has come.

    Attributes:
        action: what the policy gives.
        copies: the environments that share a batch.
        action_repeat: the frames in a step.
        simulator_steps: the time limit of a batched simulator, or 0 if it states none. It is
            ``None`` for separate copies.
        own_critic: whether the critic is the user's.
        joint_batch: whether the critics could take states and next states as one batch cheaply.
    """

    action: Action
    copies: int
    action_repeat: int
    simulator_steps: int | None
    own_critic: bool
    joint_batch: bool

    def between(self, few: float, many: float) -> float:
        """A power of the copies, which is ``few`` up to 8 of them and ``many`` from 1,024."""
        ratio = min(max(self.copies, _FEW), _MANY) / _FEW
        return few * (many / few) ** math.log(ratio, _MANY / _FEW)

    def default_frames(self, least: int, steps: float) -> int:
        """A run's length, given the ``steps`` of each copy. A large simulator's frames are cheap.

        Its run lasts ten episodes or more, beside which an evaluation of every copy is short.
        """
        if self.simulator_steps is not None and self.copies >= 2 * _FEW:
            steps = max(steps, 10 * self.simulator_steps)
        return max(least, round(steps * self.copies))


class LossKeywords(Schema):
    """The keywords of the loss. Only those that a recipe reads are listed."""

    model_config = ConfigDict(extra="allow")

    @model_validator(mode="after")
    def _check_counts(self) -> Self:
        for name in ("num_samples", "bootstrap_samples", "fisher_samples", "cg_iterations"):
            if isinstance(count := getattr(self, name, 0), int | float) and count > 100_000:
                raise too_large(f"algo.loss.{name}", count, 100_000)
        return self


class LineSearch(Schema):
    enabled: bool
    shrink: Annotated[float, Field(gt=0, lt=1)]
    trials: Annotated[Count, Field(le=10_000)]


class Recipe(Schema):
    """Everything around a loss. ``docs/config.md`` says what each key means."""

    model_config = ConfigDict(frozen=True)
    has_critic: ClassVar[Any] = True
    many_envs: ClassVar[dict[str, Any]] = {}
    """What ``auto`` stands for under that preset."""

    name: str
    preset: Literal["many_envs", "fast", "sample_efficient"] | None = None
    gamma: PositiveShare
    frames_per_batch: PerCopy[Annotated[Count, Field(le=5 * 10**7)]]
    normalize_observations: bool
    critic_hidden: Annotated[list[Auto[Size]], Field(min_length=1)]
    lr: Auto[Positive]
    lr_schedule: Literal["constant", "linear", "cosine"]
    optimizer: Literal["python"] | Target | None = None
    loss: LossKeywords

    def choose_for(self, task: Task, choose: Choose) -> None:
        """Choose each key that may be ``auto``, and ``total_frames``."""
        raise NotImplementedError

    @field_validator("actor_hidden", "critic_hidden", check_fields=False)
    @classmethod
    def _check_layers(cls, widths: list[Any]) -> list[int]:
        if "auto" not in widths and any(a * b > _MOST_ELEMENTS for a, b in pairwise(widths)):
            raise ValueError(f"the limit is {_MOST_ELEMENTS:,} weights in a layer")
        return widths


def check_activations(batch_size: int, widths: list[int], samples: int = 1) -> None:
    if batch_size * samples * max(widths) > _MOST_ELEMENTS:
        raise RunError(
            f"algo.batch_size={batch_size:,} is too large for layers of {max(widths):,} units, "
            f"times {samples:,} for algo.loss.num_samples or bootstrap_samples: the limit is "
            f"{_MOST_ELEMENTS:,} numbers."
        )


class OffPolicyKeywords(LossKeywords):
    """The learner resolves these, since they follow the data."""

    num_qvalue_nets: Annotated[Count, Field(le=1000)]
    loss_function: Literal["l1", "l2", "smooth_l1", "categorical"]
    alpha_init: Auto[Positive]
    target_entropy: Auto[float]
    ensemble: Literal["auto", "min", "mean"]


class OffPolicyRecipe(Recipe):
    many_envs: ClassVar = {
        "total_frames": "1200*envs",
        "algo.frames_per_batch": "8*envs",
        "algo.warmup_frames": "16*envs",
        "algo.updates_per_step": "2/envs",
        "algo.n_steps": 3,
        "algo.batch_size": 2048,
    }

    actor_hidden: list[Auto[Size]]
    critic_normalization: Auto[Literal["none", "layer", "batch"]]
    critic_bins: Auto[Size]
    batch_size: PerCopy[BatchSize]
    updates_per_step: PerCopy[Annotated[Positive, Field(le=10_000)]]
    warmup_frames: PerCopy[Natural]
    search_frames: PerCopy[Natural]
    replay: Literal["python"] | Target | None = None
    replay_size: PerCopy[Count]
    replay_recency: Auto[NonNegative | Literal["terminal"]]
    n_steps: PerCopy[Annotated[Count, Field(le=10_000)]]
    tau: Auto[PositiveShare | None]
    actor_interval: PerCopy[Count]
    averaging_steps: Natural
    hindsight: Switch = False  # as in a run from before there was this key
    weight_decay: NonNegative = 0
    many_actions: Natural
    entropy_per_action: float
    loss: OffPolicyKeywords

    @property
    def has_line_search(self) -> bool:
        return isinstance(self, WPORecipe) and self.line_search.enabled

    def is_large(self, action: Action) -> bool:
        return len(action.low) >= self.many_actions

    def choose_for(self, task: Task, choose: Choose) -> None:
        copies, is_large = task.copies, self.is_large(task.action)
        is_fast = self.preset == "fast"
        least = 200_000 if is_fast else 5000
        total = choose("total_frames", task.default_frames(least, task.between(625, 1200)))
        warm_up = 1000 if is_large and not is_fast else min(max(total // 10, 1000), 5000)
        choose("warmup_frames", max(warm_up, 16 * copies * task.action_repeat))
        choose("search_frames", max(40_000, 500 * copies))
        choose("frames_per_batch", max(384 if is_fast else 100, 8 * copies))

        # Many copies fill the replay quickly, so there are fewer updates, on larger batches.
        # A reward must then travel further in each.
        updates, rows = min(1, task.between(_FEW, 2) / copies), task.between(128, 2048)
        if is_fast:
            updates, rows = min(updates, 1 / 4), min(rows, max(128, 4 * copies))
        choose("updates_per_step", 4 * updates if self.preset == "sample_efficient" else updates)
        choose("batch_size", 16 * round(rows / 16))
        choose("n_steps", 3 if is_large else round(task.between(1, 3)))
        choose("actor_interval", 2 if is_large or is_fast else 3)
        choose("replay_size", 1_000_000)
        choose("replay_recency", 1.0 if is_large else "terminal" if is_fast else 0.0)

        for key, value in {"lr": 1e-3, "actor_hidden": 256, "critic_hidden": 256}.items():
            choose(key, value)
        # A critic of one choice has outputs for each class, which would soon be most of its cost.
        is_table = not task.action.low and len(task.action.counts) == 1
        bins = 48 if is_fast else 51  # whole vectors of 16 numbers compile and run more quickly
        choose("critic_bins", 1 if is_table and task.action.counts[0] > 32 else bins)
        normalization = "batch" if is_large and task.joint_batch and not is_fast else "layer"
        normalization = choose("critic_normalization", "none" if task.own_critic else normalization)
        needs_targets = normalization != "batch" or self.has_line_search or task.own_critic
        tau = 0.1 if is_fast else 0.01 if is_large else 0.05
        choose("tau", tau if needs_targets else None)


class WPORecipe(OffPolicyRecipe):
    step_size: Positive
    line_search: LineSearch


class OnPolicyRecipe(Recipe):
    gae_lambda: Auto[Share]

    @field_validator("preset")
    @classmethod
    def _check_preset(cls, preset: str | None) -> str | None:
        if preset not in (None, "many_envs"):
            raise RunError(f"preset={preset} is a recipe for algo=wpo or algo=sac.")
        return preset

    def choose_sizes(self, task: Task, choose: Choose, total: int, batch: int, horizon: int) -> int:
        """From the run's frames and the batch with a few copies, and each copy's steps with many.

        It returns the automatic batch, and does not yet choose it.
        """
        steps = 4800 if task.simulator_steps is None else task.between(total / _FEW, 4800)
        choose("total_frames", task.default_frames(total, steps))
        return max(batch, horizon * task.copies)


def _choose_critic(task: Task, choose: Choose, is_wide: bool) -> None:
    choose("critic_hidden", 128 if is_wide else 64)
    choose("critic_normalization", "layer" if is_wide and not task.own_critic else "none")
    choose("gae_lambda", 0.93 if is_wide else 0.95)


class PPORecipe(OnPolicyRecipe):
    many_envs: ClassVar = {
        "total_frames": "3200*envs",
        "algo.frames_per_batch": "32*envs",
        "algo.batch_size": "4*envs",
        "algo.epochs": 5,
        "algo.lr": 1e-3,
    }

    actor_hidden: list[Auto[Size]]
    critic_normalization: ValueNormalization = "none"
    epochs: Auto[Size]
    batch_size: PerCopy[BatchSize]
    max_grad_norm: Positive | None

    def choose_for(self, task: Task, choose: Choose) -> None:
        is_large = len(task.action.low) >= MANY_ACTIONS
        least = self.choose_sizes(task, choose, 100_000, 2000 if is_large else 1000, 32)
        batch = choose("frames_per_batch", least)
        choose("batch_size", max(250 if is_large else 64, min(32 * task.copies, batch) // 10))
        choose("epochs", 5 if is_large else 10)
        choose("lr", 2e-4 if is_large else 3e-4)
        choose("actor_hidden", 128 if is_large else 64)
        _choose_critic(task, choose, is_wide=is_large)


class NaturalStepRecipe(OnPolicyRecipe):
    critic_steps: Auto[Size]
    step_size: Positive
    schedule: Literal["constant", "geometric"]


class NaturalKeywords(LossKeywords):
    fisher: Auto[Literal["exact", "kfac"]] = "exact"
    regression: Auto[Literal["npg"] | None]
    max_kl: Auto[Positive | None]
    fisher_fraction: PerCopy[PositiveShare]


class NaturalRecipe(NaturalStepRecipe):
    """One natural step on each batch or, with several epochs, many steps on minibatches."""

    many_envs: ClassVar = {
        "total_frames": "3200*envs",
        "algo.epochs": 1,
        "algo.frames_per_batch": "64*envs",
        "algo.critic_steps": 10,
        "algo.gae_lambda": 0.98,
        "algo.loss.fisher_fraction": 0.1,
        "algo.loss.max_kl": 0.01,  # copies that began together show one phase of an episode
    }

    actor_hidden: list[Auto[Size]]
    critic_normalization: ValueNormalization = "none"
    epochs: Auto[Size]
    batch_size: PerCopy[BatchSize | None]
    recent_share: Auto[Share]
    critic_batch_size: BatchSize | None
    line_search: LineSearch
    loss: NaturalKeywords

    @property
    def minibatches(self) -> int:
        return math.ceil(self.frames_per_batch / (self.batch_size or self.frames_per_batch))

    def choose_for(self, task: Task, choose: Choose) -> None:
        least, loss = self.choose_sizes(task, choose, 100_000, 2000, 64), self.loss
        is_large = len(task.action.low) >= MANY_ACTIONS
        # K-FAC's factors are means over many steps.
        is_factored = self.name == "npg" and self.epochs != 1 and not self.preset
        asks_exact = loss.regression == "npg" or loss.fisher_fraction not in ("auto", 1)
        fisher = choose("loss.fisher", "kfac" if is_factored and not asks_exact else "exact")
        # With more copies, a batch's minibatches would be too large for the regression.
        epochs = choose("epochs", 4 if is_factored or (is_large and least <= 8000) else 1)
        several, is_small = epochs > 1, is_factored and not is_large
        is_wide = several and not is_small
        batch = choose("frames_per_batch", max(least, 8000) if is_wide else least)
        minibatch = choose("batch_size", max(100, math.ceil(batch / 8)) if several else None)
        choose("actor_hidden", 256 if is_wide else 64)
        if is_small:
            _choose_critic(task, choose, is_wide=True)
        else:
            choose("critic_hidden", 256 if several else 64)
            choose("critic_normalization", "none")
            choose("gae_lambda", 0.95 if several else 0.97)
        choose("lr", 1e-3 if several else 3e-3)
        choose("critic_steps", 2 if several else 20)
        choose("recent_share", 0.0 if several else 0.5)

        rows = min(minibatch or batch, batch)
        may_regress = several and minibatch is not None and fisher == "exact" and not is_factored
        fits_every_row = loss.regression == "npg" or (may_regress and loss.regression == "auto")
        fraction = 1 if fits_every_row or is_factored else min(1, 4000 / rows)
        fraction = choose("loss.fisher_fraction", fraction)
        choose("loss.regression", "npg" if may_regress and fraction == 1 else None)
        # A divergence is a sum over the action's entries, so one limit moves each of many less.
        # Many steps share it, and the clipping then limits their sum.
        whole = min(0.01 * (len(task.action.low) + len(task.action.counts)), 0.025)
        share = 0 if is_factored else whole / (epochs * math.ceil(batch / rows))
        choose("loss.max_kl", max(share, 0.003))


class Features(Schema):
    name: str
    size: Count
    bandwidth: Positive


class LogLinearRecipe(NaturalStepRecipe):
    features: Features
    backtrack: bool
    exact: bool
    sampler: Literal["visited", "paper"]

    @property
    def has_critic(self) -> bool:
        return not self.exact and self.sampler == "visited"

    def choose_for(self, task: Task, choose: Choose) -> None:
        # Q-NPG fits a pair that a batch lacks as Q = 0, so its batches are larger.
        total, batch = (500_000, 5000) if self.name == "q_npg" else (1_000_000, 4000)
        choose("frames_per_batch", self.choose_sizes(task, choose, total, batch, 32))


RECIPES: dict[str, type[Recipe]] = {
    "wpo": WPORecipe,
    "trpo": NaturalRecipe,
    "npg": NaturalRecipe,
    "sac": OffPolicyRecipe,
    "ppo": PPORecipe,
    "log_linear_npg": LogLinearRecipe,
    "q_npg": LogLinearRecipe,
}
