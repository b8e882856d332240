"""``network=mlp``: a perceptron over all the observations, joined."""

from torchrl_wpo.builders.networks.record import Layers, Network
from torchrl_wpo.config import schema
from torchrl_wpo.modules import BatchNormCritic
from torchrl_wpo.modules.networks import Mlp


def perceptron(cfg: schema.Network, layers: Layers) -> Mlp:
    if layers.normalization == "batch":
        inputs, *hidden, outputs = layers.sizes
        return BatchNormCritic(inputs, outputs, hidden=hidden)
    return Mlp(*layers)


MLP = Network(perceptron)
