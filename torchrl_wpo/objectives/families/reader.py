"""Finding the family of an actor's distribution."""

from contextlib import nullcontext
from typing import Any

import torch
from tensordict import NestedKey, TensorDictBase, unravel_key
from tensordict.nn import (
    CompositeDistribution,
    ProbabilisticTensorDictModule,
    ProbabilisticTensorDictSequential,
)
from torch import Tensor
from torch import distributions as D
from torch.nn.utils import parametrize
from torchrl.modules import TanhNormal

from torchrl_wpo.geometry.autodiff import may_read
from torchrl_wpo.geometry.shapes import at_least_float32
from torchrl_wpo.objectives.contexts import without_autocast
from torchrl_wpo.objectives.families.anatomy import (
    behaves_as,
    core_of,
    is_learned,
    root_of,
    split_squash,
    squash_between,
)
from torchrl_wpo.objectives.families.base import Family
from torchrl_wpo.objectives.families.categorical import CategoricalFamily
from torchrl_wpo.objectives.families.gaussian import DiagonalGaussian
from torchrl_wpo.objectives.families.general import Estimation
from torchrl_wpo.objectives.families.own import (
    OwnCategoricalFamily,
    OwnFamily,
    OwnSquashedFamily,
    Recipe,
)
from torchrl_wpo.objectives.families.table import DISCRETE, Reading, Row, find_row
from torchrl_wpo.objectives.steady import OwnLayers
from torchrl_wpo.objectives.utils import is_shipped

_COMPOSITE = "Composite actions are not supported: join them into one tensor."
_BOUNDS = ("low", "high")
_MOST_CHOICES_TO_SUM = 64


def _inherits(instance: Any, kind: type, *names: str) -> bool:
    methods = (getattr(getattr(instance, name, None), "__func__", None) for name in names)
    return all(own is getattr(kind, name) for own, name in zip(methods, names, strict=True))


def _support(dist: Any) -> Any:
    """The support that the class declares for all its instances, if it declares one."""
    support = getattr(type(dist), "support", None)
    return None if isinstance(support, property) else support


def _stock_head(actor: Any) -> Any:
    """The module that builds the actor's distribution, unless a ``get_dist`` is the user's own."""
    if not hasattr(actor, "get_dist"):
        raise TypeError(f"actor_network must be a ProbabilisticActor, got {type(actor)}.")
    if not _inherits(
        actor, ProbabilisticTensorDictSequential, "get_dist", "build_dist_from_params"
    ):
        return None
    heads = [m for m in actor.modules() if isinstance(m, ProbabilisticTensorDictModule)]
    if actor.return_composite or heads[-1].distribution_class is CompositeDistribution:
        raise TypeError(_COMPOSITE)
    return heads[-1] if _inherits(heads[-1], ProbabilisticTensorDictModule, "get_dist") else None


class FamilyReader:
    """Runs an actor, and presents its distribution as a :class:`Family`.

    Args:
        actor: a ``ProbabilisticActor``, or any module with a ``get_dist``.
        transport: the family is for WPO, which refuses the distributions that it cannot move.
    """

    def __init__(self, actor: Any, *, transport: bool) -> None:
        self.actor, self._head, self._transport = actor, _stock_head(actor), transport
        self._checked, self._squash_holds = not transport, True
        self._keys: dict[str, NestedKey] = {}
        self._data: list[str] = []
        self.own_layers = OwnLayers(actor)
        # Learned bounds show only in autograd's graph, and a parametrisation may cache its result
        # with or without one. For such an actor the graph is always recorded.
        self._needs_graph = True
        if self._head is not None:
            for name, key in zip(self._head.dist_keys, self._head.in_keys, strict=True):
                self._keys[name if isinstance(name, str) else name[-1]] = key
            written = {
                unravel_key(key)
                for part in list(actor.module.children())[:-1]
                for key in part.out_keys
            }
            self._data = [name for name, k in self._keys.items() if unravel_key(k) not in written]
            kind = self._head.distribution_class
            if isinstance(kind, type):
                find_row(kind, transport=transport)
                self._needs_graph = (
                    not is_shipped(kind)
                    or any(name in self._keys for name in _BOUNDS)
                    or any(map(parametrize.is_parametrized, actor.modules()))
                )

    @property
    def keys(self) -> list[NestedKey] | None:
        """The keys of :meth:`run`'s output that the distribution reads, if that is a TensorDict."""
        return None if self._head is None else list(self._keys.values())

    def _recording(self) -> Any:
        return torch.enable_grad() if self._needs_graph else nullcontext()

    def run(self, tensordict: TensorDictBase) -> Any:
        """Run the actor's network, which writes to ``tensordict``."""
        method = self.actor.get_dist if self._head is None else self.actor.get_dist_params
        with self._recording():
            return method(tensordict)

    def family(self, outputs: Any, ndim: int, estimation: Estimation) -> Family:
        """The family of what :meth:`run` returned, on a batch with ``ndim`` dimensions."""
        if self._head is None:
            return self._from_distribution(outputs, ndim, estimation)
        inputs = {}
        for name, key in self._keys.items():
            value = outputs.get(key, None)
            if value is None:
                raise KeyError(f"The actor's distribution reads {key!r}, which nothing wrote.")
            inputs[name] = at_least_float32(value)
        with without_autocast(value.device), self._recording():
            return self._from_inputs(inputs, ndim, estimation)

    def _from_inputs(self, inputs: dict[str, Tensor], ndim: int, estimation: Estimation) -> Family:
        kind, options = self._head.distribution_class, dict(self._head.distribution_kwargs.items())
        plain = sorted(inputs) == ["loc", "scale"] and not options.get("tanh_loc", False)
        if kind is TanhNormal and plain and not is_learned(*options.values()):
            # Building a TanhNormal copies its bounds to the device and checks them on the host.
            loc, scale = torch.broadcast_tensors(inputs["loc"], inputs["scale"])
            squash = squash_between(options.get("low", -1.0), options.get("high", 1.0), loc)
            return DiagonalGaussian((loc, scale), squash)

        dist = kind(**inputs, **options)
        params, data = {}, {}
        for name, value in inputs.items():
            fixed = name in (*self._data, *_BOUNDS) and not value.requires_grad
            if fixed or not value.is_floating_point():
                data[name] = value
            else:
                params[name] = value
        like = next(iter(params.values() or inputs.values()))
        for name, value in options.items():
            if is_learned(value):  # a weight that all states share, such as a scale
                params[name] = value.expand(*like.shape[: like.ndim - value.ndim], *value.shape)
        recipe = Recipe(lambda given: kind(**{**options, **given}), params, data, ndim)
        return self._family(dist, like, recipe, estimation)

    def _from_distribution(self, dist: Any, ndim: int, estimation: Estimation) -> Family:
        """For a ``get_dist`` of the user's own, whose inputs cannot be seen."""
        if isinstance(dist, CompositeDistribution):
            raise TypeError(_COMPOSITE)
        inner = dist
        while hasattr(inner, "base_dist"):
            inner = inner.base_dist
        tensors = (value for value in vars(inner).values() if isinstance(value, Tensor))
        like = at_least_float32(next(tensors, torch.zeros(())))
        latent, squash = split_squash(dist, like)
        core = core_of(latent or dist)
        known, row = self._find(core)
        if row.family is not None and behaves_as(core, known):
            return row.family(Reading(core, squash, ndim, estimation))
        kind = type(core)
        if not kind.__module__.startswith("torch.") or kind is D.TransformedDistribution:
            raise TypeError(
                f"The actor's own get_dist hides the arguments of its {kind.__name__}, which the "
                "step needs. Give that class to a ProbabilisticActor as its distribution_class."
            )
        names = [n for n in core.arg_constraints if n != "probs" or "logits" not in vars(core)]
        params = {name: getattr(core, name) for name in names}
        family = OwnFamily(
            Recipe(lambda given: kind(**given), params, {}, ndim), squash, estimation
        )
        family.simplex = _support(core) is D.constraints.simplex
        return family

    def _find(self, core: Any) -> tuple[type, Row]:
        """The table's entry for ``core``, once it has passed the table's refusals."""
        root = root_of(core)
        row = find_row(type(root), transport=self._transport)[1]
        if self._transport and getattr(_support(root), "is_discrete", False):
            raise TypeError(f"{type(root).__name__} {DISCRETE}")
        if not self._checked and not torch.compiler.is_compiling():
            # Only at the first call, since reading a value makes the host wait for a GPU.
            for name in row.above_one:
                if may_read(value := getattr(root, name)) and (value < 1).any():
                    raise ValueError(
                        f"{type(root).__name__}'s {name} is below 1, so it has density at the "
                        "edge of its support, where WPO's derivation needs none. Keep it above 2, "
                        "with 2 + softplus(x), for example."
                    )
            self._checked = True
        return find_row(type(core), transport=False)

    def _family(self, dist: Any, like: Tensor, recipe: Recipe, estimation: Estimation) -> Family:
        latent, squash = split_squash(dist, like)
        if latent is None:
            if squash is not None and self._transport and self._squash_holds:
                return OwnSquashedFamily(recipe, squash, estimation, self._drop_squash)
            return OwnFamily(recipe, None, estimation)
        core = core_of(latent)
        known, row = self._find(core)
        reading = Reading(core, squash, recipe.ndim, estimation)
        # A step over the weights is the same in any parameters. WPO's step in each state is not.
        same_parameters = type(core).__init__ is known.__init__ and all(  # type: ignore[misc]
            name in row.parameters for name in recipe.params
        )
        if row.family and behaves_as(core, known) and (same_parameters or not self._transport):
            return row.family(reading)

        def make(given: dict[str, Tensor]) -> Any:
            made = recipe.make(given)
            return made if squash is None else split_squash(made, like)[0]

        rebuilt = Recipe(make, recipe.params, recipe.data, recipe.ndim)
        if row.family is not None and row.no_transport == DISCRETE:
            parent = row.family(reading)
            assert isinstance(parent, CategoricalFamily)
            if parent.params[0].shape[-1] <= _MOST_CHOICES_TO_SUM:
                choices = parent.every_action().to(
                    like.dtype if known is D.Bernoulli else torch.long
                )
                inner = Recipe(lambda given: core_of(make(given)), *rebuilt[1:])
                return OwnCategoricalFamily(inner, estimation, choices, parent.params[0].ndim - 1)
        family = OwnFamily(rebuilt, squash, estimation)
        family.simplex = _support(core) is D.constraints.simplex
        return family

    def _drop_squash(self) -> None:
        self._squash_holds = False
