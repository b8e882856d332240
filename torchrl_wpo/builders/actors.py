"""Building the agent of an algorithm that has a neural policy."""

from typing import Any

import torch
from torch import nn

from torchrl_wpo.agent.actions import ActionWriter
from torchrl_wpo.agent.agent import Agent
from torchrl_wpo.agent.observations import ObservationReader
from torchrl_wpo.builders.families import FAMILIES
from torchrl_wpo.builders.networks import make_encoder, make_network
from torchrl_wpo.config.schema import Config
from torchrl_wpo.modules.heads import ChoicesHead, JoinedHead, LogitsHead
from torchrl_wpo.modules.networks import Relu, orthogonal_init

_OUTPUT_GAIN = 0.01


def neural_agent(
    cfg: Config, observations: ObservationReader, actions: ActionWriter, off_policy: bool
) -> Agent:
    """The config's family draws the action's vector, and its choices are categorical."""
    algo: Any = cfg.algo
    encoder = make_encoder(cfg, observations)
    family, head = None, None
    if actions.dimensions:
        family = FAMILIES[cfg.policy.name].make(cfg.policy, actions, off_policy)
        head = family.head
    if actions.classes:
        choices = LogitsHead(actions.size) if actions.discrete else ChoicesHead(actions.classes)
        head = choices if head is None else JoinedHead(head, choices)
    assert head is not None

    sizes = [(encoder or observations).size, *algo.actor_hidden, head.in_features]
    body = make_network(cfg, sizes, Relu if off_policy else nn.Tanh)
    with torch.no_grad():
        if not off_policy:
            orthogonal_init(body)
        body.output.weight *= _OUTPUT_GAIN
        body.output.bias.zero_()
        if family is not None:
            family.init_bias(body.output.bias[: family.head.in_features])

    vector = None if family is None else (family.parameters, family.distribution)
    network = nn.Sequential(body, head)
    return Agent(observations, actions, algo.normalize_observations, network, vector, encoder)
