"""What an algorithm tells the other builders."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from torchrl_wpo.agent.agent import Agent
from torchrl_wpo.builders.actors import neural_actor
from torchrl_wpo.builders.families.record import Parts
from torchrl_wpo.collectors.samplers import Sampler
from torchrl_wpo.config.schema import Algo, Config
from torchrl_wpo.trainers.learners.base import Learner


@dataclass(frozen=True)
class Algorithm:
    """A value of ``algo=``.

    Attributes:
        schema: the keys under ``algo``.
        make_learner: makes the learner from the config, the agent and the device.
        actions: the kinds of action that it takes, as ``ActionWriter.kind`` names them.
        off_policy: whether it learns from replay.
        neural: whether its policy is made by ``network=``, and so can read images.
        make_actor: makes the policy's network, as :func:`neural_actor` does.
        make_sampler: makes a stand-in for the collector, from the config, the agent, the
            run's environments and their table. It returns ``None`` where a collector will do.
        needs_table: says, from the config, whether it cannot run without the MDP's table.
    """

    schema: type[Algo]
    make_learner: Callable[[Config, Agent, torch.device], Learner]
    actions: tuple[str, ...] = ("continuous", "discrete", "multi-discrete", "hybrid")
    off_policy: bool = False
    neural: bool = True
    make_actor: Callable[[Config, Any, Any, bool], tuple[Any, nn.Module, Parts]] = neural_actor
    make_sampler: Callable[[Config, Agent, Any, Any], Sampler | None] = lambda *given: None
    needs_table: Callable[[Any], bool] = lambda cfg: False
