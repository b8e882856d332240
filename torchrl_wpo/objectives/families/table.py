"""The one table from a class of distribution to what the losses know about it."""

from collections.abc import Callable
from typing import Any, NamedTuple

import tensordict.nn
import torch
from torch import Tensor
from torch import distributions as D
from torchrl import modules as rl

from torchrl_wpo import _private
from torchrl_wpo.geometry.shapes import at_least_float32
from torchrl_wpo.geometry.squash import Squash
from torchrl_wpo.modules.distributions import GaussianMixture, LowRankNormal
from torchrl_wpo.objectives.families.anatomy import behaves_as, core_of
from torchrl_wpo.objectives.families.base import Family
from torchrl_wpo.objectives.families.categorical import BernoulliFamily, CategoricalFamily
from torchrl_wpo.objectives.families.gaussian import DiagonalGaussian, FullGaussian, LowRankGaussian
from torchrl_wpo.objectives.families.general import (
    BetaFamily,
    Estimation,
    MixtureFamily,
    PairedMixtureFamily,
)


class Reading(NamedTuple):
    """A distribution with its squash and its ``Independent`` wrappers taken off."""

    core: Any
    squash: Squash | None
    ndim: int
    estimation: Estimation

    def tensors(self, *names: str) -> tuple[Tensor, ...]:
        return tuple(at_least_float32(getattr(self.core, name)) for name in names)


class Row(NamedTuple):
    """What is known about one class of distribution.

    Attributes:
        family: makes its closed form, if it has one.
        parameters: the constructor's arguments in which that form takes WPO's step in each state.
            Other arguments, such as a log-scale, give another step.
        discrete: whether its samples are discrete.
        deterministic: whether it has no density, so that both losses refuse it.
        hard_edge: whether it has density at the edge of its support.
        kink: whether the gradient of its density jumps.
        concentrations: attributes below 1 of which it has density at the edge of its support.
    """

    family: Callable[[Reading], Family] | None = None
    parameters: tuple[str, ...] = ()
    discrete: bool = False
    deterministic: bool = False
    hard_edge: bool = False
    kink: bool = False
    concentrations: tuple[str, ...] = ()


def _diagonal(read: Reading) -> Family:
    return DiagonalGaussian(read.tensors("loc", "scale"), read.squash)


def _full(read: Reading) -> Family:
    loc, factor = read.tensors("loc", "scale_tril")
    return FullGaussian((loc, factor.tril()), read.squash)


def _beta(read: Reading) -> Family:
    params = read.tensors("concentration1", "concentration0")
    return BetaFamily(D.Beta, params, read.squash, read.ndim, read.estimation)


def _mixture(read: Reading) -> Family:
    params = read.tensors("logits", "loc", "scale")
    return PairedMixtureFamily(GaussianMixture, params, read.squash, read.ndim, read.estimation)


def torchs_mixture(read: Reading) -> Family | None:
    """The family of a ``MixtureSameFamily`` of diagonal Gaussians, if it takes the block matrix."""
    if read.estimation.block_damping is None or not behaves_as(read.core, D.MixtureSameFamily):
        return None
    components = read.core.component_distribution
    if not behaves_as(normal := core_of(components), D.Normal):
        return None

    def build(logits: Tensor, loc: Tensor, scale: Tensor) -> Any:
        parts = D.Independent(D.Normal(loc, scale), len(components.event_shape))
        return D.MixtureSameFamily(D.Categorical(logits=logits), parts)

    logits = read.core.mixture_distribution.logits.expand(components.batch_shape)
    params = tuple(map(at_least_float32, (logits, normal.loc, normal.scale)))
    return MixtureFamily(build, params, read.squash, read.ndim, read.estimation)


def _low_rank(read: Reading) -> Family:
    return LowRankGaussian(read.tensors("loc", "scale", "factor"), read.squash)


def _indices(read: Reading, one_hot: bool = False) -> Family:
    choices, mask = _private.choices_and_mask(read.core)
    given = vars(read.core)
    if mask is None and "probs" in given and "logits" not in given:
        mask = given["probs"] > 0  # torch would give such a choice a small probability
    (logits,) = read.tensors("logits")
    width = getattr(read.core, "num_samples", None)
    dtype = logits.dtype if isinstance(read.core, D.OneHotCategorical) else torch.int64
    return CategoricalFamily(logits, choices, width, mask, one_hot, dtype)


def _one_hot(read: Reading) -> Family:
    return _indices(read, one_hot=True)


def _bernoulli(read: Reading) -> Family:
    return BernoulliFamily(*read.tensors("logits"))


_HARD_EDGED, _DETERMINISTIC = Row(hard_edge=True), Row(deterministic=True)
_CONCENTRATIONS = ("concentration1", "concentration0")

TABLE: dict[type, Row] = {
    D.Normal: Row(_diagonal, ("loc", "scale")),
    D.MultivariateNormal: Row(_full, ("loc", "scale_tril")),
    LowRankNormal: Row(_low_rank, ("loc", "scale", "factor")),
    D.Beta: Row(_beta, _CONCENTRATIONS, concentrations=_CONCENTRATIONS),
    GaussianMixture: Row(_mixture, ("logits", "loc", "scale")),
    D.Gamma: Row(concentrations=("concentration",)),
    D.Weibull: Row(concentrations=("concentration",)),
    D.Kumaraswamy: Row(concentrations=_CONCENTRATIONS),
    D.Dirichlet: Row(concentrations=("concentration",)),
    D.Categorical: Row(_indices, discrete=True),
    rl.MaskedCategorical: Row(_indices, discrete=True),
    D.OneHotCategorical: Row(_one_hot, discrete=True),
    D.OneHotCategoricalStraightThrough: Row(_one_hot, discrete=True),
    rl.OneHotCategorical: Row(_one_hot, discrete=True),
    rl.MaskedOneHotCategorical: Row(_one_hot, discrete=True),
    tensordict.nn.OneHotCategorical: Row(_one_hot, discrete=True),
    D.Bernoulli: Row(_bernoulli, discrete=True),
    D.Binomial: Row(discrete=True),
    D.Geometric: Row(discrete=True),
    D.Multinomial: Row(discrete=True),
    D.NegativeBinomial: Row(discrete=True),
    D.Poisson: Row(discrete=True),
    rl.LLMMaskedCategorical: Row(discrete=True),
    D.Laplace: Row(kink=True),
    D.ContinuousBernoulli: _HARD_EDGED,
    D.Exponential: _HARD_EDGED,
    D.GeneralizedPareto: _HARD_EDGED,
    D.HalfCauchy: _HARD_EDGED,
    D.HalfNormal: _HARD_EDGED,
    D.Pareto: _HARD_EDGED,
    D.Uniform: _HARD_EDGED,
    rl.TruncatedNormal: _HARD_EDGED,
    tensordict.nn.TruncatedNormal: _HARD_EDGED,
    rl.Delta: _DETERMINISTIC,
    rl.TanhDelta: _DETERMINISTIC,
}


def find_row(kind: type) -> tuple[type, Row]:
    """The nearest class to ``kind`` in the table, and its row. It refuses one with no density."""
    for known in kind.__mro__:
        if known in TABLE:
            if TABLE[known].deterministic:
                raise TypeError(
                    f"{kind.__name__} is deterministic. The policy needs a density: use "
                    "TanhNormal, for example."
                )
            return known, TABLE[known]
    return kind, Row()
