"""A metric over a network's weights, without forming its matrix."""

from collections.abc import Callable

import torch
from torch import Tensor

from torchrl_wpo.geometry.conjugate_gradient import conjugate_gradient
from torchrl_wpo.geometry.jacobians import Jacobian
from torchrl_wpo.geometry.shapes import Tensors, align, at_least_float32, dot, pack, unpack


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

    def _only_counted(self, vectors: Tensors) -> Tensors:
        if self._counted is None:
            return vectors
        return tuple(torch.where(align(self._counted, x), x, 0.0) for x in vectors)

    def _weigh(self, vectors: Tensors) -> Tensors:
        return self._only_counted(tuple(x * align(self._shares, x) for x in vectors))

    def pull(self, vectors: Tensors) -> Tensor:
        """The mean over states of ``Jᵀx``, for ``x`` shaped like φ."""
        return at_least_float32(pack(self._jacobian.pull(self._weigh(vectors)), 0))

    def _push(self, vector: Tensor) -> Tensors:
        """``Jx`` in each state."""
        return self._jacobian.push(unpack(vector, self._weights, 0))

    def product(self, vector: Tensor) -> Tensor:
        """``F x``."""
        return self.pull(self._metric(self._push(vector)))

    def curvature(self, vector: Tensor) -> Tensor:
        """``xᵀF x``, at half the cost of a product."""
        tangent = self._only_counted(self._push(vector))
        return dot(tangent, self._weigh(self._metric(tangent)))

    def solve(self, gradient: Tensor, damping: float, iterations: int) -> Tensor:
        """``(F + damping·I)⁻¹ g``, by conjugate gradients."""
        return conjugate_gradient(lambda x: self.product(x) + damping * x, gradient, iterations)


def size_to_kl(direction: Tensor, quadratic: Callable[[Tensor], Tensor], max_kl: float) -> Tensor:
    """Scale ``direction`` so that ``½ quadratic(x) = max_kl``. A zero direction stays zero."""
    unit = direction / direction.abs().max().clamp_min(torch.finfo(direction.dtype).tiny)
    curvature = quadratic(unit)
    return unit * torch.where(curvature > 0, (2 * max_kl / curvature).sqrt(), 0.0)
