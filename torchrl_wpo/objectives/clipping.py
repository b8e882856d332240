"""``NPGLoss``'s clipping range, which is optional and can be scheduled as ``ClipPPOLoss``'s is."""

import math
import warnings
from typing import Any

import torch
from torch import Tensor

from torchrl_wpo.geometry.autodiff import may_read

# PPO's clipping holds the KL divergence from the policy that acted to well below this.
_FAR_KL = 0.2


def clip_range(value: Any) -> Tensor:
    clip = torch.as_tensor(math.inf if value is None else value, dtype=torch.float32).clone()
    if clip.shape not in ((), (2,)):
        raise ValueError(f"clip_epsilon must be one number, or one for each side, got {value!r}.")
    return clip


class Clipping:
    """Holds ``clip_epsilon``: a buffer of one number or two, which is infinite if nothing clips."""

    clip_epsilon: Tensor
    max_kl: float | None
    _called = _warned = False

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "clip_epsilon":
            clip = clip_range(value).to(self.clip_epsilon)
            same_shape = clip.shape == self.clip_epsilon.shape
            value = self.clip_epsilon.copy_(clip) if same_shape else clip
        super().__setattr__(name, value)

    def _clip_sides(self) -> Tensor:
        if self.clip_epsilon.ndim == 0:
            self.clip_epsilon = self.clip_epsilon.repeat(2)
        return self.clip_epsilon

    @property
    def clip_epsilon_low(self) -> Tensor:
        """The lower side of the clipping range, as ``ClipPPOLoss`` names it."""
        return self._clip_sides()[0]

    @clip_epsilon_low.setter
    def clip_epsilon_low(self, value: float) -> None:
        self._clip_sides()[0] = value

    @property
    def clip_epsilon_high(self) -> Tensor:
        """The upper side."""
        return self._clip_sides()[1]

    @clip_epsilon_high.setter
    def clip_epsilon_high(self, value: float) -> None:
        self._clip_sides()[1] = value

    def _warn_if_far(self, kl: Tensor) -> None:
        """Clipping makes a far batch harmless, but the first batch should never be far."""
        if self._warned or not may_read(kl):
            return
        is_first, self._called = not self._called, True
        is_far = kl > max(_FAR_KL, 4 * (self.max_kl or 0))
        if is_far and (is_first or (self.clip_epsilon == math.inf).all()):
            self._warned = True
            warnings.warn(
                f"The policy is a KL divergence of {float(kl):.2g} from the one that collected "
                "this batch. NPGLoss bounds one step, and not their sum. To take several steps on "
                "a batch, as a PPO loop does, pass clip_epsilon=0.2. Or take one step on the whole "
                "batch, with torchrl_wpo.trainers.LineSearchStepper. If the batch is fresh, "
                "collect it with dropout and batch normalisation in evaluation mode.",
                stacklevel=2,
            )
