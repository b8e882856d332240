"""``algo=log_linear_npg`` and ``algo=q_npg``: a log-linear policy, moved by regression."""

from functools import partial
from typing import Any, Literal

import gymnasium as gym
import torch
from torch import distributions as D
from torch import nn

from torchrl_wpo._errors import RunError, locate
from torchrl_wpo.agent.agent import Agent
from torchrl_wpo.agent.observations import ObservationReader
from torchrl_wpo.builders.actors import make_encoder
from torchrl_wpo.builders.algorithms.on_policy import (
    Stepped,
    loss_options,
    make_critic,
    make_learner,
    natural_stepper,
)
from torchrl_wpo.builders.algorithms.record import Algorithm
from torchrl_wpo.builders.families.record import Parts
from torchrl_wpo.collectors.samplers import ExactSampler, PaperSampler, Sampler
from torchrl_wpo.config.schema import (
    Config,
    Count,
    NonNegative,
    Positive,
    Schema,
)
from torchrl_wpo.envs.actions import ActionWriter
from torchrl_wpo.envs.finite_mdp import FiniteMDP
from torchrl_wpo.modules import FourierFeatures, LogLinearPolicy
from torchrl_wpo.modules.log_linear import TableFeatures
from torchrl_wpo.trainers.learners.base import Learner
from torchrl_wpo.trainers.learners.on_policy import CriticFreeLearner


class RegressionLoss(Schema):
    max_kl: Positive | None
    ridge: NonNegative
    entropy_coeff: NonNegative


class Features(Schema):
    name: str
    size: Count
    bandwidth: Positive


class LogLinear(Stepped):
    loss: RegressionLoss
    features: Features
    backtrack: bool = False  # a config saved by 0.2 lacks it
    exact: bool
    sampler: Literal["visited", "paper"]

    @property
    def needs_critic(self) -> bool:
        return not self.exact and self.sampler == "visited"

    def imports(self) -> dict[str, str | None]:
        name = self.features.name
        return {"features.name": None if name in ("auto", "one_hot", "fourier") else name}


def _log_linear(cfg: Features, observations: ObservationReader, actions: int) -> nn.Module:
    name, table = cfg.name, observations.spaces.features
    if name == "auto" and table is not None:
        if observations.size != len(table):
            raise RunError("An MDP's features need its state alone, with env.frame_stack=1.")
        return LogLinearPolicy(TableFeatures(table), table.shape[-1])
    if name == "auto":
        name = "one_hot" if observations.discrete else "fourier"
    if name == "one_hot":
        if not observations.discrete:
            raise RunError(
                "One-hot features need discrete observations: use algo.features.name=fourier."
            )
        return LogLinearPolicy(nn.Identity(), observations.size, num_actions=actions)
    if name == "fourier":
        features = FourierFeatures(observations.size, cfg.size, bandwidth=cfg.bandwidth)
        return LogLinearPolicy(features, cfg.size, num_actions=actions)
    features = locate("algo.features.name", name)(observations.size, actions)
    shape = features(torch.zeros(1, observations.size)).shape
    return LogLinearPolicy(features, shape[-1], num_actions=actions if len(shape) == 2 else None)


def _make_actor(
    cfg: Config, observations: ObservationReader, actions: ActionWriter, off_policy: bool
) -> tuple[None, nn.Module, Parts]:
    assert isinstance(cfg.algo, LogLinear)
    if make_encoder(cfg, observations) is not None:
        raise RunError(
            f"algo={cfg.algo.name} has a log-linear policy, with no encoder and no memory: use "
            "network=auto, and choose algo.features."
        )
    if observations.spaces.is_asymmetric and not cfg.algo.needs_critic:
        raise RunError("env.critic_observations needs a critic: use algo.sampler=visited.")
    network = _log_linear(cfg.algo.features, observations, actions.size)
    return None, network, Parts(None, ["logits"], D.Categorical)


def _make_learner(regression: str, cfg: Config, agent: Agent, device: torch.device) -> Learner:
    algo = cfg.algo
    assert isinstance(algo, LogLinear)
    critic = make_critic(cfg, agent, device) if algo.needs_critic else None
    options = loss_options(algo.loss) | {"regression": regression}
    update = natural_stepper(algo, agent, critic, options, backtrack=algo.backtrack)
    if critic is None:
        return CriticFreeLearner(agent, update)
    return make_learner(cfg, agent, update, critic)


def _make_sampler(
    regression: str, cfg: Config, agent: Agent, envs: Any, mdp: FiniteMDP | None
) -> Sampler | None:
    algo = cfg.algo
    assert isinstance(algo, LogLinear)
    if algo.needs_critic:
        return None
    if cfg.collector.name != "local" or cfg.env.action_repeat > 1 or algo.gamma == 1:
        raise RunError(
            "algo.exact=true and algo.sampler=paper need collector=local, env.action_repeat=1 "
            "and algo.gamma below 1."
        )
    if algo.exact:
        assert mdp is not None
        return ExactSampler(mdp, agent)
    if not isinstance(envs.first, gym.Env):  # it steps on past a time limit
        raise RunError("algo.sampler=paper needs a Gymnasium environment.")
    return PaperSampler(envs.training, agent, algo.gamma, advantage=regression == "npg")


def _record(regression: str) -> Algorithm:
    return Algorithm(
        LogLinear,
        partial(_make_learner, regression),
        ("discrete",),
        neural=False,
        make_actor=_make_actor,
        make_sampler=partial(_make_sampler, regression),
        needs_table=lambda cfg: cfg.algo.exact,
    )


LOG_LINEAR_NPG = _record("npg")
Q_NPG = _record("q_npg")
