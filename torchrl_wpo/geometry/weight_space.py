"""A metric over a network's weights, without forming its matrix."""

from collections.abc import Callable

import torch
from torch import Tensor

from torchrl_wpo._torch import ranks
from torchrl_wpo.geometry.conjugate_gradient import damped_solve
from torchrl_wpo.geometry.jacobians import Jacobian
from torchrl_wpo.geometry.shapes import (
    Tensors,
    align,
    as_real,
    at_least_float32,
    pack,
    peak,
    unpack,
)


def unflatten(vector: Tensor, weights: Tensors) -> Tensors:
    """A flat real vector, as tensors that are shaped like ``weights``, which may be complex."""
    pairs = zip(unpack(vector, [as_real(weight) for weight in weights], 0), weights, strict=True)
    return tuple(torch.complex(*x.unbind(-1)) if w.is_complex() else x for x, w in pairs)


class WeightSpace:
    """``F = Jᵀ M J``, averaged over states, where ``J = ∂φ/∂θ`` and ``M`` is each state's metric.

    It is positive semi-definite because each ``M`` is. Vectors are flat.

    Args:
        jacobian: of the distribution's parameters φ, each ``[*states, ...]``, in the weights.
        weights: θ.
        metric: applies each state's ``M``, such as its Fisher matrix, to tensors shaped like φ.
        shares: the weight of each state, ``[*states]``, summing to 1.
        masked: some shares may be 0. What those states hold is ignored, even if it is not finite.
    """

    def __init__(
        self,
        jacobian: Jacobian,
        weights: Tensors,
        metric: Callable[[Tensors], Tensors],
        shares: Tensor,
        *,
        masked: bool = False,
    ) -> None:
        self._jacobian, self._weights, self._metric = jacobian, weights, metric
        self._shares = shares
        self._counted = shares > 0 if masked else None

    def pull(self, vectors: Tensors) -> Tensor:
        """The mean over states of ``Jᵀx``, for ``x`` shaped like φ."""
        vectors = tuple(x * align(self._shares, x) for x in vectors)
        if self._counted is not None:
            vectors = tuple(torch.where(align(self._counted, x), x, 0.0) for x in vectors)
        pulled = pack([as_real(x) for x in self._jacobian.pull(vectors)], 0)
        return ranks.total(at_least_float32(pulled))

    def product(self, vector: Tensor) -> Tensor:
        """``F x``."""
        return self.pull(self._metric(self._jacobian.push(unflatten(vector, self._weights))))

    def solve(self, gradient: Tensor, damping: float, iterations: int) -> tuple[Tensor, Tensor]:
        """``x = (F + damping·I)⁻¹ g``, by conjugate gradients, and ``F x``."""
        return damped_solve(self.product, gradient, damping, iterations)


def size_to_kl(direction: Tensor, product: Tensor, max_kl: float) -> Tensor:
    """Scale ``x`` so that ``½ xᵀF x = max_kl``, given ``x`` and ``F x``. Zero stays zero."""
    scale = peak(direction)
    unit = direction / scale
    curvature = unit @ (product / scale)
    return unit * torch.where(curvature > 0, (2 * max_kl / curvature).sqrt(), 0.0)
