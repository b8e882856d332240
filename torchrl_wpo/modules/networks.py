"""Perceptrons that stay quick when compiled, and accurate in bfloat16."""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn

from torchrl_wpo import _private


class Relu(nn.Module):
    """ReLU. Compiled for a CPU, torch's own spends a third of an update on its boolean masks."""

    def forward(self, x: Tensor) -> Tensor:
        if torch.compiler.is_compiling() and x.is_cpu:
            return (x + x.abs()) / 2
        return x.relu()


class BatchNorm(nn.BatchNorm1d):
    """In plain operations under ``vmap``, where torch's own refuses bfloat16."""

    running_mean: Tensor
    running_var: Tensor
    num_batches_tracked: Tensor

    def forward(self, input: Tensor) -> Tensor:
        if not (torch.compiler.is_compiling() or _private.is_batched(input)):
            return super().forward(input)
        x = input.to(self.weight.dtype)
        mean, variance = self.running_mean, self.running_var
        if self.training:
            mean = x.mean(0)
            variance = (x - mean).square().mean(0)
            unbiased = variance * (len(x) / (len(x) - 1))
            for running, new in ((self.running_mean, mean), (self.running_var, unbiased)):
                running.add_(new.detach() - running, alpha=self.momentum)
            self.num_batches_tracked.add_(1)
        gain = self.weight * (variance + self.eps).rsqrt()
        return torch.addcmul(self.bias - gain * mean, gain, x).to(input.dtype)


class Mlp(nn.Module):
    """A perceptron over its joined inputs, whose last layer stays in float32 under autocast.

    In bfloat16, a value near 100 would be rounded to the nearest half.

    Args:
        sizes: the widths of the input, the hidden layers and the output.
        activation: the class of the activation.
        normalization: ``"none"``, ``"layer"`` or ``"batch"``, before each activation.
    """

    def __init__(
        self, sizes: Sequence[int], activation: type[nn.Module], normalization: str = "none"
    ) -> None:
        super().__init__()
        self.hidden = nn.Sequential()
        for before, after in pairwise(sizes[:-1]):
            self.hidden.append(nn.Linear(before, after, bias=normalization != "batch"))
            if normalization == "layer":
                self.hidden.append(nn.LayerNorm(after))
            elif normalization == "batch":
                self.hidden.append(BatchNorm(after, momentum=0.01))
            self.hidden.append(activation())
        self.output = nn.Linear(sizes[-2], sizes[-1])

    def forward(self, *inputs: Tensor) -> Tensor:
        features = self.hidden(torch.cat(inputs, -1) if len(inputs) > 1 else inputs[0])
        with torch.autocast(features.device.type, enabled=False):
            return self.output(features.to(self.output.weight.dtype))


def one_hots(indices: Tensor, classes: Sequence[int]) -> Tensor:
    """The one-hots of several choices, joined, as booleans. ``classes`` counts each one's."""
    if len(set(classes)) == 1:
        numbers = torch.arange(classes[0], device=indices.device)
        return (indices.unsqueeze(-1) == numbers).flatten(-2)
    ranges = [torch.arange(count, device=indices.device) for count in classes]
    return torch.cat([indices[..., i, None] == own for i, own in enumerate(ranges)], -1)


def orthogonal_init(network: nn.Module) -> None:
    for layer in network.modules():
        if isinstance(layer, nn.Linear):
            nn.init.orthogonal_(layer.weight, 2**0.5)
            nn.init.zeros_(layer.bias)
