"""Between an environment's raw values and the learner's flat observations and unit actions.

Training, evaluation and the export all go through these two modules.
"""

import math

import torch
from tensordict import TensorDictBase
from torch import Tensor, nn

from torchrl_wpo._errors import RunError
from torchrl_wpo.envs.spaces import Action, Leaf, Spaces


class _LeafReader(nn.Module):
    """One leaf's features. Its buffers follow from the spaces, so checkpoints hold none."""

    origin: Tensor | None
    unit: Tensor | None
    element: Tensor | None
    number: Tensor | None

    def __init__(self, leaf: Leaf) -> None:
        super().__init__()
        self._ndim, self._dtype = len(leaf.shape), getattr(torch, leaf.dtype)
        ranges = [range(a, a + n) for a, n in zip(leaf.start, leaf.classes, strict=True)]
        constants = {
            "origin": (leaf.origin, self._dtype),
            "unit": (leaf.unit, torch.float64),
            # For each position of the one-hots, the element that it tests and the value it seeks.
            "element": ([i for i, values in enumerate(ranges) for _ in values], torch.int64),
            "number": ([value for values in ranges for value in values], torch.int64),
        }
        for name, (values, dtype) in constants.items():
            constant = torch.tensor(values, dtype=dtype) if values else None
            self.register_buffer(name, constant, persistent=False)

    def forward(self, value: Tensor) -> Tensor:
        value = value.unsqueeze(-1).flatten(value.ndim - self._ndim).to(self._dtype)
        if self.element is not None and self.number is not None:
            value = value.index_select(-1, self.element).eq(self.number)
        if self.origin is not None:
            value = value - self.origin
        if self.unit is not None:
            value = value / self.unit
        return value.float()


class ObservationReader(nn.Module):
    """Joins an observation's arrays into one float32 vector. Indices become one-hots.

    Attributes:
        spaces: what it was built from.
        keys: the arrays' keys in a batch, in the order that ``forward`` takes them.
        size: the length of the vector.
        discrete: whether every array is discrete.
    """

    def __init__(self, spaces: Spaces) -> None:
        super().__init__()
        self.spaces, self.keys = spaces, spaces.keys
        self.size = sum(leaf.size for leaf in spaces.leaves)
        self.discrete = all(leaf.discrete for leaf in spaces.leaves)
        self.readers = nn.ModuleList(map(_LeafReader, spaces.leaves))

    def _parts(self, *observations: Tensor) -> list[Tensor]:
        return [read(value) for read, value in zip(self.readers, observations, strict=True)]

    def forward(self, *observations: Tensor) -> Tensor:
        parts = self._parts(*observations)
        return torch.cat(parts, -1) if len(parts) > 1 else parts[0]

    def arrays(self, tensordict: TensorDictBase) -> list[Tensor]:
        return [tensordict.get(key) for key in self.keys]

    def read(self, tensordict: TensorDictBase) -> Tensor:
        return self(*self.arrays(tensordict))

    def by_name(self, tensordict: TensorDictBase) -> dict[str, Tensor]:
        """Each array's features, under the user's name for it."""
        names = (leaf.name for leaf in self.spaces.leaves)
        return dict(zip(names, self._parts(*self.arrays(tensordict)), strict=True))

    def mask(self, flat: Tensor) -> Tensor | None:
        """Which choices a flat observation allows, if the environment says."""
        if self.spaces.mask is None:
            return None
        start = sum(leaf.size for leaf in self.spaces.leaves[: self.spaces.mask])
        return flat[..., start : start + self.spaces.action.choices] != 0

    def check(self, flat: Tensor) -> None:
        """Refuse flat observations on which no policy could act."""
        start = 0
        for leaf in self.spaces.leaves:
            part, start = flat[..., start : start + leaf.size], start + leaf.size
            if leaf.classes and (part.sum(-1) < len(leaf.classes)).any():
                raise RunError(f"The observation {leaf.name!r} holds an index outside its space.")
        if (mask := self.mask(flat)) is not None and not mask.any(-1).all():
            raise RunError("The action mask forbids every choice, and the episode has not ended.")


class ActionWriter(nn.Module):
    """Turns an index, or a vector in ``[-1, 1]``, into the environment's action.

    An element with two bounds is stretched between them. Any other keeps its unit, and is centred
    as near to 0 as it can be while one unit inside its bound. All are clipped to their bounds.

    Attributes:
        size: the number of choices, or of continuous dimensions.
        discrete: whether the action is a choice.
        bounded: whether every continuous dimension has both bounds.
    """

    low: Tensor
    high: Tensor
    centre: Tensor
    radius: Tensor

    def __init__(self, action: Action) -> None:
        super().__init__()
        self._action, self._dtype = action, getattr(torch, action.dtype)
        self.discrete = bool(action.choices)
        self.size = action.choices or math.prod(action.shape)
        self.bounded = not self.discrete and None not in action.low + action.high
        if self.discrete:
            return
        low, high = (
            torch.tensor([infinity if x is None else x for x in side], dtype=torch.float64)
            for side, infinity in ((action.low, -math.inf), (action.high, math.inf))
        )
        both = (high - low).isfinite()
        whole = not self._dtype.is_floating_point  # then each number gets an equal share
        bounds = {
            "low": low,
            "high": high,
            "centre": torch.where(both, (high + low) / 2, (low + 1).clamp_min(0).minimum(high - 1)),
            "radius": torch.where(both, (high - low + whole) / 2, 1.0),
        }
        for name, value in bounds.items():
            self.register_buffer(name, value if whole else value.to(self._dtype))

    def start_at_zero(self) -> None:
        """Take vectors in ``[0, 1]``."""
        whole = not self._dtype.is_floating_point
        self.centre, self.radius = self.low - whole / 2, 2 * self.radius

    def forward(self, action: Tensor) -> Tensor:
        batch = action.shape if self.discrete else action.shape[:-1]
        if self._action.one_hot:
            action = action.unsqueeze(-1) == torch.arange(self.size, device=action.device)
        elif self.discrete:
            action = action + self._action.start
        else:
            action = self.centre + self.radius * action
            action = action if self._dtype.is_floating_point else action.round()
            action = action.clamp(self.low, self.high)
        return action.reshape((*batch, *self._action.shape)).to(self._dtype)
