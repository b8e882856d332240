"""From the policy's action to the environment's."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from torchrl_wpo.envs.spaces import Action
from torchrl_wpo.modules.networks import one_hots

_STRETCH = 1.5


def squash_slope(vector: Tensor) -> Tensor:
    """The slope of tanh where it gives ``vector``. It stays positive where tanh has saturated."""
    return (1 - vector.square()).clamp_min(1e-7)


class ActionWriter(nn.Module):
    """Turns the policy's action into the environment's.

    The policy gives a vector in ``[-1, 1]``, an index, several indices, or a vector and then
    indices. An element with two bounds is stretched between them. Any other keeps its unit, and is
    centred as near to 0 as it can be while one unit inside its bound. All are clipped to their
    bounds. See also :meth:`squash_unbounded`.

    Attributes:
        action: what the environment takes.
        dimensions: the length of the vector. It is 0 if there is none.
        classes: the number of classes of each choice.
        entries: ``dimensions``, and one more for each choice.
        discrete: whether the whole action is one choice, which the policy gives as a bare index.
        size: the classes of that choice, or else ``dimensions``.
        bounded: whether there is a vector, and its every element has both bounds.
        stretched: which elements of the vector :meth:`squash_unbounded` acts on, if it was called.
    """

    low: Tensor
    high: Tensor
    centre: Tensor
    radius: Tensor
    starts: Tensor
    stretched: Tensor | None

    def __init__(self, action: Action) -> None:
        super().__init__()
        self.action, self._dtype = action, getattr(torch, action.dtype)
        self.dimensions, self.classes = len(action.low), action.counts
        self.entries = self.dimensions + len(self.classes)
        self.discrete = len(self.classes) == 1 and not self.dimensions
        self.size = self.classes[0] if self.discrete else self.dimensions
        self.bounded = bool(self.dimensions) and None not in action.low + action.high
        self.parts = nn.ModuleList(map(ActionWriter, action.parts)) if action.parts else None
        self._least = -1.0
        self.register_buffer("stretched", None, persistent=False)
        if action.classes:
            self.register_buffer("starts", torch.tensor(action.starts), persistent=False)
        if action.parts or self.classes:
            return
        low, high = (
            torch.tensor([infinity if x is None else x for x in side], dtype=torch.float64)
            for side, infinity in ((action.low, -math.inf), (action.high, math.inf))
        )
        both = (high - low).isfinite()
        whole = not self._dtype.is_floating_point
        self._gap = 1 if whole else 0  # so that each whole number gets an equal share
        bounds = {
            "low": low,
            "high": high,
            "centre": torch.where(both, (high + low) / 2, (low + 1).clamp_min(0).minimum(high - 1)),
            "radius": torch.where(both, (high - low + self._gap) / 2, 1.0),
        }
        for name, value in bounds.items():
            self.register_buffer(name, value if whole else value.to(self._dtype))

    @property
    def kind(self) -> str:
        """``"continuous"``, ``"discrete"`` for one choice, ``"multi-discrete"`` or ``"hybrid"``."""
        if not self.classes:
            return "continuous"
        if self.dimensions:
            return "hybrid"
        return "discrete" if self.discrete else "multi-discrete"

    def join(self, parts: Sequence[Tensor]) -> Tensor:
        """The policy's action as one tensor, from its vector, its indices, or both in turn."""
        return torch.cat([x.to(parts[0].dtype) for x in parts], -1) if len(parts) > 1 else parts[0]

    def split(self, action: Tensor) -> list[Tensor]:
        """The vector, the indices, or both in turn, from the policy's action as one tensor."""
        if self.kind != "hybrid":
            return [action]
        return [action[..., : self.dimensions], action[..., self.dimensions :].long()]

    def start_at_zero(self) -> None:
        """Take vectors in ``[0, 1]``."""
        self._least = 0.0
        parts: Any = self.parts
        for part in parts or ():
            part.start_at_zero()
        if self.dimensions and not parts:
            self.centre, self.radius = self.low - self._gap / 2, 2 * self.radius

    def squash_unbounded(self) -> None:
        """Take vectors in ``[-1, 1]`` for the elements that lack a bound, too.

        Such an element ``tanh z`` becomes ``1.5 sinh z``. So a policy starts with actions of order
        1, and can reach thousands. An entropy bonus would widen an unsquashed one without end.
        """
        pairs = zip(self.action.low, self.action.high, strict=True)
        self.stretched = torch.tensor([None in pair for pair in pairs])

    def is_at_a_bound(self, action: Tensor) -> Tensor:
        """Whether each element of the vector lies in an outer 0.5% of its range, or past it."""
        share = (self.split(action)[0] - self._least) / (1 - self._least)
        return (share - 0.5).abs() > 0.495

    def random_like(self, action: Tensor) -> Tensor:
        """Random actions of the policy's, one for each row of ``action``.

        Each element that has two bounds lies at one of them, where it moves a system the furthest.
        """
        shares = torch.rand(action.shape, device=action.device).reshape(len(action), -1)
        vector, rest = shares.split([self.dimensions, len(self.classes)], -1)
        indices = (rest * rest.new_tensor(self.classes)).floor()
        ends = vector.round()
        vector = ends if self.stretched is None else vector.where(self.stretched, ends)
        vector = self._least + (1 - self._least) * vector
        return self.join([vector, indices]).reshape(action.shape).to(action.dtype)

    def forward(self, action: Tensor) -> Tensor:
        parts = self.split(action.unsqueeze(-1) if self.discrete else action)
        vector = parts[0]
        if self.stretched is not None:
            unbounded = _STRETCH * vector * squash_slope(vector).rsqrt()
            vector = torch.where(self.stretched, unbounded, vector)
        return self.write(vector, parts[-1])

    def read(self, *arrays: Tensor) -> Tensor:
        """The policy's action that gives the environment these arrays, one for each of its own."""
        vectors, indices = [], []
        parts: Any = self.parts or [self]
        for part, array in zip(parts, arrays, strict=True):
            flat = array.unsqueeze(-1).flatten(array.ndim - len(part.action.shape))
            if part.dimensions:
                vectors.append(
                    ((flat - part.centre) / part.radius.where(part.radius > 0, 1)).float()
                )
            elif part.action.one_hot:
                indices += [x.long().argmax(-1, keepdim=True) for x in flat.split(part.classes, -1)]
            else:
                indices.append(
                    flat.long() - (part.starts if part.action.classes else part.action.start)
                )
        found = [torch.cat(pieces, -1) for pieces in (vectors, indices) if pieces]
        if self.stretched is not None:
            squashed = found[0] * (_STRETCH**2 + found[0].square()).rsqrt()
            found[0] = torch.where(self.stretched, squashed, found[0])
        return found[0].squeeze(-1) if self.discrete else self.join(found)

    def write(self, vector: Tensor, indices: Tensor) -> Tensor:
        """Each array reads only the argument of its own kind."""
        if self.parts is not None:
            return self._write_parts(vector, indices)
        if not self.classes:
            action = self.centre + self.radius * vector
            action = action if self._dtype.is_floating_point else action.round()
            action = action.clamp(self.low, self.high)
        elif self.action.one_hot:
            action = one_hots(indices, self.classes)
        else:
            action = indices + (self.starts if self.action.classes else self.action.start)
        return action.reshape((*action.shape[:-1], *self.action.shape)).to(self._dtype)

    def _write_parts(self, vector: Tensor, indices: Tensor) -> Tensor:
        parts: Any = self.parts
        written, numbers, choices = [], 0, 0
        for part in parts:
            own = vector[..., numbers : numbers + part.dimensions]
            array = part.write(own, indices[..., choices : choices + len(part.classes)])
            written.append(array.reshape(*own.shape[:-1], math.prod(part.action.shape)).double())
            numbers, choices = numbers + part.dimensions, choices + len(part.classes)
        return torch.cat(written, -1)
