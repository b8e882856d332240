"""Building the agent that a config asks for."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch import distributions as D

from torchrl_wpo import modules
from torchrl_wpo.modules import heads
from torchrl_wpo.modules.distributions import TanhDiagonalNormal
from torchrl_wpo.modules.networks import Mlp, Relu
from torchrl_wpo.trainers import config
from torchrl_wpo.trainers.agent import Agent
from torchrl_wpo.trainers.errors import RunError, locate
from torchrl_wpo.trainers.interface import ActionWriter, ObservationReader

_INITIAL_LOG_SCALE = -0.5
_OUTPUT_GAIN = 0.01


def make_agent(cfg: config.Config, env: Any) -> Agent:
    observations, actions = ObservationReader(env), ActionWriter(env)
    algo = cfg.algo
    off_policy = isinstance(algo, config.OffPolicy)
    if actions.discrete and off_policy:
        raise RunError(
            f"{cfg.env.title} has discrete actions, and algo={algo.name} needs continuous ones: "
            "use algo=trpo or algo=npg."
        )
    if actions.discrete and cfg.policy.name != "auto":
        raise RunError(f"{cfg.env.title} has discrete actions: use policy=auto.")
    normalize = algo.normalize_observations and not observations.discrete

    if isinstance(algo, config.LogLinear):
        if not actions.discrete:
            raise RunError(f"algo={algo.name} needs discrete actions: use algo=trpo or algo=wpo.")
        network = _log_linear(algo.features, observations, actions.size)
        return Agent(observations, actions, normalize, network, ["logits"], D.Categorical)

    head, parameters, distribution = _family(cfg.policy, actions, off_policy)
    sizes = [observations.size, *algo.actor_hidden, head.in_features]
    body = Mlp(sizes, Relu if off_policy else nn.Tanh)
    with torch.no_grad():
        if not off_policy:
            orthogonal_init(body)
        body.output.weight *= _OUTPUT_GAIN
        body.output.bias.zero_()
        if isinstance(head, heads.MixtureHead):  # equal components would never part
            count = head.num_components
            body.output.bias[count : count * (1 + actions.size)].uniform_(-0.5, 0.5)
    return Agent(
        observations, actions, normalize, nn.Sequential(body, head), parameters, distribution
    )


def orthogonal_init(network: nn.Module) -> None:
    for layer in network.modules():
        if isinstance(layer, nn.Linear):
            nn.init.orthogonal_(layer.weight, 2**0.5)
            nn.init.zeros_(layer.bias)


def diagonal_normal(loc: Tensor, scale: Tensor) -> D.Distribution:
    return D.Independent(D.Normal(loc, scale, validate_args=False), 1, validate_args=False)


def diagonal_beta(concentration1: Tensor, concentration0: Tensor) -> D.Distribution:
    beta = D.Beta(concentration1, concentration0, validate_args=False)
    return D.Independent(beta, 1, validate_args=False)


def _family(
    cfg: config.Policy, actions: ActionWriter, off_policy: bool
) -> tuple[Any, list[str], Callable[..., Any]]:
    """The head, the names of its outputs, and the distribution that takes them."""
    size = actions.size
    # On-policy losses score stored actions, which a saturated tanh would blur: those are clipped.
    squashed = off_policy and actions.bounded
    if actions.discrete:
        return heads.LogitsHead(size), ["logits"], D.Categorical
    if cfg.name == "cholesky":
        return (
            heads.CholeskyHead(
                size, **cfg.model_dump(include={"max_condition"}, exclude_none=True)
            ),
            ["loc", "scale_tril"],
            modules.TanhMultivariateNormal if squashed else D.MultivariateNormal,
        )
    if cfg.name == "mixture":
        return (
            heads.MixtureHead(
                size,
                **cfg.model_dump(
                    include={"num_components", "max_odds", "max_scale_ratio"}, exclude_none=True
                ),
            ),
            ["logits", "loc", "scale"],
            modules.TanhGaussianMixture if squashed else modules.GaussianMixture,
        )
    if cfg.name == "beta":
        if not actions.bounded:
            raise RunError("policy=beta needs bounded actions: use policy=gaussian.")
        actions.start_at_zero()
        return heads.BetaHead(size), ["concentration1", "concentration0"], diagonal_beta
    if cfg.name == "custom":
        if not (cfg.head and cfg.distribution and cfg.parameters):
            raise RunError(
                "policy=custom needs policy.head, policy.distribution and policy.parameters."
            )
        head = locate("policy.head", cfg.head)(size)
        return head, cfg.parameters, locate("policy.distribution", cfg.distribution)
    head = (
        heads.GaussianHead(size) if off_policy else heads.SharedScaleHead(size, _INITIAL_LOG_SCALE)
    )
    return head, ["loc", "scale"], TanhDiagonalNormal if squashed else diagonal_normal


def _log_linear(cfg: config.Features, observations: ObservationReader, actions: int) -> nn.Module:
    name = cfg.name
    if name == "auto":
        name = "one_hot" if observations.discrete else "fourier"
    if name == "one_hot":
        if not observations.discrete:
            raise RunError(
                "One-hot features need discrete observations: use algo.features.name=fourier."
            )
        return modules.LogLinearPolicy(nn.Identity(), observations.size, num_actions=actions)
    if name == "fourier":
        features = modules.FourierFeatures(observations.size, cfg.size, bandwidth=cfg.bandwidth)
        return modules.LogLinearPolicy(features, cfg.size, num_actions=actions)
    features = locate("algo.features.name", name)(observations.size, actions)
    shape = features(torch.zeros(1, observations.size)).shape
    return modules.LogLinearPolicy(
        features, shape[-1], num_actions=actions if len(shape) == 2 else None
    )
