"""The keys of a run's config, their types and their limits. ``conf/`` has the values."""

import copy
import json
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field

from torchrl_wpo._schema import (
    Count,
    Natural,
    NonNegative,
    Number,
    PerCopy,
    Positive,
    Schema,
    Size,
    Switch,
    Target,
    as_list,
    parse,
    resolved,
)
from torchrl_wpo.learners.settings import PYTHON, Settings, WithObjects
from torchrl_wpo.migrations import upgrade_config

STEPS_WITH_NO_LIMIT = 10_000
# These only change observations, actions, rewards or an episode's length, whatever their keywords.
_HARMLESS = {
    "gymnasium.wrappers": "AddRenderObservation AtariPreprocessing ClipAction ClipReward "
    "DelayObservation FilterObservation FlattenObservation FrameStackObservation "
    "GrayscaleObservation MaxAndSkipObservation NormalizeObservation NormalizeReward "
    "RescaleAction RescaleObservation ReshapeObservation ResizeObservation StickyAction "
    "TimeAwareObservation TimeLimit",
    "torchrl.envs": "ActionMask CatFrames CatTensors CenterCrop DoubleToFloat ExcludeTransform "
    "FlattenObservation FrameSkipTransform GrayScale InitTracker ObservationNorm RenameTransform "
    "Resize RewardClipping RewardScaling RewardSum SelectTransform StepCounter ToTensorImage",
}


def _foreign_code(target: dict[str, Any]) -> str | None:
    """The import path of a ``_target_``, unless it is one that needs no trust."""
    keywords = dict(target)
    path = keywords.pop("_target_")
    module, _, name = path.rpartition(".")
    known = name in _HARMLESS.get(module.removesuffix(".transforms"), "").split()
    text = json.dumps(keywords, default=str)
    return None if known and "_target_" not in text and "${" not in text else path


def _as_metric(name: str) -> str:
    """A metric's name is also the path of its file."""
    if {"", ".", ".."} & set(name.split("/")):
        raise ValueError("it cannot be the name of a file")
    return name


def _as_callbacks(value: Any) -> list[Any]:
    """They may have names, by which an experiment or a sweep can reach each."""
    has_names = isinstance(value, dict) and "_target_" not in value
    return [one for one in (value.values() if has_names else as_list(value)) if one is not None]


# A number is a position in a tuple.
Name = Annotated[str, BeforeValidator(lambda name: str(name) if type(name) is int else name)]
Names = Annotated[list[Name], Field(min_length=1), BeforeValidator(as_list)]
MetricNames = Annotated[list[Annotated[Name, AfterValidator(_as_metric)]], BeforeValidator(as_list)]
Targets = Annotated[list[Target], BeforeValidator(as_list)]
Keywords = Annotated[dict[str, Any], BeforeValidator(lambda given: {} if given is None else given)]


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
        """The keys whose values name code that making the environment would import."""
        # Gymnasium imports what comes before a colon.
        module = ":" in self.name and not self.name.endswith(".npz") and not self.from_python
        wrappers = {f"wrappers.{i}": _foreign_code(one) for i, one in enumerate(self.wrappers)}
        return {"factory": self.factory, "name": self.name if module else None} | wrappers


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


class EvalEnvConfig(WithObjects):
    """How the task on which a policy is evaluated differs from the one on which it trains."""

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
    interval: PerCopy[Count | None]
    episodes: Annotated[Natural, Field(le=10**6)]
    max_steps: Count | Literal["auto"]
    steps_without_limit: PerCopy[Count]
    seed: Natural
    share_env: Switch
    metric: Annotated[Name, AfterValidator(lambda name: name.removeprefix("eval/"))]
    direction: Literal["auto", "maximize", "minimize"]
    video: bool = False
    env: EvalEnvConfig


def maximizes(metric: Any, direction: str) -> bool:
    """Whether more of ``eval.metric`` is better, given ``eval.direction``."""
    if direction == "auto":
        return str(metric).removeprefix("eval/") not in ("return_std", "optimality_gap")
    return direction == "maximize"


class CheckpointConfig(Schema):
    interval: PerCopy[Count]
    keep: Count


class StopConfig(Schema):
    eval_return: Number | None
    seconds: Positive | None


class Config(Settings):
    seed: Natural
    device: str
    log_interval: PerCopy[Count]
    progress: bool
    env: EnvConfig
    collector: CollectorConfig
    logger: LoggerConfig
    eval: EvalConfig
    checkpoint: CheckpointConfig
    summary: bool
    stop: StopConfig
    init_from: str | None
    callbacks: Annotated[list[Target], BeforeValidator(_as_callbacks)]
    experiment: Name | None = None

    @property
    def evaluated_env(self) -> EnvConfig:
        """The task on which the policy is evaluated."""
        return self.eval.env.applied_to(self.env) if self.eval.env.differs else self.env

    def imports(self) -> dict[str, str]:
        """The keys whose values name code that loading or evaluating the policy would run."""
        tasks = {"env": self.env} | (
            {"eval.env": self.evaluated_env} if self.eval.env.differs else {}
        )
        paths = {
            f"{x}.{key}": path for x, env in tasks.items() for key, path in env.imports().items()
        }
        features = getattr(self.algo, "features", None)
        if features is not None and features.name not in ("auto", "one_hot", "fourier"):
            paths["algo.features.name"] = features.name
        if self.policy.name == "custom":
            paths |= {
                "policy.head": self.policy.head,
                "policy.distribution": self.policy.distribution,
            }
        for part in ("encoder", "actor"):
            if (target := self.named(part)) and part not in self.objects:
                paths[f"network.{part}"] = f"{part}.pkl" if target == PYTHON else target["_target_"]
        return {key: path for key, path in paths.items() if path is not None}

    def resolve_intervals(self, copies: int) -> None:
        """Work out the sizes that are no part of the recipe. A run saves them."""
        # A short run's training cannot have seen an episode that is longer than this.
        trained = self.total_frames // (self.env.action_repeat * min(copies, 4))
        between_saves = 200_000 if self.algo.preset == "fast" else 50_000
        automatic: dict[str, Any] = {
            "log_interval": max(1000, 32 * copies),
            "checkpoint.interval": max(between_saves, 500 * copies),
            "eval.interval": "auto",
            "eval.steps_without_limit": min(max(trained, 1000), STEPS_WITH_NO_LIMIT),
        }
        for key, value in automatic.items():
            parent, _, name = key.rpartition(".")
            section = getattr(self, parent) if parent else self
            setattr(section, name, resolved(key, getattr(section, name), value, copies))
        parse(Config, self.model_dump())  # the numbers must keep their limits


def parse_config(values: Any) -> Config:
    return parse(Config, upgrade_config(copy.deepcopy(values)))
