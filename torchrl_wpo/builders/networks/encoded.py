"""The networks that put an encoder before the perceptron: a CNN, a memory or the user's own."""

from collections.abc import Sequence
from functools import partial
from typing import Annotated, Any, Literal

from pydantic import Field
from torch import nn

from torchrl_wpo._errors import RunError
from torchrl_wpo.agent.observations import ObservationReader
from torchrl_wpo.builders.networks import own
from torchrl_wpo.builders.networks.mlp import perceptron
from torchrl_wpo.builders.networks.record import Network
from torchrl_wpo.config import schema
from torchrl_wpo.config.schema import Count, Target
from torchrl_wpo.modules.encoders import Cnn, Encoder

_USUAL_SIDE, _SMALLEST_SIDE = 16, 2


class Keys(schema.Network):
    channels: Annotated[list[Count], Field(min_length=1)]
    image_features: Annotated[Count, Field(ge=2)]
    encoder: Literal["python"] | Target | None
    critic: Literal["python"] | Target | None

    def imports(self) -> dict[str, str | None]:
        target = self.encoder
        if target is None or "encoder" in self.given:
            return {}
        return {"encoder": target["_target_"] if isinstance(target, dict) else "encoder.pkl"}


class Recurrent(Keys):
    memory_size: Count


def _make_encoder(cfg: Any, reader: ObservationReader, cell: Any = None) -> Encoder | None:
    shapes = [leaf.image_shape for leaf in reader.image_leaves.values()]
    if not (shapes or cell or cfg.encoder):
        return None
    vector: nn.Module | None = nn.Identity() if reader.size else None
    images: list[nn.Module] = []
    size = reader.size
    if cfg.encoder and not shapes:
        vector, size = own.encoder(cfg, (reader.size,))
    for shape in shapes:
        if cfg.encoder:
            network, features = own.encoder(cfg, shape)
        else:
            network, features = Cnn(shape, cfg.channels, cfg.image_features), cfg.image_features
        images.append(network)
        size += features
    return Encoder(vector, images, size, cell and cell(size, cfg.memory_size))


def _with_an_image(cfg: Keys, reader: ObservationReader) -> Encoder | None:
    if not any(leaf.image for leaf in reader.spaces.leaves):
        found = ", ".join(f"{leaf.name!r} {list(leaf.shape)}" for leaf in reader.spaces.leaves)
        raise RunError(f"network=cnn needs an image, and the observations are {found}.")
    return _make_encoder(cfg, reader)


def _with_a_module(cfg: Keys, reader: ObservationReader) -> Encoder | None:
    if not (cfg.encoder or cfg.critic):
        raise RunError("network=custom needs network.encoder._target_ or network.critic._target_.")
    return _make_encoder(cfg, reader)


def _make_critic(cfg: Keys, sizes: Sequence[int], outputs: int) -> nn.Module | None:
    return own.critic(cfg, sizes, outputs) if cfg.critic else None


def _record(make_encoder: Any, keys: type[Keys] = Keys, side: int = _USUAL_SIDE) -> Network:
    return Network(perceptron, keys, make_encoder, _make_critic, side)


AUTO = _record(_make_encoder)
CNN = _record(_with_an_image, side=_SMALLEST_SIDE)
LSTM = _record(partial(_make_encoder, cell=nn.LSTMCell), Recurrent)
GRU = _record(partial(_make_encoder, cell=nn.GRUCell), Recurrent)
CUSTOM = _record(_with_a_module)
