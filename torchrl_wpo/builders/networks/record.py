"""What a network tells the other builders."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import nn

from torchrl_wpo.agent.observations import ObservationReader
from torchrl_wpo.config.schema import Network as NetworkKeys
from torchrl_wpo.modules.encoders import Encoder
from torchrl_wpo.modules.networks import Mlp


class Layers(NamedTuple):
    """What an algorithm asks of an actor's or a critic's network.

    Attributes:
        sizes: the widths of the input, the hidden layers and the output.
        activation: the class of the activation.
        normalization: ``"none"``, ``"layer"`` or ``"batch"``, before each activation.
    """

    sizes: Sequence[int]
    activation: type[nn.Module]
    normalization: str = "none"


@dataclass(frozen=True)
class Network:
    """A value of ``network=``.

    Attributes:
        make: makes one network from ``cfg.network`` and the layers that are asked for.
        schema: the keys under ``network``.
        make_encoder: makes what comes before that network, from ``cfg.network`` and the reader of
            the observations. It returns ``None`` where the vector itself will do.
        make_critic: makes the user's own critic, from ``cfg.network``, the sizes of its inputs
            and the number of outputs that would suit. It returns ``None`` if there is none.
        least_side: the shortest side of what it takes for an image, or ``None`` if it takes none.
    """

    make: Callable[[Any, Layers], Mlp]
    schema: type[NetworkKeys] = NetworkKeys
    make_encoder: Callable[[Any, ObservationReader], Encoder | None] = lambda cfg, reader: None
    make_critic: Callable[[Any, Sequence[int], int], nn.Module | None] = lambda *given: None
    least_side: int | None = None
