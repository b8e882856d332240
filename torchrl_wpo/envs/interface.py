"""Between an environment's specs and the learner's flat observations and unit actions."""

from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor, nn
from torch.nn import functional as F
from torchrl.data import Binary, Categorical, MultiCategorical, MultiOneHot, NonTensor, OneHot

from torchrl_wpo._errors import RunError


class ObservationReader(nn.Module):
    """Joins an environment's observations into one float32 vector. Indices become one-hots.

    Attributes:
        keys: the observations, in the order that ``forward`` takes them.
        size: the length of the vector.
        discrete: whether every observation is.
    """

    def __init__(self, env: Any) -> None:
        super().__init__()
        specs = dict(env.observation_spec_unbatched.items(True, True))
        self.keys = sorted((k for k, s in specs.items() if not isinstance(s, NonTensor)), key=str)
        if not self.keys:
            raise RunError("The environment has no numeric observation.")
        self._ndims = [len(specs[key].shape) for key in self.keys]
        self._classes = [_classes(specs[key]) for key in self.keys]
        sizes = [specs[key].shape.numel() for key in self.keys]
        self.size = sum(size * (n or 1) for size, n in zip(sizes, self._classes, strict=True))
        self.discrete = all(isinstance(specs[key], Categorical | OneHot) for key in self.keys)

    def forward(self, *observations: Tensor) -> Tensor:
        parts = []
        for value, ndim, classes in zip(observations, self._ndims, self._classes, strict=True):
            value = value.unsqueeze(-1).flatten(value.ndim - ndim)
            parts.append(
                (F.one_hot(value.long(), classes).flatten(-2) if classes else value).float()
            )
        return torch.cat(parts, -1) if len(parts) > 1 else parts[0]

    def read(self, tensordict: TensorDictBase) -> Tensor:
        return self(*(tensordict.get(key) for key in self.keys))


def _classes(spec: Any) -> int:
    """The number of values that an index takes, or 0 for any other spec."""
    if isinstance(spec, MultiCategorical):
        return int(spec.nvec.max())
    return spec.n if isinstance(spec, Categorical) and not isinstance(spec, Binary) else 0


class ActionWriter(nn.Module):
    """Turns an index, or a vector in ``[-1, 1]``, into the environment's action.

    Unbounded dimensions keep their units. Bounded ones are clipped.

    Attributes:
        key: the action's key.
        size: the number of choices, or of continuous dimensions.
        discrete: whether the action is a choice.
        bounded: whether every continuous dimension has both bounds.
    """

    low: Tensor
    high: Tensor
    centre: Tensor
    radius: Tensor

    def __init__(self, env: Any) -> None:
        super().__init__()
        if len(env.action_keys) != 1:
            raise RunError(f"Composite actions are not supported: join {env.action_keys} into one.")
        self.key = env.action_key
        spec = env.full_action_spec_unbatched[self.key]
        self._shape, self._dtype = spec.shape, spec.dtype
        self._one_hot = isinstance(spec, OneHot)
        self.discrete = isinstance(spec, Categorical | OneHot)
        single = spec.shape[:-1].numel() == 1 if self._one_hot else spec.shape.numel() == 1
        several = isinstance(spec, Binary | MultiCategorical | MultiOneHot) or not single
        if several if self.discrete else not spec.dtype.is_floating_point:
            raise RunError(
                f"{type(spec).__name__} actions are not supported: use a Box or one Discrete."
            )
        self.size = spec.n if self.discrete else spec.shape.numel()
        self.bounded = False
        if not self.discrete:
            low, high = (
                x.expand(spec.shape).flatten().double().cpu()
                for x in (spec.space.low, spec.space.high)
            )
            finite = high - low < torch.finfo(torch.float32).max  # TorchRL's ∞ is the largest float
            self.bounded = bool(finite.all())
            bounds = {
                "low": low,
                "high": high,
                "centre": torch.where(finite, (high + low) / 2, 0.0),
                "radius": torch.where(finite, (high - low) / 2, 1.0),
            }
            for name, value in bounds.items():
                self.register_buffer(name, value.to(spec.dtype))

    def start_at_zero(self) -> None:
        """Take vectors in ``[0, 1]``."""
        self.centre, self.radius = self.low.clone(), 2 * self.radius

    def forward(self, action: Tensor) -> Tensor:
        if self.discrete:
            batch = action.shape
            action = F.one_hot(action, self.size) if self._one_hot else action
        else:
            batch = action.shape[:-1]
            action = (self.centre + self.radius * action).clamp(self.low, self.high)
        return action.reshape(batch + self._shape).to(self._dtype)
