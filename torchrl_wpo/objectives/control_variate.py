"""The score-aligned control variate (equation 10 of *Foundations*)."""

from typing import Any

import torch
from torch import Tensor, nn

from torchrl_wpo._torch import ranks
from torchrl_wpo.geometry.shapes import align


class ScoreControlVariate(nn.Module):
    """Subtracts ``c · score`` from each sample, with ``c = Cov(score, sample) / Var(score)``.

    The score has mean zero, so the estimate stays unbiased provided that ``c`` does not depend on
    the sample that it corrects. Each sample's ``c`` is therefore fitted on the other samples of its
    state. So few give a noisy fit, and it is shrunk towards the ``c`` of all states, which comes
    from running moments of earlier calls. Those update in training mode only. Each coordinate has
    its own ``c``.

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

    def forward(
        self, samples: Tensor, scores: Tensor, weight: Tensor, shrinkage: float | None
    ) -> Tensor:
        """Correct ``samples``, ``[n, *states, P]``, which are independent within each state.

        ``weight``, ``[*states]``, sums to 1. The running moments count as ``shrinkage`` samples.
        With ``None``, they alone give ``c``.
        """
        if self.moments.shape[1] != samples.shape[-1]:
            self.moments = samples.new_zeros(2, samples.shape[-1])
        covariance, variance = self.moments.unbind()
        is_known = variance > 0
        if shrinkage is not None and len(samples) > 2:
            covariance = shrinkage * covariance + _scatter_of_the_others(samples, scores)
            variance = shrinkage * variance + _scatter_of_the_others(scores, scores)
        corrected = samples - torch.where(is_known, covariance / variance, 0.0) * scores
        if self.training:
            products = torch.stack([samples * scores, scores.square()], -2).mean(0)
            weight = align(weight, products)
            products = torch.where(weight > 0, weight * products, 0.0)
            moments = ranks.total(products.reshape(-1, *self.moments.shape).sum(0))
            moments = moments.to(self.moments.dtype)
            # One bad batch, which the caller may skip, must not poison every later one.
            moments = torch.where(moments.isfinite().all(0), moments, self.moments)
            self.moments.copy_(self.moments.lerp(moments, 1 - self.decay).where(is_known, moments))
        return corrected


def _scatter_of_the_others(x: Tensor, y: Tensor) -> Tensor:
    """Return ``Σⱼ (xⱼ − x̄)(yⱼ − ȳ)`` for each sample, with sums and means over the others."""
    products = (x - x.mean(0)) * (y - y.mean(0))
    return products.sum(0) - products * (len(x) / (len(x) - 1))


def _fit_saved_moments(module: Any, state_dict: dict[str, Any], prefix: str, *_: Any) -> None:
    saved = state_dict.get(prefix + "moments")
    if saved is not None and saved.shape != module.moments.shape:
        module.moments = torch.zeros_like(saved, device=module.moments.device)
