"""The one table from a class of distribution to what the losses know about it."""

from collections.abc import Callable
from functools import partial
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
from torchrl_wpo.objectives.adapters.unwrap import behaves_as, core_of
from torchrl_wpo.objectives.families.base import Family, FisherOptions
from torchrl_wpo.objectives.families.categorical import BernoulliFamily, CategoricalFamily
from torchrl_wpo.objectives.families.gaussian import DiagonalGaussian, FullGaussian, LowRankGaussian
from torchrl_wpo.objectives.families.general import BetaFamily, MixtureFamily


def common_family(kind: Any, inputs: dict[str, Tensor], options: dict[str, Any]) -> Family | None:
    """Return the family of a plain ``TanhNormal`` or categorical, straight from its arguments.

    Building the first would check its bounds on the host, and the second would take a tenth of a
    small update's time. For any other distribution this returns ``None``.
    """
    if kind is rl.TanhNormal and sorted(inputs) == ["loc", "scale"]:
        is_learned = any(isinstance(x, Tensor) and x.requires_grad for x in options.values())
        if not (is_learned or options.get("tanh_loc", False)):
            loc, scale = torch.broadcast_tensors(inputs["loc"], inputs["scale"])
            squash = Squash(options.get("low", -1.0), options.get("high", 1.0), like=loc)
            return DiagonalGaussian((loc, scale), squash)
    is_choice = kind in (D.Categorical, rl.OneHotCategorical) and list(inputs) == ["logits"]
    if is_choice and inputs["logits"].shape[-1] > 1:
        family = CategoricalFamily(inputs["logits"], one_hot=kind is rl.OneHotCategorical)
        family.note_empty(inputs["logits"])
        return family
    return None


class Unwrapped(NamedTuple):
    """A distribution with its squash and its ``Independent`` wrappers taken off."""

    core: Any
    squash: Squash | None
    ndim: int
    fisher: FisherOptions

    def tensors(self, *names: str) -> tuple[Tensor, ...]:
        return tuple(at_least_float32(getattr(self.core, name)) for name in names)


class Row(NamedTuple):
    """What is known about one class of distribution.

    Attributes:
        family: makes its closed form, if it has one.
        parameters: the constructor's arguments in which that form takes WPO's step in each state.
            Other arguments, such as a log-scale, give another step.
        discrete: whether its samples are discrete.
        hard_edge: whether it has density at the edge of its support.
        kink: whether the gradient of its density jumps.
        concentrations: attributes below 1 of which it has density at the edge of its support.
    """

    family: Callable[[Unwrapped], Family] | None = None
    parameters: tuple[str, ...] = ()
    discrete: bool = False
    hard_edge: bool = False
    kink: bool = False
    concentrations: tuple[str, ...] = ()


def _gaussian(kind: Any, *names: str) -> Row:
    return Row(lambda dist: kind(dist.tensors(*names), dist.squash), names)


def _general(kind: Any, build: type, *names: str) -> Row:
    return Row(lambda x: kind(build, x.tensors(*names), x.squash, x.ndim, x.fisher), names)


def _full(dist: Unwrapped) -> Family:
    loc, factor = dist.tensors("loc", "scale_tril")
    return FullGaussian((loc, factor.tril()), dist.squash)


def torch_mixture(dist: Unwrapped) -> Family | None:
    """Return the family of a ``MixtureSameFamily`` of normals, if it takes the block matrix."""
    if dist.fisher.block_damping is None or not behaves_as(dist.core, D.MixtureSameFamily):
        return None
    components = dist.core.component_distribution
    if not behaves_as(normal := core_of(components), D.Normal):
        return None

    def build(logits: Tensor, loc: Tensor, scale: Tensor) -> Any:
        parts = D.Independent(D.Normal(loc, scale), len(components.event_shape))
        return D.MixtureSameFamily(D.Categorical(logits=logits), parts)

    logits = dist.core.mixture_distribution.logits.expand(components.batch_shape)
    params = tuple(map(at_least_float32, (logits, normal.loc, normal.scale)))
    return MixtureFamily(build, params, dist.squash, dist.ndim, dist.fisher)


def _categorical(dist: Unwrapped, one_hot: bool) -> Family:
    choices, mask = _private.choices_and_mask(dist.core)
    given = vars(dist.core)
    if mask is None and "probs" in given and "logits" not in given:
        mask = given["probs"] > 0  # torch would give such a choice a small probability
    (logits,) = dist.tensors("logits")
    width = getattr(dist.core, "num_samples", None)
    dtype = logits.dtype if isinstance(dist.core, D.OneHotCategorical) else torch.int64
    return CategoricalFamily(logits, choices, width, mask, one_hot, dtype)


_INDEX = Row(partial(_categorical, one_hot=False), discrete=True)
_ONE_HOT = Row(partial(_categorical, one_hot=True), discrete=True)
_HARD_EDGED = Row(hard_edge=True)
_CONCENTRATIONS = ("concentration1", "concentration0")

TABLE: dict[type, Row] = {
    D.Normal: _gaussian(DiagonalGaussian, "loc", "scale"),
    D.MultivariateNormal: Row(_full, ("loc", "scale_tril")),
    LowRankNormal: _gaussian(LowRankGaussian, "loc", "scale", "factor"),
    D.Beta: _general(BetaFamily, D.Beta, *_CONCENTRATIONS)._replace(concentrations=_CONCENTRATIONS),
    GaussianMixture: _general(MixtureFamily, GaussianMixture, "logits", "loc", "scale"),
    D.Gamma: Row(concentrations=("concentration",)),
    D.Weibull: Row(concentrations=("concentration",)),
    D.Kumaraswamy: Row(concentrations=_CONCENTRATIONS),
    D.Dirichlet: Row(concentrations=("concentration",)),
    D.Categorical: _INDEX,
    rl.MaskedCategorical: _INDEX,
    D.OneHotCategorical: _ONE_HOT,
    D.OneHotCategoricalStraightThrough: _ONE_HOT,
    rl.OneHotCategorical: _ONE_HOT,
    rl.MaskedOneHotCategorical: _ONE_HOT,
    tensordict.nn.OneHotCategorical: _ONE_HOT,
    D.Bernoulli: Row(lambda dist: BernoulliFamily(*dist.tensors("logits")), discrete=True),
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
}


def find_row(kind: type) -> tuple[type, Row]:
    """Return the nearest class to ``kind`` in the table, and its row. It must have a density."""
    if issubclass(kind, (rl.Delta, rl.TanhDelta)):
        raise TypeError(
            f"{kind.__name__} is deterministic. The policy needs a density, such as TanhNormal's."
        )
    for known in kind.__mro__:
        if known in TABLE:
            return known, TABLE[known]
    return kind, Row()
