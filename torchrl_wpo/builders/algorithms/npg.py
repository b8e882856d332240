"""``algo=npg`` and ``algo=trpo``, which differ only in their line search."""

from typing import Annotated, Literal

import torch
from pydantic import Field

from torchrl_wpo.agent.agent import Agent
from torchrl_wpo.builders.algorithms.on_policy import (
    Stepped,
    loss_options,
    make_critic,
    make_learner,
    natural_stepper,
)
from torchrl_wpo.builders.algorithms.record import Algorithm
from torchrl_wpo.config.schema import (
    Config,
    Count,
    LineSearch,
    NonNegative,
    Positive,
    Schema,
    Share,
)
from torchrl_wpo.trainers.learners.base import Learner

# A divergence is a sum over the action's entries, so one limit moves each of many entries less.
_KL_PER_ENTRY, _MOST_KL = 0.01, 0.025


class NpgLoss(Schema):
    max_kl: Positive | Literal["auto"] | None
    damping: NonNegative
    cg_iterations: Count
    fisher_fraction: Annotated[Share, Field(gt=0)]
    fisher_samples: Count
    entropy_coeff: NonNegative
    normalize_advantage: bool


class Npg(Stepped):
    loss: NpgLoss
    actor_hidden: list[Count]
    line_search: LineSearch


def _make_learner(cfg: Config, agent: Agent, device: torch.device) -> Learner:
    algo, critic = cfg.algo, make_critic(cfg, agent, device)
    assert isinstance(algo, Npg)
    search = algo.line_search.model_dump()
    search["backtrack"] = search.pop("enabled")
    options = loss_options(algo.loss)
    if options["max_kl"] == "auto":
        entries = agent.actions.dimensions + len(agent.actions.classes)
        options["max_kl"] = min(_KL_PER_ENTRY * entries, _MOST_KL)
    update = natural_stepper(algo, agent, critic, options, **search)
    learner = make_learner(cfg, agent, update, critic)
    learner.chosen = {"loss": {"max_kl": options["max_kl"]}}
    return learner


NPG = Algorithm(Npg, _make_learner)
