"""The sections of a config that a learner reads, and the user's own parts that they name."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal

from omegaconf import OmegaConf
from pydantic import Field, PrivateAttr, SerializeAsAny, ValidationInfo, field_validator

from torchrl_wpo._errors import RunError
from torchrl_wpo._schema import (
    CONF,
    Count,
    Natural,
    PerCopy,
    Schema,
    Size,
    Switch,
    Target,
    leaves,
    maker,
    parse,
    resolved,
    value_at,
)
from torchrl_wpo.learners.recipes import RECIPES, Recipe, Task

PYTHON = "python"
"""What a config holds in place of an object that came from Python."""
PARTS = {
    "encoder": "network.encoder",
    "actor": "network.actor",
    "critic": "network.critic",
    "loss": "algo.loss._target_",
    "optimizer": "algo.optimizer",
    "replay": "algo.replay",
}
"""The parts that may be the user's own, each with the key that names it."""
Ratio = Annotated[float, Field(gt=1)]
Part = Literal["python"] | Target | None


class PolicyConfig(Schema):
    """The keys of every family. ``runs/unused.py`` says which reads each."""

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


class NetworkConfig(Schema):
    name: str
    random_shift: Annotated[Natural, Field(le=1000)] = 0
    sequence_length: Annotated[Count, Field(le=10_000)] = 1


class EncoderConfig(NetworkConfig):
    channels: Annotated[list[Size], Field(min_length=1)]
    image_features: Annotated[Size, Field(ge=2)]
    encoder: Part
    critic: Part
    actor: Part = None


class RecurrentConfig(EncoderConfig):
    memory_size: Size


class UpdateConfig(Schema):
    compile: Switch = "auto"
    cuda_graph: Switch = "auto"
    bfloat16: Switch = "auto"


SCHEMAS: Mapping[Any, dict[str, Any]] = {
    "algo": RECIPES,
    "policy": dict.fromkeys((x.stem for x in sorted(CONF.glob("policy/*.yaml"))), PolicyConfig),
    "network": dict.fromkeys(["auto", "cnn", "custom"], EncoderConfig)
    | dict.fromkeys(["mlp", "layer_norm"], NetworkConfig)
    | dict.fromkeys(["lstm", "gru"], RecurrentConfig),
}
"""For each section whose keys depend on its ``name``, the schema that each name chooses."""


class WithObjects(Schema):
    """A section for which Python may also give objects, which no file of text can hold."""

    _objects: dict[str, Any] = PrivateAttr(default_factory=dict)

    @property
    def objects(self) -> dict[str, Any]:
        return self._objects


class Settings(WithObjects):
    """``stored_as`` lists what the weights and the scores of a run before version 0.4 mean."""

    total_frames: PerCopy[Count]
    algo: SerializeAsAny[Recipe]
    policy: PolicyConfig
    network: SerializeAsAny[NetworkConfig]
    update: UpdateConfig
    demonstrations: str | None = None
    stored_as: list[Literal["uncentered_values", "unsquashed_actions", "second_episodes"]] = Field(
        default_factory=list
    )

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

    def named(self, part: str) -> Any:
        """What the config holds for one of the ``PARTS``."""
        section, _, key = PARTS[part].partition(".")
        return value_at(getattr(self, section).model_dump(), key)

    def has(self, *parts: str) -> bool:
        """Whether any of these parts is the user's own."""
        return any(part in self.objects or self.named(part) for part in parts)

    def part(self, part: str) -> Any:
        """The object that the user gave, a maker of what the config names, or else ``None``."""
        if part in self.objects:
            return self.objects[part]
        if (target := self.named(part)) == PYTHON:
            raise RunError(
                f"{PARTS[part]} came from Python, and was not saved: pass {part}= again."
            )
        target = {"_target_": target} if isinstance(target, str) else target
        return target and maker(PARTS[part], target)

    def resolve(self, task: Task) -> None:
        """Make the recipe for a task. Each value that the user set stays as it is."""
        values = self.model_dump(include=set(Settings.model_fields), exclude_unset=True)
        whole = self.model_dump(include={"algo"})
        preset = self.algo.many_envs if self.algo.preset == "many_envs" else {}

        def choose(key: str, automatic: Any) -> Any:
            key = key if key in values else f"algo.{key}"
            parent, _, name = key.rpartition(".")
            section = value_at(values, parent) if parent else values
            automatic = resolved(key, preset.get(key, "auto"), automatic, task.copies)
            given = section.get(name, value_at(whole, key))  # an earlier release lacked some keys
            section[name] = resolved(key, given, automatic, task.copies)
            return section[name]

        self.algo.choose_for(task, choose)
        for path, value in leaves(["algo"], values["algo"] | {"loss": {}, "hindsight": {}}):
            if "auto" in (value if isinstance(value, list) else [value]) and len(path) == 2:
                raise RunError(f"{'.'.join(path)}=auto is not valid: it should be a number.")
        checked = parse(Settings, values)
        self.total_frames, self.algo = checked.total_frames, checked.algo


def option(group: str, name: Any) -> dict[str, Any]:
    """The values of a file in ``conf``, over those of the files that it extends."""
    if not (path := CONF / group / f"{name}.yaml").is_file():
        raise RunError(f"{group}={name!r} is not valid: use one of {', '.join(SCHEMAS[group])}.")
    own: Any = OmegaConf.to_container(OmegaConf.load(path))
    values: dict[str, Any] = {}
    for parent in own.pop("defaults", [])[:-1]:  # the last is _self_
        values = merged(values, option(group, parent))
    return merged(values, own.get(group, own))


def merged(values: dict[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """``values`` with the ``changes``, at any depth."""
    values = dict(values)
    for key, change in changes.items():
        is_section = isinstance(values.get(key), dict) and isinstance(change, Mapping)
        values[key] = merged(values[key], change) if is_section else change
    return values
