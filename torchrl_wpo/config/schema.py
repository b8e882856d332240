"""The keys of a run's config, their types and their limits. ``conf/`` has the values."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import (
    AfterValidator,
    Field,
    PrivateAttr,
    SerializeAsAny,
    ValidationInfo,
    field_validator,
)

from torchrl_wpo._errors import RunError
from torchrl_wpo.config.algorithms import ALGORITHM_SCHEMAS, AlgoConfig
from torchrl_wpo.config.targets import foreign_code
from torchrl_wpo.config.values import (
    Count,
    Keywords,
    MetricNames,
    Name,
    Names,
    Natural,
    NonNegative,
    Number,
    Positive,
    Ratio,
    Schema,
    Size,
    Switch,
    Target,
    Targets,
)

PYTHON = "python"
"""The value of ``network.encoder`` or ``network.critic`` for an object given to ``fit``."""


class WithObjects(Schema):
    """A section for which Python may also give objects, which no file of text can hold."""

    _objects: dict[str, Any] = PrivateAttr(default_factory=dict)

    @property
    def objects(self) -> dict[str, Any]:
        return self._objects


class EnvConfig(WithObjects):
    name: str
    factory: str | None
    kwargs: Keywords
    action_repeat: Size
    num_envs: Annotated[Count, Field(le=500_000)]
    observations: Names | None
    critic_observations: Names | None
    wrappers: Targets
    frame_stack: Annotated[Count, Field(le=1000)]
    pixels: Annotated[Count, Field(le=480)] | bool
    info: MetricNames
    from_python: bool

    @property
    def title(self) -> str:
        return self.factory or self.name

    def imports(self) -> dict[str, str | None]:
        # Gymnasium imports what comes before a colon.
        module = ":" in self.name and not self.name.endswith(".npz") and not self.from_python
        wrappers = {f"wrappers.{i}": foreign_code(one) for i, one in enumerate(self.wrappers)}
        return {"factory": self.factory, "name": self.name if module else None} | wrappers


class PolicyConfig(Schema):
    """The keys of every family. ``unused.py`` says which reads each."""

    name: str
    max_condition: Ratio | None = None
    limit: Literal["entries", "spectrum"] | None = None
    rank: Count | Literal["auto"] | None = None
    num_components: Annotated[Count, Field(le=10_000)] | None = None
    max_odds: Ratio | None = None
    max_scale_ratio: Ratio | None = None
    block_fisher: bool = True
    head: str | None = None
    distribution: str | None = None
    parameters: list[str] | None = None


class CustomPolicyConfig(PolicyConfig):
    def imports(self) -> dict[str, str | None]:
        return {"head": self.head, "distribution": self.distribution}


class NetworkConfig(WithObjects):
    """The keys of every network. ``unused.py`` says which reads each."""

    name: str
    random_shift: Annotated[Natural, Field(le=1000)] = 0
    sequence_length: Annotated[Count, Field(le=10_000)] = 1


class EncoderConfig(NetworkConfig):
    channels: Annotated[list[Size], Field(min_length=1)]
    image_features: Annotated[Size, Field(ge=2)]
    encoder: Literal["python"] | Target | None
    critic: Literal["python"] | Target | None

    def imports(self) -> dict[str, str | None]:
        target = self.encoder
        if target is None or "encoder" in self.objects:
            return {}
        return {"encoder": target["_target_"] if isinstance(target, dict) else "encoder.pkl"}


class RecurrentConfig(EncoderConfig):
    memory_size: Size


class CollectorConfig(Schema):
    name: Literal["local", "sync", "async", "ray"]
    workers: Annotated[Count, Field(le=10_000)] = 1
    ray_init: dict[str, Any] = Field(default_factory=dict)
    cpus_per_worker: NonNegative = 1


class LoggerConfig(Schema):
    backend: Literal["csv", "tensorboard", "wandb"]
    project: str | None = None
    entity: str | None = None
    group: str | None = None
    name: str | None = None
    tags: list[str] = Field(default_factory=list)
    offline: bool = False
    artifact: bool = False


class UpdateConfig(Schema):
    compile: Switch
    cuda_graph: Switch
    bfloat16: Switch


class EvalEnvConfig(WithObjects):
    """How the task on which a policy is judged differs from the one on which it trains."""

    name: str | None
    factory: str | None
    kwargs: Keywords
    wrappers: Targets | None
    from_python: bool

    @property
    def is_other_task(self) -> bool:
        return bool(self.name or self.factory or self.objects)

    @property
    def differs(self) -> bool:
        return self.is_other_task or bool(self.kwargs) or self.wrappers is not None

    def applied_to(self, training: EnvConfig) -> EnvConfig:
        """The keywords of training carry over only to the same task."""
        values, objects = training.model_dump(), training.objects
        is_same = not (self.objects or self.from_python) and (
            (self.factory or self.name) == training.title and not training.from_python
        )
        if self.is_other_task and not is_same:
            values |= self.model_dump(include={"factory", "from_python"})
            values |= {"name": self.name or training.name, "kwargs": {}}
            values["pixels"] = training.pixels if self.name and not self.objects else False
            objects = self.objects
        values["kwargs"] |= self.kwargs
        if self.wrappers is not None:
            values["wrappers"] = self.wrappers
        section = EnvConfig.model_validate(values)
        section.objects.update(objects)
        return section


class EvalConfig(Schema):
    interval: Count | Literal["auto"] | None
    episodes: Annotated[Natural, Field(le=10**6)]
    max_steps: Count | Literal["auto"]
    steps_without_limit: Count
    seed: Natural
    share_env: Switch
    skip_first: bool
    metric: Annotated[Name, AfterValidator(lambda name: name.removeprefix("eval/"))]
    direction: Literal["auto", "maximize", "minimize"]
    env: EvalEnvConfig


def maximizes(metric: Any, direction: str) -> bool:
    """Whether more of ``eval.metric`` is better, given ``eval.direction``."""
    if direction == "auto":
        return str(metric).removeprefix("eval/") not in ("return_std", "optimality_gap")
    return direction == "maximize"


class CheckpointConfig(Schema):
    interval: Count
    keep: Count


class StopConfig(Schema):
    eval_return: Number | None
    seconds: Positive | None


SCHEMAS: Mapping[Any, dict[str, Any]] = {
    "algo": ALGORITHM_SCHEMAS,
    "policy": {
        "auto": PolicyConfig,
        "gaussian": PolicyConfig,
        "clipped": PolicyConfig,
        "cholesky": PolicyConfig,
        "low_rank": PolicyConfig,
        "mixture": PolicyConfig,
        "beta": PolicyConfig,
        "custom": CustomPolicyConfig,
    },
    "network": {
        "auto": EncoderConfig,
        "mlp": NetworkConfig,
        "layer_norm": NetworkConfig,
        "cnn": EncoderConfig,
        "lstm": RecurrentConfig,
        "gru": RecurrentConfig,
        "custom": EncoderConfig,
    },
}
"""For each section whose keys depend on its ``name``, the schema that each name chooses."""


class Config(Schema):
    total_frames: Count
    seed: Natural
    device: str
    log_interval: Count
    progress: bool
    env: EnvConfig
    algo: SerializeAsAny[AlgoConfig]
    policy: SerializeAsAny[PolicyConfig]
    network: SerializeAsAny[NetworkConfig]
    collector: CollectorConfig
    logger: LoggerConfig
    update: UpdateConfig
    eval: EvalConfig
    checkpoint: CheckpointConfig
    summary: bool
    stop: StopConfig
    init_from: str | None
    experiment: Name | None = None
    _per_env: dict[str, str] = PrivateAttr(default_factory=dict)

    @field_validator(*SCHEMAS, mode="before")
    @classmethod
    def _by_name(cls, values: Any, info: ValidationInfo) -> Any:
        if not isinstance(values, dict):
            return values
        table, name = SCHEMAS[info.field_name], values.get("name")
        if not isinstance(name, str) or name not in table:
            raise RunError(
                f"{info.field_name}.name={name!r} is not valid: use one of {', '.join(table)}."
            )
        return table[name].model_validate(values)

    @property
    def per_env(self) -> dict[str, str]:
        """The sizes that wait for the number of environments, as ``auto`` does, by their keys."""
        return self._per_env

    @property
    def judged_env(self) -> EnvConfig:
        """The task on which the policy is evaluated."""
        return self.eval.env.applied_to(self.env) if self.eval.env.differs else self.env

    def imports(self) -> dict[str, str | None]:
        sections = ((name, value) for name, value in self if isinstance(value, Schema))
        judged = [("eval.env", self.judged_env)] if self.eval.env.differs else []
        return {
            f"{name}.{key}": path
            for name, section in (*sections, *judged)
            for key, path in section.imports().items()
            if path is not None
        }
