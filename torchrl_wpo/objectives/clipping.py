"""``NPGLoss``'s clipping range, which can be scheduled as ``ClipPPOLoss``'s is."""

import math
import warnings
from typing import Any

import torch
from torch import Tensor

from torchrl_wpo._torch.autodiff import may_read

AUTO_CLIP = 0.2
# PPO's clipping holds the KL divergence from the policy that acted to well below this.
_FAR_KL = 0.2


def clip_range(value: Any) -> Tensor:
    """Return a ``clip_epsilon`` as a tensor of one number or two. ``None`` becomes infinity."""
    if isinstance(value, str) and value != "auto":
        raise ValueError(f"clip_epsilon must be 'auto', None or a number, got {value!r}.")
    number = AUTO_CLIP if isinstance(value, str) else math.inf if value is None else value
    clip = torch.as_tensor(number, dtype=torch.float32).clone()
    if clip.shape not in ((), (2,)):
        raise ValueError(f"clip_epsilon must be one number, or one for each side, got {value!r}.")
    return clip


class Clipping:
    """Holds ``clip_epsilon``: a buffer of one number or two, which is infinite if nothing clips.

    Attributes:
        auto_clip: the value of that buffer for as long as the user has chosen none, else NaN.
    """

    clip_epsilon: Tensor
    auto_clip: Tensor
    max_kl: float | None
    _called = _warned = False

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "clip_epsilon":
            clip = clip_range(value).to(self.clip_epsilon)
            self.auto_clip.fill_(float(clip) if isinstance(value, str) else math.nan)
            same_shape = clip.shape == self.clip_epsilon.shape
            value = self.clip_epsilon.copy_(clip) if same_shape else clip
        super().__setattr__(name, value)

    def chosen_clip(self) -> Tensor:
        """Return the range that the user chose, which is infinite where it is still automatic."""
        return torch.where(self.clip_epsilon == self.auto_clip, math.inf, self.clip_epsilon)

    @property
    def clip_epsilon_low(self) -> Tensor:
        """The lower side of the range. While one number holds both sides, it is that number."""
        return self.clip_epsilon.view(-1)[0]

    @clip_epsilon_low.setter
    def clip_epsilon_low(self, value: float) -> None:
        self.clip_epsilon = (value, self.clip_epsilon_high)  # type: ignore[assignment]

    @property
    def clip_epsilon_high(self) -> Tensor:
        """The upper side of the range."""
        return self.clip_epsilon.view(-1)[-1]

    @clip_epsilon_high.setter
    def clip_epsilon_high(self, value: float) -> None:
        self.clip_epsilon = (self.clip_epsilon_low, value)  # type: ignore[assignment]

    def _warn_if_far(self, kl: Tensor, clip: Tensor) -> None:
        """Warn of a batch from a far policy, if it is the first one or if nothing clips it."""
        if self._warned or not may_read(kl):
            return
        is_first, self._called = not self._called, True
        is_far = kl > max(_FAR_KL, 4 * (self.max_kl or 0))
        if is_far and (is_first or (clip == math.inf).all()):
            self._warned = True
            warnings.warn(
                f"The policy is a KL divergence of {float(kl):.2g} from the one that collected "
                "this batch. max_kl bounds one step, and not their sum, so several steps on a "
                "batch need a range such as clip_epsilon=0.2. If the batch is fresh, collect it "
                "with dropout and batch normalisation in evaluation mode.",
                stacklevel=2,
            )
