"""Inspecting an actor once, to find the independent parts of its policy and how to reach them."""

from collections.abc import Callable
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

from torchrl_wpo._torch.contexts import without_autocast
from torchrl_wpo.geometry.shapes import at_least_float32
from torchrl_wpo.objectives.adapters.fallbacks import Fallbacks
from torchrl_wpo.objectives.adapters.family_reader import BOUNDS, FamilyReader, is_discrete
from torchrl_wpo.objectives.adapters.unwrap import is_shipped, may_hide_weights
from torchrl_wpo.objectives.families.table import common_family
from torchrl_wpo.objectives.keys import as_path, overlap
from torchrl_wpo.objectives.policy import FactoredPolicy


class ActorOutput(NamedTuple):
    """A copy of a batch that the actor has written to, and what the actor returned."""

    states: TensorDictBase
    result: Any  # the distribution's inputs or, from a get_dist of the user's own, the distribution


class ActorReader:
    """Knows how to run one actor, and how to read its output as a :class:`FactoredPolicy`.

    Attributes:
        network: a ``ProbabilisticActor``, or any module with a ``get_dist``.
        for_wpo: whether the policy is for WPO, and not for the natural policy gradient.
        fallbacks: those of the loss that owns this reader.
        is_composite: whether the action is known to have parts.
        may_hide_weights: whether the policy may depend on weights that show only in autograd's
            graph, as learned bounds do. That graph is then recorded even under ``no_grad``.
        untried_layers: the layers of the user's own classes, until each class has been tried.
        deterministic_layers: those classes that proved to be deterministic in training mode.
    """

    def __init__(self, network: Any, *, for_wpo: bool) -> None:
        if not hasattr(network, "get_dist"):
            raise TypeError(f"actor_network must be a ProbabilisticActor, got {type(network)}.")
        self.network, self.for_wpo, self.fallbacks = network, for_wpo, Fallbacks()
        self._parts, self._steps = _find_parts(network)
        self._family_readers: dict[int, FamilyReader] = {}  # each remembers what it has seen
        self._sample_keys = getattr(network, "dist_sample_keys", [])
        self._has_names = any(part.name is not None for part in self._parts)
        self.is_composite = self._has_names or len(self._sample_keys) > 1
        self.may_hide_weights = (
            self._has_names
            or not self._parts
            or any(map(parametrize.is_parametrized, network.modules()))  # it may cache its result
            or any(may_hide_weights(part.kind) or part.keys.keys() & BOUNDS for part in self._parts)
        )
        self.untried_layers = [layer for layer in network.modules() if not is_shipped(type(layer))]
        self.deterministic_layers: list[type] = []

    def action_keys(self, key: NestedKey | list[NestedKey]) -> dict[NestedKey, bool]:
        """Return each part's key, and whether its class shows it to be discrete.

        ``key`` is the loss's own key for the action, which a policy of one part takes.
        """
        key = key[0] if isinstance(key, list) else key
        if not self._parts:
            return dict.fromkeys(self._sample_keys if self.is_composite else [key], False)
        if len(self._parts) == 1 and not self._has_names:
            return {key: self._parts[0].discrete}
        return {part.key: part.discrete for part in self._parts}

    def run(self, batch: TensorDictBase) -> ActorOutput:
        """Run the network as far as its distribution, with whatever weights it holds."""
        states = result = batch.copy()
        with torch.enable_grad() if self.may_hide_weights else nullcontext():
            if not self._parts:
                result = self.network.get_dist(states)
            elif self._steps is None:
                result = self.network.get_dist_params(states)
            else:
                for step in self._steps:
                    result = step(result)
        return ActorOutput(states, result)

    def join(self, batch: TensorDictBase, chunks: list[ActorOutput]) -> ActorOutput:
        """Return the output for a whole batch, from those for its consecutive chunks."""
        if len(chunks) == 1:
            return chunks[0]
        if not self._parts:
            raise TypeError("chunk_size needs an actor that does not override get_dist.")
        keys = [*self.network.out_keys, *(k for part in self._parts for k in part.keys.values())]
        written: Any = torch.cat([chunk.result.select(*keys, strict=False) for chunk in chunks])
        states = batch.copy().update(written)
        return ActorOutput(states, states)

    def read(self, output: ActorOutput, key: Any, fisher: Callable[[], Any]) -> FactoredPolicy:
        """Return the policy in an output of :meth:`run`, given a loss's key and Fisher options."""
        keys, ndim, families = list(self.action_keys(key)), output.states.ndim, []
        if not self._parts:
            dists = {key[0] if isinstance(key, list) else keys[0]: output.result}
            if isinstance(output.result, CompositeDistribution):
                dists = {_part_key(n, self._sample_keys): x for n, x in output.result.dists.items()}
            keys = list(dists)
            for index, dist in enumerate(dists.values()):
                reader = self._family_readers.setdefault(index, FamilyReader(self))
                families.append(reader.from_distribution(dist, ndim, fisher()))
        for index, part in enumerate(self._parts):
            inputs, options = part.arguments(output.result)
            recording = torch.enable_grad() if self.may_hide_weights else nullcontext()
            with without_autocast(next(iter(inputs.values())).device), recording:
                family = common_family(part.kind, inputs, options)
                if family is None:
                    reader = self._family_readers.setdefault(index, FamilyReader(self))
                    family = reader.from_inputs(part, inputs, options, ndim, fisher())
            families.append(family)
        return FactoredPolicy(dict(zip(keys, families, strict=True)), output.states, ndim)


class _Part:
    """Where one part's distribution comes from.

    Attributes:
        key: the key of its action.
        name: its name in its head's ``distribution_map``, if the head has one.
        kind: the class or function that makes it.
        keys: the keys that the head reads, by the names under which the distribution takes them.
        data: those of the names whose values come from the batch, and are not ``written``.
    """

    def __init__(self, head: Any, name: NestedKey | None, written: list[NestedKey]) -> None:
        self._head, self.name, self.key = head, name, head.dist_sample_keys[0]
        self.kind, self._fixed = _opened(head.distribution_class)
        if name is not None:
            keywords = self._fixed | dict(head.distribution_kwargs.items())
            self.kind = keywords["distribution_map"][name]
            renamed = {unravel_key(k): new for k, new in (keywords.get("name_map") or {}).items()}
            self.key = _part_key(renamed.get(unravel_key(name), name), head.dist_sample_keys)
        self.discrete = is_discrete(self.kind)
        pairs = zip(head.dist_keys, head.in_keys, strict=True)
        self.keys = {as_path(argument)[-1]: key for argument, key in pairs}
        self.data = [argument for argument, key in self.keys.items() if not overlap([key], written)]

    def arguments(self, outputs: TensorDictBase) -> tuple[dict[str, Tensor], dict[str, Any]]:
        """Return the distribution's tensors from ``outputs``, and its keywords as they are now."""
        keys, options = self.keys, self._fixed | dict(self._head.distribution_kwargs.items())
        if self.name is not None:
            options = dict((options.get("extra_kwargs") or {}).get(self.name, {}).items())
            group = unravel_key((keys["params"], self.name))
            names = outputs.get(group, {}).keys()
            keys = {name: (group, name) for name in names} or {"params": group}
        inputs = {}
        for argument, key in keys.items():
            if (value := outputs.get(key, None)) is None:
                raise KeyError(f"The actor's distribution reads {key!r}, which nothing wrote.")
            inputs[argument] = at_least_float32(value)
        return inputs, options


def _find_parts(actor: Any) -> tuple[list[_Part], list[Any] | None]:
    """Return the policy's parts, and the modules to run if ``get_dist_params`` would not serve.

    There are no parts if only the actor's ``get_dist`` can make its distribution.
    """
    if _is_head(actor) or not _is_stock(actor):
        return [], None
    steps, own_steps = _flattened(actor), None
    heads = list(filter(_is_head, steps))
    # TorchRL's own way to the parameters would skip the networks of an inner actor.
    if actor.return_composite or not _is_head(list(actor.module.children())[-1]):
        _check_independent(steps)
        own_steps = [step for step in steps if not _is_head(step)]
    else:
        heads = heads[-1:]
    inner = [x for x in actor.modules() if isinstance(x, ProbabilisticTensorDictSequential)]
    if not all(map(_is_stock, heads + inner if actor.return_composite else heads)):
        return [], None
    written = [key for step in steps if step not in heads for key in step.out_keys]
    parts = [_Part(head, name, written) for head in heads for name in _part_names(head)]
    # A function or a class of the user's may take a whole group of parameters.
    groups = {key[:n] for key in map(as_path, written) for n in range(1, len(key))}
    read = {as_path(key) for part in parts if part.name is None for key in part.keys.values()}
    return ([], None) if groups & read else (parts, own_steps)


def _opened(kind: Any) -> tuple[Any, dict[str, Any]]:
    """Return the function and the keywords inside a ``partial``, or else ``kind`` and none."""
    return (kind.func, kind.keywords) if isinstance(kind, partial) and not kind.args else (kind, {})


def _part_names(head: Any) -> list[Any]:
    kind, fixed = _opened(head.distribution_class)
    if kind is not CompositeDistribution:
        return [None]
    return list((fixed | dict(head.distribution_kwargs.items()))["distribution_map"])


def _part_key(name: NestedKey, sample_keys: list[NestedKey]) -> NestedKey:
    """Return the key of a composite action's part. One other sample key is the parts' group."""
    if len(sample_keys) == 1 and not overlap([name], sample_keys):
        return unravel_key((sample_keys[0], name))
    return unravel_key(name)


def _is_head(module: Any) -> bool:
    return isinstance(module, ProbabilisticTensorDictModule)


def _is_stock(module: Any) -> bool:
    """Return whether a head or an actor builds its distribution in tensordict's own way."""
    kind, names = ProbabilisticTensorDictSequential, ["get_dist", "build_dist_from_params"]
    if _is_head(module):
        kind, names = ProbabilisticTensorDictModule, ["get_dist"]
    own = [getattr(getattr(module, name, None), "__func__", None) for name in names]
    return own == [getattr(kind, name) for name in names]


def _flattened(module: Any) -> list[Any]:
    """Return the modules of a sequence in order, opening each inner one that holds a head."""
    if isinstance(module, TensorDictSequential) and any(map(_is_head, module.modules())):
        return [step for child in module.module.children() for step in _flattened(child)]
    return [module]


def _check_independent(steps: list[Any]) -> None:
    drawn: list[NestedKey] = []
    for step in steps:
        if found := overlap(drawn, step.in_keys):
            raise TypeError(
                f"A later part of the actor reads the sampled {found[0]!r}. The parts of a "
                "composite action must be independent, given the state."
            )
        if _is_head(step):
            drawn += step.dist_sample_keys
