"""The Fisher matrix over a network's weights, without forming it."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torchrl_wpo.geometry.conjugate_gradient import conjugate_gradient
from torchrl_wpo.geometry.shapes import Tensors, align, pack, unpack


class WeightSpace:
    """``F = Jᵀ Fφ J``, averaged over states, where ``J = ∂φ/∂θ``.

    It is positive semi-definite because each state's ``Fφ`` is. Vectors are flat.

    Args:
        network: maps the weights θ to the distribution's parameters φ, each ``[*states, ...]``.
        weights: θ.
        fisher_product: applies each state's ``Fφ`` to tensors shaped like φ.
        state_weight: ``[*states]``, summing to 1.
    """

    def __init__(
        self,
        network: Callable[[Tensors], Tensors],
        weights: Tensors,
        fisher_product: Callable[[Tensors], Tensors],
        state_weight: Tensor,
    ) -> None:
        self._weights = weights
        self._fisher_product = fisher_product
        self._state_weight = state_weight
        self._params, self._vjp = torch.func.vjp(network, weights)[:2]
        self._jvp: Any = None

    def pull(self, vectors: Tensors) -> Tensor:
        """The mean over states of ``Jᵀx``, for ``x`` shaped like φ."""
        weighted = tuple(x * align(self._state_weight, x) for x in vectors)
        if self._jvp is not None:
            return pack(self._vjp(weighted)[0], 0)
        # The VJP is linear, so its own VJP, at any point, is the JVP. Unlike torch.func.jvp, this
        # runs the network once for the whole solve, and needs no forward-mode rule from any layer.
        pulled, self._jvp = torch.func.vjp(self._vjp, weighted)[:2]
        return pack(pulled[0], 0)

    def _push(self, vector: Tensor) -> Tensors:
        """``Jx`` in each state."""
        if self._jvp is None:
            self.pull(tuple(torch.zeros_like(param) for param in self._params))
        return self._jvp((unpack(vector, self._weights, 0),))[0]

    def product(self, vector: Tensor) -> Tensor:
        """``F x``."""
        return self.pull(self._fisher_product(self._push(vector)))

    def curvature(self, vector: Tensor) -> Tensor:
        """``xᵀF x``, at half the cost of a product."""
        tangent, ndim = self._push(vector), self._state_weight.ndim
        terms = pack(tangent, ndim) * pack(self._fisher_product(tangent), ndim)
        return (self._state_weight * terms.sum(-1)).sum()

    def solve(self, gradient: Tensor, damping: float, iterations: int) -> Tensor:
        """``(F + damping·I)⁻¹ g``, by conjugate gradients."""
        return conjugate_gradient(lambda x: self.product(x) + damping * x, gradient, iterations)


def size_to_kl(direction: Tensor, quadratic: Callable[[Tensor], Tensor], max_kl: float) -> Tensor:
    """Scale ``direction`` so that ``½ quadratic(x) = max_kl``. A zero direction stays zero."""
    unit = direction / direction.abs().max().clamp_min(torch.finfo(direction.dtype).tiny)
    curvature = quadratic(unit)
    return unit * torch.where(curvature > 0, (2 * max_kl / curvature).sqrt(), 0.0)
