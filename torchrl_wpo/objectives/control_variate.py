"""The score-aligned control variate."""

from typing import Any

import torch
from torch import Tensor, nn

from torchrl_wpo._torch import ranks
from torchrl_wpo.geometry.shapes import align


class ScoreControlVariate(nn.Module):
    """Subtracts ``c · score`` from each sample, with ``c = Cov(score, sample) / Var(score)``.

    The score has mean zero, so the estimate stays unbiased provided that ``c`` does not depend
    on the samples it corrects. It therefore comes from running moments of earlier calls, which
    update in training mode only. There is one ``c`` for each coordinate, pooled over states.

    Args:
        decay: the share of the running moments that each call keeps.
    """

    moments: Tensor

    def __init__(self, decay: float = 0.99) -> None:
        super().__init__()
        self.decay = decay
        # The number of coordinates is unknown until the first call, or until a state is loaded.
        self.register_buffer("moments", torch.zeros(2, 0))
        self.register_load_state_dict_pre_hook(_fit_saved_moments)

    def forward(self, samples: Tensor, scores: Tensor, weight: Tensor) -> Tensor:
        """Correct ``samples``, ``[n, *states, P]``. ``weight``, ``[*states]``, sums to 1."""
        if self.moments.shape[1] == 0:
            self.moments = samples.new_zeros(2, samples.shape[-1])
        covariance, variance = self.moments.unbind()
        corrected = samples - torch.where(variance > 0, covariance / variance, 0.0) * scores
        if self.training:
            products = torch.stack([samples * scores, scores.square()], -2).mean(0)
            weight = align(weight, products)
            products = torch.where(weight > 0, weight * products, 0.0)
            moments = ranks.total(products.reshape(-1, *self.moments.shape).sum(0))
            moments = moments.to(self.moments.dtype)
            # One bad batch, which the caller may skip, must not poison every later one.
            moments = torch.where(moments.isfinite().all(0), moments, self.moments)
            self.moments.lerp_(moments, 1 - self.decay)
        return corrected


def _fit_saved_moments(module: Any, state_dict: dict[str, Any], prefix: str, *_: Any) -> None:
    saved = state_dict.get(prefix + "moments")
    if saved is not None and saved.shape != module.moments.shape:
        module.moments = torch.zeros_like(saved, device=module.moments.device)
