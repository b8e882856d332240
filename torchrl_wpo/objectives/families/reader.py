"""Finding the family of one distribution."""

from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import Tensor
from torch import distributions as D
from torchrl.modules import TanhNormal

from torchrl_wpo.geometry.autodiff import may_read
from torchrl_wpo.geometry.shapes import at_least_float32
from torchrl_wpo.geometry.squash import Squash
from torchrl_wpo.modules.distributions import FORBIDDEN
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
from torchrl_wpo.objectives.families.table import Reading, Row, find_row

BOUNDS = ("low", "high")
_MOST_CHOICES_TO_SUM = 64


def _support(kind: type) -> Any:
    """The support that the class declares for all its instances, if it declares one."""
    support = getattr(kind, "support", None)
    return None if isinstance(support, property) else support


def is_discrete(kind: type) -> bool:
    """Whether a class of distribution is known, or declares itself, to be discrete."""
    declared = getattr(_support(kind), "is_discrete", False)
    return declared or find_row(kind, transport=False)[1].discrete


def _own(core: Any, recipe: Recipe, squash: Squash | None, estimation: Estimation) -> Family:
    family = OwnFamily(recipe, squash, estimation)
    family.simplex = _support(type(core)) is D.constraints.simplex
    family.discrete = is_discrete(type(root_of(core)))
    return family


class FamilyReader:
    """Presents the distribution of one action as a :class:`Family`.

    Args:
        transport: the family is for WPO, which refuses the distributions that it cannot move.
    """

    def __init__(self, *, transport: bool) -> None:
        self._transport, self._checked, self._squash_holds = transport, not transport, True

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
        return _own(core, Recipe(lambda given: kind(**given), params, {}, ndim), squash, estimation)

    def _find(self, core: Any) -> tuple[type, Row]:
        """The table's entry for ``core``, once it has passed the table's refusals."""
        root = root_of(core)
        row = find_row(type(root), transport=self._transport)[1]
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
        # A choice's step is taken in its log-probabilities, however they were given.
        in_any_parameters = row.discrete or not self._transport
        same_parameters = type(core).__init__ is known.__init__ and all(  # type: ignore[misc]
            name in row.parameters for name in recipe.params
        )
        # WPO's entropy is that of log_prob. Masking classes often override entropy alone.
        unused = "entropy" * (row.discrete and self._transport)
        if (
            row.family
            and behaves_as(core, known, but_for=unused)
            and (same_parameters or in_any_parameters)
        ):
            return row.family(reading)

        def make(given: dict[str, Tensor]) -> Any:
            made = recipe.make(given)
            return made if squash is None else split_squash(made, like)[0]

        rebuilt = Recipe(make, recipe.params, recipe.data, recipe.ndim)
        if row.family is not None and row.discrete:
            parent = row.family(reading)
            assert isinstance(parent, CategoricalFamily)
            if parent.params[0].shape[-1] <= _MOST_CHOICES_TO_SUM:
                choices = parent.every_action()
                inner = Recipe(lambda given: core_of(make(given)), *rebuilt[1:])
                return OwnCategoricalFamily(inner, estimation, choices, parent.params[0].ndim - 1)
        return _own(core, rebuilt, squash, estimation)

    def _drop_squash(self) -> None:
        self._squash_holds = False
