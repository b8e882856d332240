"""Finding the family of one distribution."""

from collections.abc import Collection, Mapping
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch import distributions as D
from torchrl.modules import OneHotCategorical, TanhNormal

from torchrl_wpo._torch.fallbacks import Fallbacks
from torchrl_wpo.geometry.shapes import at_least_float32
from torchrl_wpo.geometry.squash import Squash
from torchrl_wpo.modules.distributions import FORBIDDEN
from torchrl_wpo.objectives.families import smoothness
from torchrl_wpo.objectives.families.anatomy import (
    behaves_as,
    core_of,
    is_learned,
    reparameterizes,
    root_of,
    sample_of,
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
from torchrl_wpo.objectives.families.pathwise import PathwiseFamily
from torchrl_wpo.objectives.families.table import Reading, find_row, torchs_mixture
from torchrl_wpo.objectives.utils import is_shipped

BOUNDS = ("low", "high")
_MOST_CHOICES_TO_SUM = 64
_PLAIN_CHOICES = (D.Categorical, OneHotCategorical)
_HIDDEN = "holds weights of its own, or comes from a get_dist that hides its arguments"


def _support(kind: type) -> Any:
    """The support that the class declares for all its instances, if it declares one."""
    support = getattr(kind, "support", None)
    return None if isinstance(support, property) else support


def is_discrete(kind: type) -> bool:
    """Whether a class of distribution is known, or declares itself, to be discrete."""
    return getattr(_support(kind), "is_discrete", False) or find_row(kind)[1].discrete


def may_hide_weights(kind: Any) -> bool:
    """Whether what ``kind`` makes may use weights other than the tensors that it is given."""
    return not (isinstance(kind, type) and is_shipped(kind)) or kind is D.TransformedDistribution


def _own(
    kind: type[OwnFamily], core: Any, recipe: Recipe, squash: Squash | None, estimation: Estimation
) -> OwnFamily:
    family = kind(recipe, squash, estimation)
    family.simplex = _support(type(core)) is D.constraints.simplex
    family.discrete = is_discrete(type(root_of(core)))
    return family


class FamilyReader:
    """Presents the distribution of one action as a :class:`Family`.

    Args:
        transport: the family is for WPO, and not for the natural policy gradient.
        fallbacks: those of the loss.
    """

    def __init__(self, *, transport: bool, fallbacks: Fallbacks) -> None:
        self._transport, self._fallbacks = transport, fallbacks
        self._squash_holds, self._hidden, self._near_edge = True, False, False
        self._may_hide = True

    def from_inputs(
        self,
        kind: Any,
        inputs: dict[str, Tensor],
        options: Mapping[str, Any],
        given_data: Collection[str],
        ndim: int,
        estimation: Estimation,
    ) -> Family:
        """The family of ``kind(**inputs, **options)``, on a batch with ``ndim`` dimensions.

        ``given_data`` names the inputs that come from the batch, and not from the network.
        """
        plain = sorted(inputs) == ["loc", "scale"] and not options.get("tanh_loc", False)
        if kind is TanhNormal and plain and not is_learned(*options.values()):
            # Building a TanhNormal copies its bounds to the device and checks them on the host.
            loc, scale = torch.broadcast_tensors(inputs["loc"], inputs["scale"])
            squash = squash_between(options.get("low", -1.0), options.get("high", 1.0), loc)
            return DiagonalGaussian((loc, scale), squash)

        given = inputs.get("logits")
        if kind in _PLAIN_CHOICES and given is not None and len(inputs) == 1 < given.shape[-1]:
            # Building the distribution would take a tenth of a small update's time.
            choice = CategoricalFamily(given, one_hot=kind is OneHotCategorical)
            choice.note_empty(given)
            return choice
        if given is not None and isinstance(kind, type) and is_discrete(kind):
            # A last state may forbid every choice, and a row of −∞ would give NaN gradients.
            inputs = inputs | {"logits": given.masked_fill(given == -torch.inf, FORBIDDEN)}
        dist = kind(**inputs, **options)
        params, data = {}, {}
        for name, value in inputs.items():
            fixed = name in (*given_data, *BOUNDS) and not value.requires_grad
            if fixed or not value.is_floating_point():
                data[name] = value
            else:
                params[name] = value
        like = next(iter(params.values() or inputs.values()))
        for name, value in options.items():
            if is_learned(value):  # a weight that all states share, such as a scale
                params[name] = value.expand(*like.shape[: like.ndim - value.ndim], *value.shape)
        recipe = Recipe(lambda own: kind(**{**options, **own}), params, data, ndim)
        self._may_hide = may_hide_weights(kind)
        family = self._family(dist, like, recipe, estimation)
        if given is not None and isinstance(family, CategoricalFamily):
            family.note_empty(given)
        return family

    def from_distribution(self, dist: Any, ndim: int, estimation: Estimation) -> Family:
        """For a ``get_dist`` of the user's own, whose inputs cannot be seen."""
        inner = dist
        while hasattr(inner, "base_dist"):
            inner = inner.base_dist
        tensors = (value for value in vars(inner).values() if isinstance(value, Tensor))
        like = at_least_float32(next(tensors, torch.zeros(())))
        latent, squash = split_squash(dist, like)
        if latent is None:
            latent, squash = dist, None
        core, whole = core_of(latent), Recipe(lambda given: latent, {}, {}, ndim)
        known, row = find_row(kind := type(core))
        if self._moves_samples(core, estimation):
            return self._with_hidden_weights(core, whole, squash, estimation)
        reading = Reading(core, squash, ndim, estimation)
        if row.family is not None and behaves_as(core, known):
            return row.family(reading)
        if mixture := torchs_mixture(reading):
            return mixture
        names = [n for n in _arguments(core) if n != "probs" or "logits" not in vars(core)]
        if not names:
            return self._with_hidden_weights(core, whole, squash, estimation)
        recipe = Recipe(lambda given: kind(**given), {n: getattr(core, n) for n in names}, {}, ndim)
        return _own(OwnFamily, core, recipe, squash, estimation)

    def _family(self, dist: Any, like: Tensor, recipe: Recipe, estimation: Estimation) -> Family:
        latent, squash = split_squash(dist, like)
        if latent is None:
            if self._hides_weights(recipe):
                return self._with_hidden_weights(dist, recipe, None, estimation)
            if squash is not None and self._transport and self._squash_holds:
                return OwnSquashedFamily(recipe, squash, estimation, self._drop_squash)
            return OwnFamily(recipe, None, estimation)
        core = core_of(latent)
        rebuilt = recipe._replace(make=partial(_latent_of, recipe, like)) if squash else recipe
        if self._moves_samples(core, estimation):
            family: Family = _own(PathwiseFamily, core, rebuilt, squash, estimation)
            family.hides_weights = self._hides_weights(rebuilt)
            return family
        known, row = find_row(type(core))
        reading = Reading(core, squash, recipe.ndim, estimation)
        # A step over the weights is the same in any parameters. WPO's step in each state is not.
        # A choice's step is taken in its log-probabilities, however they were given.
        in_any_parameters = row.discrete or not self._transport
        same_parameters = type(core).__init__ is known.__init__ and all(  # type: ignore[misc]
            name in row.parameters for name in recipe.params
        )
        # WPO's entropy is that of log_prob. Masking classes often override entropy alone.
        unused = "entropy" if row.discrete and self._transport else ""
        if (
            row.family
            and behaves_as(core, known, but_for=unused)
            and (same_parameters or in_any_parameters)
        ):
            family = row.family(reading)
        elif mixture := torchs_mixture(reading):
            return mixture
        elif self._hides_weights(rebuilt):
            return self._with_hidden_weights(core, rebuilt, squash, estimation)
        elif row.family and row.discrete:
            return _own_choice(row.family(reading), core, rebuilt, estimation)
        else:
            family = _own(OwnFamily, core, rebuilt, squash, estimation)
        if self._transport and not row.discrete:
            family.at_edge = smoothness.least_concentration_below(1, core)
        return family

    def _moves_samples(self, core: Any, estimation: Estimation) -> bool:
        """Whether WPO must take the pathwise step, since the cross term would be wrong."""
        row = find_row(type(root_of(core)))[1]  # it refuses a deterministic policy in a wrapper too
        if row.discrete or not self._transport:
            return False
        name = type(smoothness.source_of(core)).__name__
        if estimation.over_weights:
            if smoothness.has_hard_edge(core) or smoothness.is_concentration_below(1, core):
                raise ValueError(
                    f"{name} has density at the edge of its support, where the step of "
                    "fisher='parameters' needs none. Use fisher='distribution'."
                )
            if smoothness.has_kink(core):
                self._fallbacks.tell(
                    f"The density of {name} has a kink, so transport with fisher='parameters' does "
                    "not move its centre. Use fisher='distribution', or give reweight a rate."
                )
            return False
        can_move = reparameterizes(core)
        # It stays so: the two steps differ in scale, and Adam could not follow both by turns.
        if not self._near_edge and smoothness.is_concentration_below(2 if can_move else 1, core):
            self._near_edge = True
        has_edge = smoothness.has_hard_edge(core) or smoothness.may_have_hard_edge(core)
        irregular = self._near_edge or has_edge or smoothness.has_kink(core)
        if irregular and not can_move:
            raise TypeError(
                f"The density of {name} has a kink, or does not vanish at the edge of its support, "
                f"so WPO can only move its samples. That needs rsample, which "
                f"{type(core).__name__} lacks."
            )
        if self._near_edge:
            self._fallbacks.tell(
                f"A concentration of {name} fell below 2, where the projected step has no finite "
                "variance. From now on WPOLoss moves the samples themselves."
            )
        return irregular

    def _hides_weights(self, recipe: Recipe) -> bool:
        """Whether the distribution has been seen to use trainable weights that it is not given."""
        compiled = torch.compiler.is_dynamo_compiling()
        # A trace of a real call follows an eager one, and would record this draw.
        is_traced = torch.compiler.is_compiling() and not compiled
        if self._may_hide and not (self._hidden or is_traced):
            frozen = {name: value.detach() for name, value in recipe.params.items()}
            with torch.enable_grad(), nullcontext() if compiled else torch.random.fork_rng([]):
                dist = recipe.make(recipe.data | frozen)
                sample = sample_of(dist)
                self._hidden = sample.requires_grad or dist.log_prob(sample).requires_grad
        return self._hidden

    def _with_hidden_weights(
        self, core: Any, recipe: Recipe, squash: Squash | None, estimation: Estimation
    ) -> Family:
        """The family of a distribution that has no parameters of its own in each state."""
        if self._transport and (estimation.over_weights or not reparameterizes(core)):
            raise TypeError(
                f"The actor's {type(core).__name__} {_HIDDEN}, so WPO can only move its samples. "
                "That needs rsample, and fisher='distribution'. Or let the network output all the "
                "distribution's parameters, and name its class as distribution_class."
            )
        kind = PathwiseFamily if self._transport else OwnFamily
        family = _own(kind, core, recipe, squash, estimation)
        family.hides_weights = True
        return family

    def _drop_squash(self) -> None:
        self._squash_holds = False


def _latent_of(recipe: Recipe, like: Tensor, given: dict[str, Tensor]) -> Any:
    return split_squash(recipe.make(given), like)[0]


def _arguments(core: Any) -> list[str]:
    """The attributes from which one of torch's own distributions can be made again."""
    is_torchs = type(core).__module__.startswith("torch.")
    return list(core.arg_constraints) if is_torchs else []


def _own_choice(parent: Family, core: Any, recipe: Recipe, estimation: Estimation) -> Family:
    """The family of a subclass of a categorical distribution, whose own family is ``parent``."""
    assert isinstance(parent, CategoricalFamily)
    if parent.params[0].shape[-1] > _MOST_CHOICES_TO_SUM:
        return _own(OwnFamily, core, recipe, None, estimation)
    inner = recipe._replace(make=lambda given: core_of(recipe.make(given)))
    return OwnCategoricalFamily(inner, estimation, parent.every_action(), parent.params[0].ndim - 1)
