"""The values of ``policy=``: a head, and the distribution that takes its outputs."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor
from torch import distributions as D

from torchrl_wpo import modules
from torchrl_wpo._errors import RunError, locate
from torchrl_wpo.agent.actions import ActionWriter
from torchrl_wpo.learners.settings import PolicyConfig
from torchrl_wpo.modules.distributions import TanhDiagonalNormal, diagonal_beta, diagonal_normal
from torchrl_wpo.modules.heads import GaussianHead, SharedScaleHead

_INITIAL_LOG_SCALE = -0.5
_AUTO_RANK = 2


class PolicyOutput(NamedTuple):
    """The end of a policy's network.

    Attributes:
        head: a module that splits ``head.in_features`` numbers into a distribution's parameters.
        parameters: the names of those parameters.
        distribution: makes the distribution from them, by name.
        init_bias: changes, in place, the zero bias of the layer before the head.
    """

    head: Any
    parameters: Sequence[str]
    distribution: Callable[..., Any]
    init_bias: Callable[[Tensor], Any] = lambda bias: None


@dataclass(frozen=True)
class FamilyBuilder:
    """How to make one family of distributions over an action's vector, and what it can do.

    Attributes:
        make: takes ``cfg.policy``, the action's description, and whether the algorithm is
            off-policy.
        gaussian: whether it is a Gaussian. ``None`` means that only the loss can tell.
        diagonal: whether it may be a diagonal Gaussian.
        discrete: whether it also serves discrete actions.
        capturable: whether its update compiles as one graph and never waits for the GPU.
        squashes: whether it can also draw an unbounded action through a tanh.
        clips: whether it draws beyond the bounds, so that a critic must clip its actions.
        width: the length of the interval on which it draws each bounded action.
    """

    make: Callable[[Any, ActionWriter, bool], PolicyOutput]
    gaussian: bool | None = False
    diagonal: bool = False
    discrete: bool = False
    capturable: bool = True
    squashes: bool = True
    clips: bool = False
    width: float = 2.0


def _is_squashed(actions: ActionWriter, off_policy: bool) -> bool:
    """On-policy losses score stored actions, which a saturated tanh would blur, so those clip."""
    return off_policy and (actions.bounded or actions.stretched is not None)


def _gaussian(cfg: PolicyConfig, actions: ActionWriter, off_policy: bool) -> PolicyOutput:
    size = actions.size
    head = GaussianHead(size) if off_policy else SharedScaleHead(size, _INITIAL_LOG_SCALE)
    distribution = TanhDiagonalNormal if _is_squashed(actions, off_policy) else diagonal_normal
    return PolicyOutput(head, ["loc", "scale"], distribution)


def _clipped(cfg: PolicyConfig, actions: ActionWriter, off_policy: bool) -> PolicyOutput:
    if not actions.bounded:
        raise RunError("policy=clipped needs bounded actions: use policy=gaussian.")

    def halve_scale(bias: Tensor) -> None:
        bias[actions.size :] = math.log(math.expm1(0.5) / math.expm1(1))

    return PolicyOutput(GaussianHead(actions.size), ["loc", "scale"], diagonal_normal, halve_scale)


def _cholesky(cfg: PolicyConfig, actions: ActionWriter, off_policy: bool) -> PolicyOutput:
    head = modules.CholeskyHead(actions.size, max_condition=cfg.max_condition, limit=cfg.limit)
    squashed = _is_squashed(actions, off_policy)
    distribution = modules.TanhMultivariateNormal if squashed else D.MultivariateNormal
    return PolicyOutput(head, ["loc", "scale_tril"], distribution)


def _low_rank(cfg: PolicyConfig, actions: ActionWriter, off_policy: bool) -> PolicyOutput:
    size = actions.dimensions
    rank = cfg.rank if isinstance(cfg.rank, int) else min(_AUTO_RANK, size)
    if rank > size:
        raise RunError(f"policy.rank={rank} is above the number of continuous actions, {size}.")

    def init_factor(bias: Tensor) -> None:  # a factor of zero has no gradient
        bias[2 * size :].uniform_(-0.2, 0.2)

    options = cfg.model_dump(include={"max_condition"}, exclude_none=True)
    head = modules.LowRankHead(size, rank, **options)
    squashed = _is_squashed(actions, off_policy)
    distribution = modules.TanhLowRankNormal if squashed else modules.LowRankNormal
    return PolicyOutput(head, ["loc", "scale", "factor"], distribution, init_factor)


def _mixture(cfg: PolicyConfig, actions: ActionWriter, off_policy: bool) -> PolicyOutput:
    keys = {"num_components", "max_odds", "max_scale_ratio"}
    head = modules.MixtureHead(actions.size, **cfg.model_dump(include=keys, exclude_none=True))

    def init_means(bias: Tensor) -> None:  # equal components would never part
        count = head.num_components
        bias[count : count * (1 + actions.size)].uniform_(-0.5, 0.5)

    squashed = _is_squashed(actions, off_policy)
    distribution = modules.TanhGaussianMixture if squashed else modules.GaussianMixture
    return PolicyOutput(head, ["logits", "loc", "scale"], distribution, init_means)


def _beta(cfg: PolicyConfig, actions: ActionWriter, off_policy: bool) -> PolicyOutput:
    if not actions.bounded:
        raise RunError("policy=beta needs bounded actions: use policy=gaussian.")
    actions.start_at_zero()
    head = modules.BetaHead(actions.size)
    return PolicyOutput(head, ["concentration1", "concentration0"], diagonal_beta)


def _custom(cfg: PolicyConfig, actions: ActionWriter, off_policy: bool) -> PolicyOutput:
    if not (cfg.head and cfg.distribution and cfg.parameters):
        raise RunError(
            "policy=custom needs policy.head, policy.distribution and policy.parameters."
        )
    head = locate("policy.head", cfg.head)(actions.size)
    return PolicyOutput(head, cfg.parameters, locate("policy.distribution", cfg.distribution))


FAMILIES = {
    "auto": FamilyBuilder(_gaussian, gaussian=True, diagonal=True, discrete=True),
    "gaussian": FamilyBuilder(_gaussian, gaussian=True, diagonal=True),
    "clipped": FamilyBuilder(_clipped, gaussian=True, diagonal=True, squashes=False, clips=True),
    "cholesky": FamilyBuilder(_cholesky, gaussian=True),
    "low_rank": FamilyBuilder(_low_rank, gaussian=True),
    "mixture": FamilyBuilder(_mixture),
    "beta": FamilyBuilder(_beta, squashes=False, width=1.0),
    "custom": FamilyBuilder(
        _custom, gaussian=None, diagonal=True, capturable=False, squashes=False
    ),
}
