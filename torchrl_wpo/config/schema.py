"""The schema of a run's config. The values, and what each means, are in ``conf/``.

An algorithm, a policy family or a network adds its own keys in its own file.
"""

from typing import Annotated, Any, Literal, TypeVar

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PrivateAttr,
    SerializeAsAny,
    ValidationError,
)

from torchrl_wpo._errors import RunError
from torchrl_wpo.config.targets import foreign_code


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


def _as_list(value: Any) -> Any:
    return list(value) if isinstance(value, list | tuple) else [value]


def _as_name(value: Any) -> Any:
    return str(value) if type(value) is int else value  # a position in a tuple


def _as_target(value: Any) -> Any:
    value = {"_target_": value} if isinstance(value, str) else value
    if not (isinstance(value, dict) and isinstance(value.get("_target_"), str)):
        raise ValueError("it should be an import path, or have one as its _target_")
    return value


Name = Annotated[str, BeforeValidator(_as_name)]
Names = Annotated[list[Name], Field(min_length=1), BeforeValidator(_as_list)]
Target = Annotated[dict[str, Any], BeforeValidator(_as_target)]


class Schema(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    def imports(self) -> dict[str, str | None]:
        """The keys of this section whose values name code that loading a run would import."""
        return {}


SchemaT = TypeVar("SchemaT", bound=Schema)


class Section(Schema):
    """A section for which Python may also give objects, which no file of text can hold."""

    _given: dict[str, Any] = PrivateAttr(default_factory=dict)

    @property
    def given(self) -> dict[str, Any]:
        return self._given


class Env(Section):
    name: str
    factory: str | None
    kwargs: dict[str, Any]
    action_repeat: Count
    num_envs: Count
    # A config saved by 0.2 lacks the rest.
    observations: Names | None = None
    critic_observations: Names | None = None
    wrappers: Annotated[list[Target], BeforeValidator(_as_list)] = []
    frame_stack: Annotated[Count, Field(le=1000)] = 1
    pixels: bool | Annotated[Count, Field(le=480)] = False
    from_python: bool = False

    @property
    def title(self) -> str:
        return self.factory or self.name

    def imports(self) -> dict[str, str | None]:
        # Gymnasium imports what comes before a colon.
        module = ":" in self.name and not self.name.endswith(".npz") and not self.from_python
        wrappers = {f"wrappers.{i}": foreign_code(one) for i, one in enumerate(self.wrappers)}
        return {"factory": self.factory, "name": self.name if module else None} | wrappers


class Policy(Schema):
    """Every family accepts these keys, and reads those that concern it."""

    name: str
    max_condition: Ratio | None = None
    limit: Literal["entries", "spectrum"] = "entries"  # a config saved by 0.2 lacks it
    rank: Count | Literal["auto"] | None = None
    num_components: Count | None = None
    max_odds: Ratio | None = None
    max_scale_ratio: Ratio | None = None
    block_fisher: bool = False
    head: str | None = None
    distribution: str | None = None
    parameters: list[str] | None = None


class Network(Section):
    """Every network accepts these keys, and reads those that concern it."""

    name: str
    random_shift: Annotated[Natural, Field(le=1000)] = 0
    sequence_length: Annotated[Count, Field(le=10_000)] = 1


class LineSearch(Schema):
    enabled: bool
    shrink: Annotated[float, Field(gt=0, lt=1)]
    trials: Count


class Algo(Schema):
    name: str
    gamma: Annotated[Share, Field(gt=0)]
    frames_per_batch: Count
    normalize_observations: bool
    critic_hidden: Annotated[list[Count], Field(min_length=1)]
    lr: Positive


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
    artifact: bool = False


class Update(Schema):
    compile: Switch
    cuda_graph: Switch
    bfloat16: Switch


class Eval(Schema):
    interval: Count | None
    episodes: Count
    max_steps: Count | Literal["auto"]
    seed: Natural
    share_env: Switch = False  # a config saved by 0.2 lacks it


class Checkpoint(Schema):
    interval: Count
    keep: Count


class Stop(Schema):
    eval_return: Annotated[float, BeforeValidator(_not_boolean)] | None = None


class Config(Schema):
    total_frames: Count
    seed: Natural
    device: str
    log_interval: Count
    progress: bool
    env: Env
    algo: SerializeAsAny[Algo]
    policy: SerializeAsAny[Policy]
    network: SerializeAsAny[Network] = Network(name="mlp")  # a config saved by 0.2 lacks it
    collector: Collector
    logger: Logger
    update: Update
    eval: Eval
    checkpoint: Checkpoint
    summary: bool = True
    stop: Stop = Stop()
    init_from: str | None = None
    _per_env: dict[str, int] = PrivateAttr(default_factory=dict)

    @property
    def per_env(self) -> dict[str, int]:
        """The keys whose values are yet to be scaled to the number of environments."""
        return self._per_env

    def imports(self) -> dict[str, str | None]:
        sections = ((name, value) for name, value in self if isinstance(value, Schema))
        return {
            f"{name}.{key}": path
            for name, section in sections
            for key, path in section.imports().items()
            if path is not None
        }


def value_at(values: Any, path: list[str]) -> Any:
    """The value at a path in a plain config, or ``None`` if there is none."""
    for name in path:
        values = values.get(name) if isinstance(values, dict) else None
    return values


def unknown_key(key: str) -> str:
    group = key.partition(".")[0]
    if "." in key and group in ("algo", "policy", "network", "collector", "logger"):
        return (
            f"{key} is not a config key of the chosen {group}. The flag --cfg job lists the keys."
        )
    return f"{key} is not a config key. The flag --cfg job lists the keys."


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
        raise RunError(unknown_key(key))
    if fault["type"] == "missing":
        raise RunError(f"The config has no {key}.")
    hint = " Put it in quotes." if fault["type"] == "string_type" else ""
    reason = fault["msg"].removeprefix("Value error, ").replace("Input", "it")
    raise RunError(f"{key}={fault['input']!r} is not valid: {reason}.{hint}")
