"""The values of ``network=``: a perceptron, and any encoder before it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import nn

from torchrl_wpo._errors import RunError
from torchrl_wpo.agent.observations import ObservationReader
from torchrl_wpo.builders.custom_networks import custom_encoder
from torchrl_wpo.config.schema import Config, EncoderConfig
from torchrl_wpo.modules import BatchNormCritic
from torchrl_wpo.modules.encoders import Cnn, Encoder
from torchrl_wpo.modules.networks import Mlp


def _perceptron(
    sizes: Sequence[int], activation: type[nn.Module], normalization: str = "none"
) -> Mlp:
    if normalization == "batch":
        return BatchNormCritic(sizes[0], sizes[-1], hidden=sizes[1:-1])
    return Mlp(sizes, activation, normalization)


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
