"""Backtracking along a step of the weights."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from torchrl_wpo._torch import ranks
from torchrl_wpo._torch.autodiff import gradient_of
from torchrl_wpo.geometry.shapes import dot

SUFFICIENT_GAIN = 1e-4


def armijo_search(
    objective: Callable[[], Tensor],
    weights: Sequence[Tensor],
    step: Sequence[Tensor],
    *,
    shrink: float,
    trials: int,
) -> float:
    """Move ``weights`` by the largest tried fraction of ``step`` that raises ``objective``.

    A fraction ``t`` passes if it gains at least ``1e-4 · t · slope``. The slope is measured,
    because a projected step need not point uphill. If it does not, or if every trial fails or
    is not finite, the weights are left bit for bit as they were.

    Args:
        objective: a deterministic scalar function of the current values of ``weights``.
        weights: changed in place.
        step: one tensor for each weight.
        shrink: the ratio of each fraction to the one before. The first is 1.
        trials: the number of fractions to try.

    Returns:
        The fraction taken, or 0.
    """
    with torch.enable_grad():
        start = objective()
        gradient = gradient_of(start, weights)
    slope = float(ranks.total(dot(gradient, step)))
    start = start.detach()
    if not slope > 0:
        return 0.0
    with torch.no_grad():
        origin = [weight.clone() for weight in weights]
        for trial in range(trials):
            fraction = shrink**trial
            for weight, old, change in zip(weights, origin, step, strict=True):
                weight.copy_(old + fraction * change)
            gain = objective() - start
            if gain.isfinite() and gain >= SUFFICIENT_GAIN * fraction * slope:
                return fraction
        for weight, old in zip(weights, origin, strict=True):
            weight.copy_(old)
    return 0.0
