"""The part of a network that turns images and the past into features."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F


class Cnn(nn.Sequential):
    """Features in ``[-1, 1]`` of ``[images, channels, height, width]``, of any size.

    Args:
        shape: one image's channels, height and width.
        channels: the channels of each convolution.
        features: the number of features.
    """

    def __init__(self, shape: Sequence[int], channels: Sequence[int], features: int) -> None:
        before, *sides = shape
        layers: list[nn.Module] = []
        for after in channels:
            # A large picture shrinks quickly, and a small grid keeps its cells.
            stride = 4 if min(sides) >= 40 and not layers else 2 if min(sides) >= 12 else 1
            kernel = max(2 * stride, 3)
            layers += [nn.Conv2d(before, after, kernel, stride, kernel // 2), nn.ReLU()]
            before, sides = after, [(side - kernel % 2) // stride + 1 for side in sides]
        linear = nn.Linear(before * sides[0] * sides[1], features)
        super().__init__(*layers, nn.Flatten(), linear, nn.LayerNorm(features), nn.Tanh())


class Encoder(nn.Module):
    """Joins the features of a vector and of some images, and may add a memory of earlier steps.

    Args:
        vector: maps ``[rows, size]`` to features, or is ``None`` if there is no vector.
        images: each maps ``[rows, channels, height, width]`` to features.
        size: the number of all those features.
        cell: an ``LSTMCell`` or a ``GRUCell`` that reads them. Its output joins them.

    Attributes:
        size: the number of features that it gives.
        memory_size: the length of the cell's state, as one vector, or 0.
    """

    def __init__(
        self,
        vector: nn.Module | None,
        images: Sequence[nn.Module],
        size: int,
        cell: nn.LSTMCell | nn.GRUCell | None = None,
    ) -> None:
        super().__init__()
        self.vector, self.images, self.cell = vector, nn.ModuleList(images), cell
        self._width = cell.hidden_size if cell else 0
        self.size = size + self._width
        self.memory_size = self._width * (2 if isinstance(cell, nn.LSTMCell) else 1)

    def embed(self, flat: Tensor, *images: Tensor) -> Tensor:
        """The features of each observation by itself, with any batch dimensions."""
        parts = [] if self.vector is None else [self.vector(flat.reshape(-1, flat.shape[-1]))]
        for network, image in zip(self.images, images, strict=True):
            parts.append(network(image.reshape(-1, *image.shape[-3:])))
        joined = torch.cat([part.flatten(1).to(flat.dtype) for part in parts], 1)
        return joined.reshape(*flat.shape[:-1], joined.shape[-1])

    def _remember(self, embedded: Tensor, memory: Tensor) -> Tensor:
        assert self.cell is not None
        rows, state = embedded.reshape(-1, embedded.shape[-1]), memory.reshape(-1, self.memory_size)
        with torch.autocast(rows.device.type, enabled=False):  # rounding errors would add up
            if isinstance(self.cell, nn.GRUCell):
                return self.cell(rows, state).reshape_as(memory)
            halves = state[:, : self._width], state[:, self._width :]
            return torch.cat(self.cell(rows, halves), 1).reshape_as(memory)

    def features(self, embedded: Tensor, memory: Tensor) -> Tensor:
        """From an embedding, and the memory that has just taken it in."""
        return torch.cat([embedded, memory[..., : self._width]], -1)

    def step(self, embedded: Tensor, memory: Tensor | None) -> tuple[Tensor, Tensor | None]:
        """The features and the new memory. ``memory`` is ``None`` at the start of an episode."""
        if self.cell is None:
            return embedded, None
        if memory is None:
            memory = embedded.new_zeros(*embedded.shape[:-1], self.memory_size)
        memory = self._remember(embedded, memory)
        return self.features(embedded, memory), memory

    def unroll(self, embedded: Tensor, stored: Tensor, restart: Tensor) -> Tensor:
        """The memory after each step of ``[sequences, steps, ...]``.

        The first step, and each that ``restart`` marks, begins from its ``stored`` memory.
        """
        memory, memories = stored[..., 0, :], []
        steps = (tensor.unbind(-2) for tensor in (embedded, stored, restart))
        for now, saved, anew in zip(*steps, strict=True):
            memory = self._remember(now, torch.where(anew, saved, memory))
            memories.append(memory)
        return torch.stack(memories, -2)

    def forward(self, *inputs: Tensor) -> Tensor:
        """Takes the arguments of :meth:`embed`. With a cell, :meth:`unroll`'s last two follow."""
        if self.cell is None:
            return self.embed(*inputs)
        embedded = self.embed(*inputs[:-2])
        return self.features(embedded, self.unroll(embedded, *inputs[-2:]))


class Encoded(nn.Module):
    """A network behind an encoder of its own."""

    def __init__(self, encoder: Encoder, network: nn.Module) -> None:
        super().__init__()
        self.encoder, self.network = encoder, network

    def forward(self, *inputs: Tensor) -> Tensor:
        return self.network(self.encoder(*inputs))


def random_shift(images: Tensor, most: int) -> Tensor:
    """Move each of ``[rows, ..., channels, height, width]`` by up to ``most`` pixels each way.

    The images of one row move together, and the edge's pixels fill the gap.
    """
    height, width = images.shape[-2:]
    padded = F.pad(images.flatten(1, -3), [most] * 4, mode="replicate")
    windows = padded.unfold(2, height, 1).unfold(3, width, 1)
    down, right = torch.randint(2 * most + 1, (2, len(images)), device=images.device)
    rows = torch.arange(len(images), device=images.device)
    return windows[rows, :, down, right].reshape_as(images)
