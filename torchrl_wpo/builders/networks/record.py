"""What a network tells the other builders."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import nn

from torchrl_wpo.builders.schema import Network as NetworkKeys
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
    """

    make: Callable[[Any, Layers], Mlp]
    schema: type[NetworkKeys] = NetworkKeys
