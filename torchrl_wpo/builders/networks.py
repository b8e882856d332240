"""The values of ``network=``, and the agent that one of them makes with a policy family."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import nn

from torchrl_wpo._errors import RunError
from torchrl_wpo.agent.actions import ActionWriter
from torchrl_wpo.agent.agent import Agent
from torchrl_wpo.agent.observations import ObservationReader
from torchrl_wpo.builders.custom_networks import custom_encoder
from torchrl_wpo.builders.families import FAMILIES
from torchrl_wpo.config.schema import Config, EncoderConfig
from torchrl_wpo.modules import BatchNormCritic
from torchrl_wpo.modules.encoders import Cnn, Encoder
from torchrl_wpo.modules.heads import ChoicesHead, JoinedHead, LogitsHead
from torchrl_wpo.modules.networks import Mlp, Relu, orthogonal_init

_OUTPUT_GAIN = 0.01


def _perceptron(
    sizes: Sequence[int], activation: type[nn.Module], normalization: str = "none"
) -> Mlp:
    if normalization == "batch":
        return BatchNormCritic(sizes[0], sizes[-1], hidden=sizes[1:-1])
    return Mlp(sizes, activation, normalization)


def _layer_norm_first(
    sizes: Sequence[int], activation: type[nn.Module], normalization: str = "none"
) -> Mlp:
    """The perceptron of Pfau et al., whose first layer bounds observations of any scale."""
    if normalization == "batch":
        return _perceptron(sizes, activation, normalization)
    network = Mlp(sizes, nn.ELU)
    if network.hidden:
        network.hidden[1] = nn.Sequential(nn.LayerNorm(sizes[1]), nn.Tanh())
    return network


@dataclass(frozen=True)
class NetworkBuilder:
    """How to make the networks of an actor or a critic.

    Attributes:
        make: takes the arguments of :class:`Mlp`, and makes the network.
        make_encoder: makes what comes before that network, from ``cfg.network`` and the reader of
            the observations. It returns ``None`` where the vector itself will do.
        least_side: the shortest side of what it takes for an image, or ``None`` if it takes none.
    """

    make: Callable[..., Mlp] = _perceptron
    make_encoder: Callable[[Any, ObservationReader], Encoder | None] = lambda cfg, reader: None
    least_side: int | None = None


def _encoder(cfg: Any, reader: ObservationReader, cell: Any = None) -> Encoder | None:
    shapes = [field.image_shape for field in reader.image_fields.values()]
    if not (shapes or cell or cfg.encoder):
        return None
    vector: nn.Module | None = nn.Identity() if reader.size else None
    images: list[nn.Module] = []
    size = reader.size
    if cfg.encoder and not shapes:
        vector, size = custom_encoder(cfg, (reader.size,))
    for shape in shapes:
        if cfg.encoder:
            network, features = custom_encoder(cfg, shape)
        else:
            network, features = Cnn(shape, cfg.channels, cfg.image_features), cfg.image_features
        images.append(network)
        size += features
    return Encoder(vector, images, size, cell(size, cfg.memory_size) if cell else None)


def _cnn(cfg: EncoderConfig, reader: ObservationReader) -> Encoder | None:
    if not any(field.image for field in reader.spaces.fields):
        found = ", ".join(f"{field.name!r} {list(field.shape)}" for field in reader.spaces.fields)
        raise RunError(f"network=cnn needs an image, and the observations are {found}.")
    return _encoder(cfg, reader)


def _custom(cfg: EncoderConfig, reader: ObservationReader) -> Encoder | None:
    if not (cfg.encoder or cfg.critic):
        raise RunError("network=custom needs network.encoder._target_ or network.critic._target_.")
    return _encoder(cfg, reader)


NETWORKS = {
    "auto": NetworkBuilder(make_encoder=_encoder, least_side=16),
    "mlp": NetworkBuilder(),
    "layer_norm": NetworkBuilder(_layer_norm_first),
    "cnn": NetworkBuilder(make_encoder=_cnn, least_side=2),
    "lstm": NetworkBuilder(make_encoder=partial(_encoder, cell=nn.LSTMCell), least_side=16),
    "gru": NetworkBuilder(make_encoder=partial(_encoder, cell=nn.GRUCell), least_side=16),
    "custom": NetworkBuilder(make_encoder=_custom, least_side=16),
}


def make_network(cfg: Config, *arguments: Any) -> Mlp:
    """The config's network, from the arguments of :class:`Mlp`."""
    return NETWORKS[cfg.network.name].make(*arguments)


def make_encoder(cfg: Config, observations: ObservationReader) -> Encoder | None:
    return NETWORKS[cfg.network.name].make_encoder(cfg.network, observations)


def neural_agent(
    cfg: Config, observations: ObservationReader, actions: ActionWriter, off_policy: bool
) -> Agent:
    """The config's family draws the action's vector, and its choices are categorical."""
    algo: Any = cfg.algo
    encoder = make_encoder(cfg, observations)
    family, head = None, None
    if actions.dimensions:
        squashes = off_policy and algo.squash_unbounded and FAMILIES[cfg.policy.name].squashes
        if squashes and not actions.bounded:
            actions.squash_unbounded()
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
