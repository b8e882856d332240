"""The keys under ``algo``, for each algorithm."""

from itertools import pairwise
from typing import Annotated, Literal, Self

from pydantic import Field, field_validator, model_validator

from torchrl_wpo._errors import RunError
from torchrl_wpo.config.values import (
    Count,
    Natural,
    NonNegative,
    Positive,
    PositiveShare,
    Schema,
    Share,
    Size,
)

_MOST_ELEMENTS = 4 * 10**9  # of one tensor
BatchSize = Annotated[Count, Field(le=10**7)]


class AlgoConfig(Schema):
    name: str
    gamma: PositiveShare
    frames_per_batch: Annotated[Count, Field(le=5 * 10**7)]
    normalize_observations: bool
    critic_hidden: Annotated[list[Size], Field(min_length=1)]
    lr: Positive
    lr_schedule: Literal["constant", "linear", "cosine"]

    @field_validator("actor_hidden", "critic_hidden", check_fields=False)
    @classmethod
    def _check_layers(cls, widths: list[int]) -> list[int]:
        if any(before * after > _MOST_ELEMENTS for before, after in pairwise(widths)):
            raise ValueError(f"the limit is {_MOST_ELEMENTS:,} weights in a layer")
        return widths


def _check_activations(algo: "OffPolicyConfig | PPOConfig", samples: int, bins: int) -> None:
    widest = max(*algo.actor_hidden, *algo.critic_hidden, bins)
    if algo.batch_size * samples * widest > _MOST_ELEMENTS:
        raise RunError(
            f"algo.batch_size={algo.batch_size:,} is too large for layers of {widest:,} units, "
            f"times {samples:,} for algo.loss.num_samples or bootstrap_samples: the limit is "
            f"{_MOST_ELEMENTS:,} numbers."
        )


class LineSearchConfig(Schema):
    enabled: bool
    shrink: Annotated[float, Field(gt=0, lt=1)]
    trials: Annotated[Count, Field(le=10_000)]


class SACLossConfig(Schema):
    num_qvalue_nets: Annotated[Count, Field(le=1000)]
    loss_function: Literal["l1", "l2", "smooth_l1", "categorical"]
    entropy_bonus: bool
    alpha_init: Positive | Literal["auto"]
    fixed_alpha: bool
    target_entropy: Literal["auto"] | float
    ensemble: Literal["auto", "min", "mean"]
    bootstrap: Literal["mean", "max"]
    bootstrap_samples: Size


class OffPolicyConfig(AlgoConfig):
    actor_hidden: list[Size]
    critic_normalization: Literal["auto", "none", "layer", "batch"]
    batch_size: BatchSize
    updates_per_step: Annotated[Positive, Field(le=10_000)]
    warmup_frames: Natural
    replay_size: Count
    n_steps: Annotated[Count, Field(le=10_000)]
    tau: PositiveShare | Literal["auto"]
    loss: SACLossConfig
    critic_bins: Size
    actor_interval: Count
    averaging_steps: Natural
    replay_recency: NonNegative
    many_actions: Natural
    entropy_per_action: float
    search_frames: Natural
    squash_unbounded: bool

    def has_many(self, dimensions: int) -> bool:
        """Whether an action with these continuous dimensions gets the recipe for large tasks."""
        return dimensions >= self.many_actions

    @model_validator(mode="after")
    def _check_sizes(self) -> Self:
        samples = max(self.loss.bootstrap_samples, getattr(self.loss, "num_samples", 1))
        _check_activations(self, samples, self.critic_bins)
        return self


class WPOLossConfig(SACLossConfig):
    num_samples: Size
    antithetic: bool
    control_variate: bool
    control_variate_shrinkage: Positive | None
    velocity: str
    velocity_exponent: Positive
    transport: Literal["latent", "action"]
    fisher: Literal["distribution", "parameters"]
    fisher_samples: Size
    damping: NonNegative | None
    cg_iterations: Size
    kl_mean_weight: NonNegative
    kl_scale_weight: NonNegative
    kl_mean_bound: Positive | None
    kl_scale_bound: Positive | None
    reweight: NonNegative | Literal["auto"]
    max_log_odds: Positive | None
    metric: Literal["fisher", "w2"]
    target_entropy_weight: PositiveShare


class WPOConfig(OffPolicyConfig):
    loss: WPOLossConfig
    step_size: Positive
    line_search: LineSearchConfig


class OnPolicyConfig(AlgoConfig):
    gae_lambda: Share


class PPOLossConfig(Schema):
    clip_epsilon: Positive
    entropy_coeff: NonNegative
    normalize_advantage: bool


class PPOConfig(OnPolicyConfig):
    loss: PPOLossConfig
    actor_hidden: list[Size]
    epochs: Size
    batch_size: BatchSize
    max_grad_norm: Positive | None
    center_values: bool

    @model_validator(mode="after")
    def _check_sizes(self) -> Self:
        _check_activations(self, samples=1, bins=1)
        return self


class NaturalStepConfig(OnPolicyConfig):
    critic_steps: Size
    step_size: Positive
    schedule: Literal["constant", "geometric"]


class NPGLossConfig(Schema):
    regression: Literal["npg"] | None
    max_kl: Positive | Literal["auto"] | None
    damping: NonNegative
    cg_iterations: Size
    fisher_fraction: PositiveShare
    fisher_samples: Size
    entropy_coeff: NonNegative
    normalize_advantage: bool


class NPGConfig(NaturalStepConfig):
    loss: NPGLossConfig
    epochs: Size
    batch_size: BatchSize | None
    center_values: bool
    recent_share: Share
    critic_batch_size: BatchSize | None
    actor_hidden: list[Size]
    line_search: LineSearchConfig


class RegressionLossConfig(Schema):
    max_kl: Positive | None
    ridge: NonNegative
    entropy_coeff: NonNegative


class FeaturesConfig(Schema):
    name: str
    size: Count
    bandwidth: Positive


class LogLinearConfig(NaturalStepConfig):
    loss: RegressionLossConfig
    features: FeaturesConfig
    backtrack: bool
    exact: bool
    sampler: Literal["visited", "paper"]

    @property
    def needs_critic(self) -> bool:
        return not self.exact and self.sampler == "visited"

    def imports(self) -> dict[str, str | None]:
        name = self.features.name
        return {"features.name": None if name in ("auto", "one_hot", "fourier") else name}


ALGORITHM_SCHEMAS: dict[str, type[AlgoConfig]] = {
    "wpo": WPOConfig,
    "trpo": NPGConfig,
    "npg": NPGConfig,
    "sac": OffPolicyConfig,
    "ppo": PPOConfig,
    "log_linear_npg": LogLinearConfig,
    "q_npg": LogLinearConfig,
}
