"""Building a neural policy from the config's network and family."""

from typing import Any

import torch
from torch import nn

from torchrl_wpo.builders.families import FAMILIES
from torchrl_wpo.builders.families.record import Parts
from torchrl_wpo.builders.networks import NETWORKS
from torchrl_wpo.builders.networks.record import Layers
from torchrl_wpo.builders.schema import Config
from torchrl_wpo.envs.interface import ActionWriter, ObservationReader
from torchrl_wpo.modules.encoders import Encoder
from torchrl_wpo.modules.networks import Mlp, Relu, orthogonal_init

_OUTPUT_GAIN = 0.01


def make_network(cfg: Config, layers: Layers) -> Mlp:
    return NETWORKS[cfg.network.name].make(cfg.network, layers)


def make_encoder(cfg: Config, observations: ObservationReader) -> Encoder | None:
    return NETWORKS[cfg.network.name].make_encoder(cfg.network, observations)


def own_critic(cfg: Config, sizes: list[int], outputs: int) -> Any:
    """The user's own critic of inputs of these sizes, if there is one."""
    return NETWORKS[cfg.network.name].make_critic(cfg.network, sizes, outputs)


def neural_actor(
    cfg: Config, observations: ObservationReader, actions: ActionWriter, off_policy: bool
) -> tuple[Encoder | None, nn.Module, Parts]:
    """The encoder, the network from features to a distribution's parameters, and the family."""
    algo: Any = cfg.algo
    encoder = make_encoder(cfg, observations)
    parts = FAMILIES[cfg.policy.name].make(cfg.policy, actions, off_policy)
    sizes = [(encoder or observations).size, *algo.actor_hidden, parts.head.in_features]
    layers = Layers(sizes, Relu, algo.actor_normalization) if off_policy else Layers(sizes, nn.Tanh)
    body = make_network(cfg, layers)
    with torch.no_grad():
        if not off_policy:
            orthogonal_init(body)
        body.output.weight *= _OUTPUT_GAIN
        body.output.bias.zero_()
        parts.start(body.output.bias)
    return encoder, nn.Sequential(body, parts.head), parts
