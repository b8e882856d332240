"""The schema of a run's config. The values, and what each means, are in ``conf/``."""

from typing import Annotated, Any, Literal, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from torchrl_wpo.trainers.errors import RunError

MAX_EVAL_ENVS = 10


def _not_boolean(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("it should be a number")
    return value


Natural = Annotated[int, Field(ge=0, lt=2**63), BeforeValidator(_not_boolean)]
Ratio = Annotated[float, Field(gt=1)]
Count = Annotated[Natural, Field(gt=0)]
NonNegative = Annotated[float, Field(ge=0), BeforeValidator(_not_boolean)]
Positive = Annotated[NonNegative, Field(gt=0)]
Share = Annotated[NonNegative, Field(le=1)]
Switch = Literal["auto"] | bool


class Schema(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)


SchemaT = TypeVar("SchemaT", bound=Schema)


class Env(Schema):
    name: str
    factory: str | None
    kwargs: dict[str, Any]
    action_repeat: Count
    num_envs: Count

    @property
    def title(self) -> str:
        return self.factory or self.name


class Policy(Schema):
    name: Literal["auto", "gaussian", "cholesky", "mixture", "beta", "custom"]
    max_condition: Ratio | None = None
    num_components: Count | None = None
    max_odds: Ratio | None = None
    max_scale_ratio: Ratio | None = None
    block_fisher: bool = False
    head: str | None = None
    distribution: str | None = None
    parameters: list[str] | None = None


class LineSearch(Schema):
    enabled: bool
    shrink: Annotated[float, Field(gt=0, lt=1)]
    trials: Count


class SacLoss(Schema):
    num_qvalue_nets: Count
    loss_function: Literal["l1", "l2", "smooth_l1", "categorical"]
    entropy_bonus: bool
    alpha_init: Positive | Literal["auto"]
    fixed_alpha: bool
    target_entropy: Literal["auto"] | float
    ensemble: Literal["min", "mean"]
    bootstrap: Literal["mean", "max"]
    bootstrap_samples: Count


class WpoLoss(SacLoss):
    num_samples: Count
    antithetic: bool
    control_variate: bool
    velocity: str
    velocity_exponent: Positive
    transport: Literal["latent", "action"]
    fisher: Literal["distribution", "parameters"]
    fisher_samples: Count
    damping: NonNegative | None
    cg_iterations: Count
    kl_mean_weight: NonNegative
    kl_scale_weight: NonNegative
    kl_mean_bound: Positive | None
    kl_scale_bound: Positive | None


class Algo(Schema):
    gamma: Annotated[Share, Field(gt=0)]
    frames_per_batch: Count
    normalize_observations: bool
    critic_hidden: Annotated[list[Count], Field(min_length=1)]
    lr: Positive


class OffPolicy(Algo):
    actor_hidden: list[Count]
    critic_normalization: Literal["none", "layer", "batch"]
    batch_size: Count
    updates_per_step: Positive
    warmup_frames: Natural
    replay_size: Count
    n_steps: Count
    tau: Annotated[Share, Field(gt=0)] | Literal["auto"]
    # A config saved by 0.1 lacks these keys, and these values keep its meaning.
    critic_bins: Annotated[Count, Field(ge=2)] = 51
    actor_interval: Count = 1
    averaging_steps: Natural = 0
    replay_recency: NonNegative = 0


class Sac(OffPolicy):
    name: Literal["sac"]
    loss: SacLoss


class Wpo(OffPolicy):
    name: Literal["wpo"]
    loss: WpoLoss
    step_size: Positive
    line_search: LineSearch


class OnPolicy(Algo):
    gae_lambda: Share


class PpoLoss(Schema):
    clip_epsilon: Positive
    entropy_coeff: NonNegative
    normalize_advantage: bool


class Ppo(OnPolicy):
    name: Literal["ppo"]
    loss: PpoLoss
    actor_hidden: list[Count]
    epochs: Count
    batch_size: Count
    max_grad_norm: Positive | None


class NpgLoss(Schema):
    max_kl: Positive | None
    damping: NonNegative
    cg_iterations: Count
    fisher_fraction: Annotated[Share, Field(gt=0)]
    fisher_samples: Count
    entropy_coeff: NonNegative
    normalize_advantage: bool


class Stepped(OnPolicy):
    critic_steps: Count
    step_size: Positive
    schedule: Literal["constant", "geometric"]


class Npg(Stepped):
    name: Literal["npg", "trpo"]
    loss: NpgLoss
    actor_hidden: list[Count]
    line_search: LineSearch


class RegressionLoss(Schema):
    max_kl: Positive | None
    ridge: NonNegative
    entropy_coeff: NonNegative


class Features(Schema):
    name: str
    size: Count
    bandwidth: Positive


class LogLinear(Stepped):
    name: Literal["log_linear_npg", "q_npg"]
    loss: RegressionLoss
    features: Features
    exact: bool
    sampler: Literal["visited", "paper"]


class Collector(Schema):
    name: Literal["local", "sync", "async", "ray"]
    workers: Count = 1
    ray_init: dict[str, Any] = {}
    cpus_per_worker: NonNegative = 1


class Logger(Schema):
    backend: Literal["csv", "tensorboard", "wandb"]
    project: str | None = None
    entity: str | None = None
    group: str | None = None
    name: str | None = None
    tags: list[str] = []
    offline: bool = False


class Update(Schema):
    compile: Switch
    cuda_graph: Switch
    bfloat16: Switch


class Eval(Schema):
    interval: Count | None
    episodes: Count
    max_steps: Count
    seed: Natural


class Checkpoint(Schema):
    interval: Count
    keep: Count


class Config(Schema):
    total_frames: Count
    seed: Natural
    device: str
    log_interval: Count
    progress: bool
    env: Env
    algo: Annotated[Wpo | Sac | Npg | Ppo | LogLinear, Field(discriminator="name")]
    policy: Policy
    collector: Collector
    logger: Logger
    update: Update
    eval: Eval
    checkpoint: Checkpoint


def parse(schema: type[SchemaT], values: Any) -> SchemaT:
    """Check plain values against a schema, and name the first key that is wrong."""
    try:
        return schema.model_validate(values)
    except ValidationError as error:
        fault = error.errors()[0]
    # The location also holds the members of unions, which are no keys.
    path, node = [], values
    for part in fault["loc"]:
        if isinstance(node, dict) and (part in node or part == fault["loc"][-1]):
            path.append(str(part))
            node = node.get(part)
    key = ".".join(path)
    if fault["type"] == "extra_forbidden":
        raise RunError(f"{key} is not a config key. --cfg job lists the keys.")
    if fault["type"] == "missing":
        raise RunError(f"The config has no {key}.")
    hint = " Put it in quotes." if fault["type"] == "string_type" else ""
    reason = fault["msg"].removeprefix("Value error, ").replace("Input", "it")
    raise RunError(f"{key}={fault['input']!r} is not valid: {reason}.{hint}")
