"""Finding the family of a distribution, whatever its class."""

from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch import distributions as D

from torchrl_wpo._torch.autodiff import may_read
from torchrl_wpo.geometry.shapes import at_least_float32
from torchrl_wpo.modules.distributions import FORBIDDEN
from torchrl_wpo.objectives.adapters import unwrap
from torchrl_wpo.objectives.families import custom
from torchrl_wpo.objectives.families.base import Family, FisherOptions
from torchrl_wpo.objectives.families.categorical import CategoricalFamily
from torchrl_wpo.objectives.families.custom import CustomFamily, PathwiseFamily, Recipe
from torchrl_wpo.objectives.families.table import Unwrapped, find_row, torch_mixture

BOUNDS = ("low", "high")
_MOST_CHOICES_TO_SUM = 64


def _support(kind: type) -> Any:
    """Return the support that the class declares for all its instances, if it declares one."""
    support = getattr(kind, "support", None)
    return None if isinstance(support, property) else support


def is_discrete(kind: Any) -> bool:
    """Return whether ``kind`` is a class that is known, or declares itself, to be discrete."""
    if not isinstance(kind, type):
        return False
    return find_row(kind)[1].discrete or getattr(_support(kind), "is_discrete", False)


def _custom(kind: type[CustomFamily], dist: Unwrapped, recipe: Recipe) -> CustomFamily:
    """Return a family that knows the distribution only through its own methods."""
    family = kind(recipe, dist.squash, dist.fisher)
    family.simplex = _support(type(dist.core)) is D.constraints.simplex
    family.discrete = is_discrete(type(unwrap.root_of(dist.core)))
    return family


class FamilyReader:
    """Presents one part's distribution as a :class:`Family`, and remembers what it learns."""

    def __init__(self, actor_reader: Any) -> None:
        self._for_wpo, self._fallbacks = actor_reader.for_wpo, actor_reader.fallbacks
        self._squash_holds, self._has_hidden_weights, self._near_edge = True, False, False

    def from_inputs(
        self, part: Any, inputs: dict[str, Tensor], options: Any, ndim: int, fisher: FisherOptions
    ) -> Family:
        """Return the family of ``part.kind(**inputs, **options)``. The batch has ``ndim``."""
        kind, logits = part.kind, inputs.get("logits")
        if logits is not None and part.discrete:
            # A last state may forbid every choice, and a row of −∞ would give NaN gradients.
            inputs = inputs | {"logits": logits.masked_fill(logits == -torch.inf, FORBIDDEN)}
        dist = kind(**inputs, **options)
        params, data = {}, {}
        for name, value in inputs.items():
            is_fixed = name in (*part.data, *BOUNDS) and not value.requires_grad
            if is_fixed or not value.is_floating_point():
                data[name] = value
            else:
                params[name] = value
        like = next(iter(params.values() or inputs.values()))
        for name, value in options.items():
            if unwrap.is_learned(value):  # a weight that all states share, such as a scale
                params[name] = value.expand(*like.shape[: like.ndim - value.ndim], *value.shape)
        may_hide = unwrap.may_hide_weights(kind)
        recipe = Recipe(lambda own: kind(**{**options, **own}), params, data, ndim, may_hide)
        family = self._from_recipe(dist, like, recipe, fisher)
        if logits is not None and isinstance(family, CategoricalFamily):
            family.note_empty(logits)
        return family

    def from_distribution(self, dist: Any, ndim: int, fisher: FisherOptions) -> Family:
        """Return the family of what a user's own ``get_dist`` gave, whose inputs are not seen."""
        inner = dist
        while hasattr(inner, "base_dist"):
            inner = inner.base_dist
        tensors = (value for value in vars(inner).values() if isinstance(value, Tensor))
        latent, squash = unwrap.split_squash(dist, at_least_float32(next(tensors, torch.zeros(()))))
        if latent is None:
            latent, squash = dist, None
        core, whole = unwrap.core_of(latent), Recipe(lambda given: latent, {}, {}, ndim)
        unwrapped, (known, row) = Unwrapped(core, squash, ndim, fisher), find_row(type(core))
        if self._moves_samples(unwrapped):
            return self._with_hidden_weights(unwrapped, whole)
        if row.family is not None and unwrap.behaves_as(core, known):
            return row.family(unwrapped)
        if mixture := torch_mixture(unwrapped):
            return mixture
        # One of torch's own distributions can be made again from its attributes.
        names = core.arg_constraints if type(core).__module__.startswith("torch.") else []
        params = {n: getattr(core, n) for n in names if n != "probs" or "logits" not in vars(core)}
        if not params:
            return self._with_hidden_weights(unwrapped, whole)
        return _custom(CustomFamily, unwrapped, Recipe(lambda x: type(core)(**x), params, {}, ndim))

    def _from_recipe(
        self, dist: Any, like: Tensor, recipe: Recipe, fisher: FisherOptions
    ) -> Family:
        latent, squash = unwrap.split_squash(dist, like)
        if latent is None:  # it is squashed, and overrides how it samples or scores
            if self._hides_weights(recipe):
                return self._with_hidden_weights(Unwrapped(dist, None, recipe.ndim, fisher), recipe)
            if squash is not None and self._for_wpo and self._squash_holds:
                on_escape = partial(setattr, self, "_squash_holds", False)
                return custom.CustomSquashedFamily(recipe, squash, fisher, on_escape)
            return CustomFamily(recipe, None, fisher)
        if squash is not None:
            make = recipe.make
            recipe = recipe._replace(make=lambda x: unwrap.split_squash(make(x), like)[0])
        core = unwrap.core_of(latent)
        unwrapped = Unwrapped(core, squash, recipe.ndim, fisher)
        if self._moves_samples(unwrapped):
            family: Family = _custom(PathwiseFamily, unwrapped, recipe)
            family.hides_weights = self._hides_weights(recipe)
            return family
        row = find_row(type(core))[1]
        if row.family and self._has_closed_form(core, recipe):
            family = row.family(unwrapped)
        elif mixture := torch_mixture(unwrapped):
            return mixture
        elif self._hides_weights(recipe):
            return self._with_hidden_weights(unwrapped, recipe)
        elif row.family and row.discrete:
            return _custom_choice(row.family(unwrapped), unwrapped, recipe)
        else:
            family = _custom(CustomFamily, unwrapped, recipe)
        if self._for_wpo and not row.discrete:
            family.at_edge = _concentration_flag(1, core)
        return family

    def _has_closed_form(self, core: Any, recipe: Recipe) -> bool:
        """Return whether the closed form of the nearest class in the table describes ``core``."""
        known, row = find_row(type(core))
        # A step over the weights is the same in any parameters. WPO's step in each state is not,
        # except that a choice's is taken in its log-probabilities, however they were given.
        if not self._for_wpo:
            return unwrap.behaves_as(core, known)
        if row.discrete:  # masking classes often override entropy alone, which WPO does not use
            return unwrap.behaves_as(core, known, but_for="entropy")
        same_constructor = type(core).__init__ is known.__init__  # type: ignore[misc]
        same_parameters = all(name in row.parameters for name in recipe.params)
        return same_constructor and same_parameters and unwrap.behaves_as(core, known)

    def _moves_samples(self, dist: Unwrapped) -> bool:
        """Return whether WPO must take the pathwise step, since the cross term would be wrong.

        Its derivation integrates by parts. So the density must be smooth in the action, and must
        vanish at the edge of its support.
        """
        core = dist.core
        row = find_row(type(unwrap.root_of(core)))[1]  # it refuses a wrapped deterministic policy
        if row.discrete or not self._for_wpo:
            return False
        source = type(_source_of(core))
        name, has_kink = source.__name__, find_row(source)[1].kink
        if dist.fisher.over_weights:
            if _has_hard_edge(core) or _is_concentration_below(1, core):
                raise ValueError(
                    f"{name} has density at the edge of its support, where the step of "
                    "fisher='parameters' needs none. Use fisher='distribution'."
                )
            if has_kink:
                self._fallbacks.warn_once(
                    f"The density of {name} has a kink, so transport with fisher='parameters' does "
                    "not move its centre. Use fisher='distribution', or give reweight a rate."
                )
            return False
        can_move = unwrap.reparameterizes(core)
        # It stays so: the two steps differ in scale, and Adam could not follow both by turns.
        if not self._near_edge and _is_concentration_below(2 if can_move else 1, core):
            self._near_edge = True
        has_edge = _has_hard_edge(core) or _may_have_hard_edge(core)
        is_irregular = self._near_edge or has_edge or has_kink
        if is_irregular and not can_move:
            raise TypeError(
                f"The density of {name} has a kink, or does not vanish at the edge of its support, "
                f"so WPO can only move its samples. That needs rsample, which "
                f"{type(core).__name__} lacks."
            )
        if self._near_edge:
            self._fallbacks.warn_once(
                f"A concentration of {name} fell below 2, where the projected step has no finite "
                "variance. From now on WPOLoss moves the samples themselves."
            )
        return is_irregular

    def _hides_weights(self, recipe: Recipe) -> bool:
        """Return whether the distribution has been seen to use weights that it is not given."""
        compiled = torch.compiler.is_dynamo_compiling()
        # A trace of a real call follows an eager one, and would record this draw.
        is_traced = torch.compiler.is_compiling() and not compiled
        if recipe.may_hide_weights and not (self._has_hidden_weights or is_traced):
            frozen = {name: value.detach() for name, value in recipe.params.items()}
            with torch.enable_grad(), nullcontext() if compiled else torch.random.fork_rng([]):
                dist = recipe.make(recipe.data | frozen)
                x = unwrap.sample_of(dist)
                self._has_hidden_weights = x.requires_grad or dist.log_prob(x).requires_grad
        return self._has_hidden_weights

    def _with_hidden_weights(self, dist: Unwrapped, recipe: Recipe) -> Family:
        """Return the family of a distribution that has no parameters of its own in each state."""
        if self._for_wpo and (dist.fisher.over_weights or not unwrap.reparameterizes(dist.core)):
            raise TypeError(
                f"The actor's {type(dist.core).__name__} holds weights of its own, or comes from a "
                "get_dist that hides its arguments, so WPO can only move its samples. That needs "
                "rsample, and fisher='distribution'. Or let the network output all the "
                "distribution's parameters, and name its class as distribution_class."
            )
        family = _custom(PathwiseFamily if self._for_wpo else CustomFamily, dist, recipe)
        family.hides_weights = True
        return family


def _custom_choice(parent: Any, dist: Unwrapped, recipe: Recipe) -> Family:
    """Return the family of a subclass of a categorical class, whose own family is ``parent``."""
    if parent.probs.shape[-1] > _MOST_CHOICES_TO_SUM:
        return _custom(CustomFamily, dist, recipe)
    inner = recipe._replace(make=lambda given: unwrap.core_of(recipe.make(given)))
    blocks = parent.probs.ndim - 1
    return custom.CustomCategoricalFamily(inner, dist.fisher, parent.every_action(), blocks)


def _source_of(dist: Any) -> Any:
    """Return the distribution before any transforms or mixing, except those that torch names."""
    dist = unwrap.core_of(dist)
    if type(dist) is D.MixtureSameFamily:
        return _source_of(dist.component_distribution)
    is_plain = type(dist) is D.TransformedDistribution or not unwrap.is_shipped(type(dist))
    if isinstance(dist, D.TransformedDistribution) and is_plain:
        return _source_of(dist.base_dist)
    return dist


def _declared_support(dist: Any) -> Any:
    try:
        support = dist.support
    except NotImplementedError:
        return None
    while isinstance(support, D.constraints.independent):
        support = support.base_constraint
    return support


def _has_hard_edge(dist: Any) -> bool:
    """Return whether the density is known to stay above 0 at an edge of its support."""
    source = _source_of(dist)
    if not find_row(type(source))[1].hard_edge:
        return False
    return source is dist or _declared_support(dist) is not D.constraints.real


def _may_have_hard_edge(dist: Any) -> bool:
    """Return whether an unknown class declares a bound, and its samples could be moved."""
    source = _source_of(dist)
    if unwrap.is_shipped(find_row(type(source))[0]) or not unwrap.reparameterizes(dist):
        return False
    support = _declared_support(source)
    return hasattr(support, "lower_bound") or hasattr(support, "upper_bound")


def _concentration_flag(limit: float, dist: Any) -> Tensor | None:
    """Return a tensor that says whether a concentration is below ``limit``, if there are any."""
    source = _source_of(dist)
    names = find_row(type(source))[1].concentrations
    return torch.stack([(getattr(source, n) < limit).any() for n in names]).any() if names else None


def _is_concentration_below(limit: float, dist: Any) -> bool:
    """Return whether a concentration is below ``limit``, or false where a graph cannot branch."""
    below = _concentration_flag(limit, dist)
    return below is not None and may_read(below) and bool(below)
