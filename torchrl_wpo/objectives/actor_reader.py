"""Running an actor, and finding the independent parts of its policy."""

from contextlib import nullcontext
from functools import partial
from typing import Any, NamedTuple

import torch
from tensordict import NestedKey, TensorDictBase, unravel_key
from tensordict.nn import (
    CompositeDistribution,
    ProbabilisticTensorDictModule,
    ProbabilisticTensorDictSequential,
    TensorDictSequential,
)
from torch import Tensor
from torch.nn.utils import parametrize

from torchrl_wpo._torch.fallbacks import Fallbacks
from torchrl_wpo.geometry.shapes import at_least_float32
from torchrl_wpo.objectives.contexts import without_autocast
from torchrl_wpo.objectives.families.general import Estimation
from torchrl_wpo.objectives.families.reader import (
    BOUNDS,
    FamilyReader,
    is_discrete,
    may_hide_weights,
)
from torchrl_wpo.objectives.families.table import find_row
from torchrl_wpo.objectives.policy import Part, Policy
from torchrl_wpo.objectives.steady import OwnLayers
from torchrl_wpo.objectives.utils import as_path, overlap


class _Source(NamedTuple):
    """Where one part's distribution comes from.

    Attributes:
        key: the key of its action.
        head: the probabilistic module that builds it.
        name: its name in that module's ``distribution_map``, if the module has one.
    """

    key: NestedKey
    head: Any
    name: NestedKey | None = None

    @property
    def kind(self) -> Any:
        kind, keywords = _class_and_keywords(self.head)
        return kind if self.name is None else keywords["distribution_map"][self.name]

    @property
    def options(self) -> dict[str, Any]:
        keywords = _class_and_keywords(self.head)[1]
        if self.name is None:
            return keywords
        return dict((keywords.get("extra_kwargs") or {}).get(self.name, {}).items())

    @property
    def keys(self) -> dict[str, NestedKey]:
        """The keys that the head reads, by the names under which its distribution takes them."""
        pairs = zip(self.head.dist_keys, self.head.in_keys, strict=True)
        return {name if isinstance(name, str) else name[-1]: key for name, key in pairs}

    def inputs(self, outputs: TensorDictBase) -> dict[str, Tensor]:
        keys = self.keys
        if self.name is not None:
            group = unravel_key((keys["params"], self.name))
            keys = {name: (group, name) for name in _entry(outputs, group).keys()}  # noqa: SIM118
        return {name: at_least_float32(_entry(outputs, key)) for name, key in keys.items()}


def _class_and_keywords(head: Any) -> tuple[Any, dict[str, Any]]:
    """What makes a head's distribution, and its fixed keywords, with a ``partial`` opened."""
    kind, keywords = head.distribution_class, dict(head.distribution_kwargs.items())
    if isinstance(kind, partial) and not kind.args:
        return kind.func, kind.keywords | keywords
    return kind, keywords


def _entry(outputs: TensorDictBase, key: NestedKey) -> Any:
    value = outputs.get(key, None)
    if value is None:
        raise KeyError(f"The actor's distribution reads {key!r}, which nothing wrote.")
    return value


def _inherits(instance: Any, kind: type, *names: str) -> bool:
    methods = (getattr(getattr(instance, name, None), "__func__", None) for name in names)
    return all(own is getattr(kind, name) for own, name in zip(methods, names, strict=True))


def _is_head(module: Any) -> bool:
    return isinstance(module, ProbabilisticTensorDictModule)


def _is_stock(module: Any) -> bool:
    """Whether a head or an actor builds its distribution in tensordict's own way."""
    if _is_head(module):
        return _inherits(module, ProbabilisticTensorDictModule, "get_dist")
    kind = ProbabilisticTensorDictSequential
    return _inherits(module, kind, "get_dist", "build_dist_from_params")


def _steps(module: Any) -> list[Any]:
    """The modules of a sequence in order, with each inner sequence that holds a head opened."""
    if isinstance(module, TensorDictSequential) and any(map(_is_head, module.modules())):
        return [step for child in module.module.children() for step in _steps(child)]
    return [module]


def _part_key(name: NestedKey, sample_keys: list[NestedKey]) -> NestedKey:
    """Where a composite distribution's part is stored. One other key is the group of all parts."""
    if len(sample_keys) == 1 and not overlap([name], sample_keys):
        return unravel_key((sample_keys[0], name))
    return unravel_key(name)


def _sources(head: Any) -> list[_Source]:
    kind, keywords = _class_and_keywords(head)
    if kind is not CompositeDistribution:
        return [_Source(head.dist_sample_keys[0], head)]
    renamed = {unravel_key(old): new for old, new in (keywords.get("name_map") or {}).items()}
    return [
        _Source(_part_key(renamed.get(unravel_key(name), name), head.dist_sample_keys), head, name)
        for name in keywords["distribution_map"]
    ]


def _reads_a_group(source: _Source, written: list[NestedKey]) -> bool:
    """Whether a function or a class of the user's takes a whole group of parameters."""
    groups = {unravel_key(key[:n]) for key in map(as_path, written) for n in range(1, len(key))}
    return source.name is None and not groups.isdisjoint(map(unravel_key, source.keys.values()))


def _check_independent(steps: list[Any]) -> None:
    drawn: list[NestedKey] = []
    for step in steps:
        if found := overlap(drawn, step.in_keys):
            raise TypeError(
                f"A later part of the actor reads the sampled {found[0]!r}. The parts of a "
                "composite action must be independent, given the state."
            )
        drawn += step.dist_sample_keys if _is_head(step) else []


class ActorReader:
    """Runs an actor, and presents its distribution as a :class:`Policy`.

    Args:
        actor: a ``ProbabilisticActor``, or any module with a ``get_dist``.
        transport: the policy is for WPO, and not for the natural policy gradient.

    Attributes:
        sources: where each part comes from. It is empty if a ``get_dist`` is the user's own.
        fallbacks: those of the loss that owns this reader.
        may_hide_weights: whether a distribution may depend on weights that it is not given.
    """

    def __init__(self, actor: Any, *, transport: bool) -> None:
        if not hasattr(actor, "get_dist"):
            raise TypeError(f"actor_network must be a ProbabilisticActor, got {type(actor)}.")
        self.actor, self.transport, self.own_layers = actor, transport, OwnLayers(actor)
        self.sources: list[_Source] = []
        self.fallbacks = Fallbacks()
        self._steps: list[Any] | None = None
        self._readers: dict[int, FamilyReader] = {}
        if not _is_head(actor) and _is_stock(actor):
            steps = _steps(actor)
            heads = list(filter(_is_head, steps))
            # TorchRL's own way to the parameters would skip the networks of an inner actor.
            if actor.return_composite or not _is_head(list(actor.module.children())[-1]):
                _check_independent(steps)
                self._steps = [step for step in steps if not _is_head(step)]
            else:
                heads = heads[-1:]
            inner = [x for x in actor.modules() if isinstance(x, ProbabilisticTensorDictSequential)]
            if all(map(_is_stock, heads + inner * actor.return_composite)):
                self.sources = [source for head in heads for source in _sources(head)]
            written = [key for step in steps if step not in heads for key in step.out_keys]
            if any(_reads_a_group(source, written) for source in self.sources):
                self.sources = []
            self._data = [
                [name for name, key in source.keys.items() if not overlap([key], written)]
                for source in self.sources
            ]
        for source in self.sources:
            if isinstance(source.kind, type):
                find_row(source.kind)
        self.may_hide_weights = self._may_hide_weights()

    def _may_hide_weights(self) -> bool:
        """Whether autograd's graph must be recorded even where no gradient is wanted.

        Learned bounds show only in that graph, and a parametrisation may cache its result with
        or without one.
        """
        return (
            not self.sources
            or any(map(parametrize.is_parametrized, self.actor.modules()))
            or any(
                may_hide_weights(source.kind)
                or source.name is not None
                or any(name in source.keys for name in BOUNDS)
                for source in self.sources
            )
        )

    @property
    def keys(self) -> list[NestedKey] | None:
        """The keys of :meth:`run`'s output that the policy reads, if that is a TensorDict."""
        return [key for source in self.sources for key in source.keys.values()] or None

    @property
    def is_composite(self) -> bool:
        """Whether the action is known to have parts."""
        has_names = any(source.name is not None for source in self.sources)
        return has_names or len(getattr(self.actor, "dist_sample_keys", ())) > 1

    def discrete(self, key: NestedKey) -> dict[NestedKey, bool]:
        """For each action's key, whether its class shows it to be discrete.

        A policy of one part has the key ``key``.
        """
        if not self.sources:
            keys = getattr(self.actor, "dist_sample_keys", [key])
            return dict.fromkeys(keys if len(keys) > 1 else [key], False)
        return {
            self._key(source, key): isinstance(source.kind, type) and is_discrete(source.kind)
            for source in self.sources
        }

    def _key(self, source: _Source, key: NestedKey) -> NestedKey:
        return key if len(self.sources) == 1 and source.name is None else source.key

    def _recording(self) -> Any:
        return torch.enable_grad() if self.may_hide_weights else nullcontext()

    def run(self, tensordict: TensorDictBase) -> Any:
        """Run the actor's network, which writes to ``tensordict``."""
        with self._recording():
            if not self.sources:
                return self.actor.get_dist(tensordict)
            if self._steps is None:
                return self.actor.get_dist_params(tensordict)
            for step in self._steps:
                tensordict = step(tensordict)
            return tensordict

    def _reader(self, index: int) -> FamilyReader:
        if index not in self._readers:
            self._readers[index] = FamilyReader(transport=self.transport, fallbacks=self.fallbacks)
        return self._readers[index]

    def policy(self, outputs: Any, key: NestedKey, ndim: int, estimation: Estimation) -> Policy:
        """The policy in what :meth:`run` returned, on a batch with ``ndim`` dimensions."""
        parts = []
        if not self.sources:
            dists = {key: outputs}
            if isinstance(outputs, CompositeDistribution):
                keys = getattr(self.actor, "dist_sample_keys", [])
                dists = {_part_key(name, keys): dist for name, dist in outputs.dists.items()}
            for index, (own, dist) in enumerate(dists.items()):
                parts.append(
                    Part(own, self._reader(index).from_distribution(dist, ndim, estimation))
                )
        for index, source in enumerate(self.sources):
            inputs = source.inputs(outputs)
            given = source.kind, inputs, source.options, self._data[index]
            with without_autocast(next(iter(inputs.values())).device), self._recording():
                family = self._reader(index).from_inputs(*given, ndim, estimation)
            parts.append(Part(self._key(source, key), family))
        return Policy(parts, ndim)
