"""Building a neural policy from the config's network and family."""

from typing import Any

import torch
from torch import distributions as D
from torch import nn

from torchrl_wpo.agent.agent import CHOICE_LOGITS, several_choices
from torchrl_wpo.agent.observations import ObservationReader
from torchrl_wpo.builders.families import FAMILIES
from torchrl_wpo.builders.families.record import Parts
from torchrl_wpo.builders.networks import NETWORKS
from torchrl_wpo.builders.networks.record import Layers
from torchrl_wpo.config.schema import Config
from torchrl_wpo.envs.actions import ActionWriter
from torchrl_wpo.modules.encoders import Encoder
from torchrl_wpo.modules.heads import ChoicesHead, JoinedHead, LogitsHead
from torchrl_wpo.modules.networks import Mlp, Relu, orthogonal_init

_OUTPUT_GAIN = 0.01


def make_network(cfg: Config, layers: Layers) -> Mlp:
    return NETWORKS[cfg.network.name].make(cfg.network, layers)


def make_encoder(cfg: Config, observations: ObservationReader) -> Encoder | None:
    return NETWORKS[cfg.network.name].make_encoder(cfg.network, observations)


def own_critic(cfg: Config, sizes: list[int], outputs: int) -> Any:
    """The user's own critic of inputs of these sizes, if there is one."""
    return NETWORKS[cfg.network.name].make_critic(cfg.network, sizes, outputs)


def _parts(cfg: Config, actions: ActionWriter, off_policy: bool) -> Parts:
    """The family draws the action's vector, and its choices are categorical."""
    if actions.discrete:
        return Parts(LogitsHead(actions.size), ["logits"], D.Categorical)
    if not actions.dimensions:
        return Parts(ChoicesHead(actions.classes), [CHOICE_LOGITS], several_choices)
    parts = FAMILIES[cfg.policy.name].make(cfg.policy, actions, off_policy)
    if not actions.classes:
        return parts
    head = JoinedHead(parts.head, ChoicesHead(actions.classes))
    names, size = [*parts.parameters, CHOICE_LOGITS], parts.head.in_features
    return Parts(head, names, parts.distribution, lambda bias: parts.start(bias[:size]))


def neural_actor(
    cfg: Config, observations: ObservationReader, actions: ActionWriter, off_policy: bool
) -> tuple[Encoder | None, nn.Module, Parts]:
    """The encoder, the network from features to a distribution's parameters, and the family."""
    algo: Any = cfg.algo
    encoder = make_encoder(cfg, observations)
    parts = _parts(cfg, actions, off_policy)
    sizes = [(encoder or observations).size, *algo.actor_hidden, parts.head.in_features]
    body = make_network(cfg, Layers(sizes, Relu if off_policy else nn.Tanh))
    with torch.no_grad():
        if not off_policy:
            orthogonal_init(body)
        body.output.weight *= _OUTPUT_GAIN
        body.output.bias.zero_()
        parts.start(body.output.bias)
    return encoder, nn.Sequential(body, parts.head), parts
