"""``algo=log_linear_npg`` and ``algo=q_npg``: a log-linear policy, moved by regression."""

from typing import Any

import gymnasium as gym
import torch
from torch import nn

from torchrl_wpo._errors import RunError, locate
from torchrl_wpo.agent.actions import ActionWriter
from torchrl_wpo.agent.agent import Agent
from torchrl_wpo.agent.observations import ObservationReader
from torchrl_wpo.builders.algorithms.on_policy import gae_learner, loss_options, natural_stepper
from torchrl_wpo.builders.critics import make_value_network
from torchrl_wpo.builders.networks import make_encoder
from torchrl_wpo.collectors.regression import ExactCollector, RegressionCollector, UnbiasedCollector
from torchrl_wpo.config.algorithms import FeaturesConfig, LogLinearConfig
from torchrl_wpo.config.schema import Config
from torchrl_wpo.envs.adapters import has_own_batch
from torchrl_wpo.envs.finite_mdp import FiniteMDP
from torchrl_wpo.modules import FourierFeatures, LogLinearPolicy
from torchrl_wpo.modules.log_linear import TableFeatures
from torchrl_wpo.trainers.learners.base import Learner
from torchrl_wpo.trainers.learners.on_policy import CriticFreeLearner

_REGRESSIONS = {"log_linear_npg": "npg", "q_npg": "q_npg"}


def _log_linear(cfg: FeaturesConfig, observations: ObservationReader, actions: int) -> nn.Module:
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


def make_agent(
    cfg: Config, observations: ObservationReader, actions: ActionWriter, off_policy: bool
) -> Agent:
    algo = cfg.algo
    assert isinstance(algo, LogLinearConfig)
    if make_encoder(cfg, observations) is not None:
        raise RunError(
            f"algo={algo.name} has a log-linear policy, with no encoder and no memory: use "
            "network=auto, and choose algo.features."
        )
    if observations.spaces.is_asymmetric and not algo.needs_critic:
        raise RunError("env.critic_observations needs a critic: use algo.sampler=visited.")
    network = _log_linear(algo.features, observations, actions.size)
    return Agent(observations, actions, algo.normalize_observations, network)


def make_learner(cfg: Config, agent: Agent) -> Learner:
    algo = cfg.algo
    assert isinstance(algo, LogLinearConfig)
    critic = make_value_network(cfg, agent) if algo.needs_critic else None
    options = loss_options(algo.loss) | {"regression": _REGRESSIONS[algo.name]}
    update = natural_stepper(algo, agent, critic, options, backtrack=algo.backtrack)
    if critic is None:
        return CriticFreeLearner(agent, update)
    return gae_learner(cfg, agent, update, critic)


def make_collector(
    cfg: Config, agent: Agent, envs: Any, mdp: FiniteMDP | None
) -> RegressionCollector | None:
    algo = cfg.algo
    assert isinstance(algo, LogLinearConfig)
    if algo.needs_critic:
        return None
    if cfg.collector.name != "local" or cfg.env.action_repeat > 1 or algo.gamma == 1:
        raise RunError(
            "algo.exact=true and algo.sampler=paper need collector=local, env.action_repeat=1 "
            "and algo.gamma below 1."
        )
    if algo.exact:
        assert mdp is not None
        return ExactCollector(mdp, agent)
    if has_own_batch(envs.first) or not isinstance(envs.first, gym.Env):
        # It steps on past a time limit, and its copies wait for one another.
        raise RunError("algo.sampler=paper needs a Gymnasium environment with no batch of its own.")
    return UnbiasedCollector(envs.training, agent, algo.gamma, advantage=algo.name != "q_npg")
