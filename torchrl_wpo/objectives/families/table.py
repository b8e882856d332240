"""The one table from a class of distribution to what the losses know about it."""

from collections.abc import Callable
from typing import Any, NamedTuple

import tensordict.nn
from torch import Tensor
from torch import distributions as D
from torchrl import modules as rl

from torchrl_wpo.geometry.squash import Squash
from torchrl_wpo.modules.distributions import GaussianMixture
from torchrl_wpo.objectives.families.base import Family
from torchrl_wpo.objectives.families.categorical import CategoricalFamily
from torchrl_wpo.objectives.families.gaussian import DiagonalGaussian, FullGaussian
from torchrl_wpo.objectives.families.general import BetaFamily, Estimation, MixtureFamily


class Reading(NamedTuple):
    """A distribution with its squash and its ``Independent`` wrappers taken off."""

    core: Any
    squash: Squash | None
    inputs: dict[str, Tensor]
    ndim: int
    estimation: Estimation


class Row(NamedTuple):
    """What is known about one class of distribution.

    Attributes:
        family: makes its closed form, if it has one.
        parameters: the constructor's arguments for which that form holds, or ``None`` for any.
            WPO's step in each state depends on them: a log-scale, say, takes another step.
        no_transport: why WPO refuses it.
        no_density: why both losses refuse it.
    """

    family: Callable[[Reading], Family] | None = None
    parameters: tuple[str, ...] | None = None
    no_transport: str | None = None
    no_density: str | None = None


def _categorical(read: Reading) -> Family:
    return CategoricalFamily(read.core)


def _diagonal(read: Reading) -> Family:
    return DiagonalGaussian((read.core.loc, read.core.scale), read.squash)


def _full(read: Reading) -> Family:
    loc, inputs = read.core.loc, read.inputs
    factor = inputs["scale_tril"].tril() if "scale_tril" in inputs else read.core.scale_tril
    return FullGaussian((loc, factor.expand(*loc.shape, loc.shape[-1])), read.squash)


def _beta(read: Reading) -> Family:
    params = (read.core.concentration1, read.core.concentration0)
    return BetaFamily(D.Beta, params, read.squash, read.ndim, read.estimation)


def _mixture(read: Reading) -> Family:
    params = (read.core.logits, read.core.loc, read.core.scale)
    return MixtureFamily(GaussianMixture, params, read.squash, read.ndim, read.estimation)


_DISCRETE = Row(no_transport="is discrete, and WPO needs a gradient in the action: use NPGLoss.")
_CATEGORICAL = _DISCRETE._replace(family=_categorical)
_HARD_EDGED = Row(
    no_transport="has density at the edge of its support, where WPO's derivation needs none. "
    "For bounded actions, use TanhNormal or Beta."
)
_DETERMINISTIC = Row(no_density="is deterministic. The policy needs a density.")

TABLE: dict[type, Row] = {
    D.Normal: Row(_diagonal, ("loc", "scale")),
    D.MultivariateNormal: Row(_full, ("loc", "scale_tril")),
    D.Beta: Row(_beta, ("concentration1", "concentration0")),
    GaussianMixture: Row(_mixture, ("logits", "loc", "scale")),
    D.Categorical: _CATEGORICAL,
    D.OneHotCategorical: _CATEGORICAL,
    D.Bernoulli: _DISCRETE,
    D.Binomial: _DISCRETE,
    D.Geometric: _DISCRETE,
    D.Multinomial: _DISCRETE,
    D.Poisson: _DISCRETE,
    D.Exponential: _HARD_EDGED,
    D.HalfCauchy: _HARD_EDGED,
    D.HalfNormal: _HARD_EDGED,
    D.Pareto: _HARD_EDGED,
    D.Uniform: _HARD_EDGED,
    rl.TruncatedNormal: _HARD_EDGED,
    tensordict.nn.TruncatedNormal: _HARD_EDGED,
    rl.Delta: _DETERMINISTIC,
    rl.TanhDelta: _DETERMINISTIC,
}


def find_row(kind: type, *, transport: bool) -> Row:
    """The row of ``kind``, or of its nearest parent. It raises if the class is refused."""
    for known in kind.__mro__:
        if known in TABLE:
            row = TABLE[known]
            reason = row.no_density or (row.no_transport if transport else None)
            if reason is not None:
                raise TypeError(f"{kind.__name__} {reason}")
            return row if known is kind or row is _CATEGORICAL else Row()
    return Row()
