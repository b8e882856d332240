"""Products with ``J = ∂φ/∂θ``, the Jacobian of a network's outputs in its weights.

The classes ask less and less of the network's layers. Each raises if it cannot be right, so that
the caller can go on to the next.
"""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor

from torchrl_wpo._torch.autodiff import Graph, dense, may_read, pull_back
from torchrl_wpo._torch.fallbacks import UnfitError
from torchrl_wpo._torch.tensor_modes import Substitute
from torchrl_wpo.geometry.shapes import Tensors, at_least_float32, dot

Network = Callable[[], Tensors]
"""Gives φ from the present values of the weights."""


class Jacobian(Protocol):
    def pull(self, vectors: Tensors) -> Tensors:
        """``Jᵀx``, for ``x`` shaped like φ."""

    def push(self, vectors: Tensors) -> Tensors:
        """``Jx``, for ``x`` shaped like the weights."""


class FuncJacobian:
    """By ``torch.func``, which compiles as one graph. Every layer needs a rule for it.

    ``substitute(old, new)`` makes the context in which the network reads other weights.
    """

    def __init__(
        self, network: Network, weights: Tensors, substitute: Callable[..., Any] = Substitute
    ) -> None:
        def function(values: Tensors) -> Tensors:
            with substitute(weights, values):
                outputs = network()
            if not torch.compiler.is_compiling() and Graph(outputs).has_python:
                raise UnfitError("A custom backward pass may have no derivative of its own.")
            return outputs

        values = tuple(at_least_float32(weight.detach()) for weight in weights)
        with torch.enable_grad():
            self._outputs, self._vjp = torch.func.vjp(function, values)[:2]
        if any(output.requires_grad for output in self._outputs):
            raise UnfitError("The network read a weight that was not substituted.")
        self._jvp: Any = None

    def pull(self, vectors: Tensors) -> Tensors:
        if self._jvp is not None:
            return self._vjp(vectors)[0]
        # The VJP is linear, so its own VJP, at any point, is the JVP. Unlike torch.func.jvp, this
        # runs the network once for the whole solve, and needs no forward-mode rule from any layer.
        pulled, self._jvp = torch.func.vjp(self._vjp, vectors)[:2]
        return pulled[0]

    def push(self, vectors: Tensors) -> Tensors:
        if self._jvp is None:
            self.pull(tuple(torch.zeros_like(output) for output in self._outputs))
        return self._jvp((vectors,))[0]


class _OnTheWeights:
    """Runs the network on its own weights, and pulls by plain autograd."""

    def __init__(self, network: Network, weights: Tensors) -> None:
        self._network, self._weights = network, weights
        with torch.enable_grad():
            self._outputs = network()

    def pull(self, vectors: Tensors) -> Tensors:
        return pull_back(self._outputs, vectors, self._weights)

    def push(self, vectors: Tensors) -> Tensors:
        raise NotImplementedError

    def _verify(self, tolerance: float, *, each_weight: bool) -> None:
        """Check that ``⟨u, Jv⟩ = ⟨Jᵀu, v⟩`` for a random ``u``, and ``v`` along ``Jᵀu``."""
        if not may_read(self._outputs[0]):
            return
        noise = torch.Generator().manual_seed(0)
        # Huge outputs are the logits of masked actions, which no step moves.
        u = tuple(
            torch.randn(x.shape, generator=noise).to(x) * (x.abs() < 1e6) for x in self._outputs
        )
        v = pulled = tuple(at_least_float32(x) for x in self.pull(u))
        if each_weight:  # so that a fault behind a small gradient shows too
            floor = 1e-4 * dot(pulled, pulled).sqrt() + 1e-30
            v = tuple(x / (x.norm() + floor) for x in pulled)
        expected = dot(pulled, v)
        rounding = 8 * max(torch.finfo(weight.dtype).eps for weight in self._weights)
        if (dot(u, self.push(v)) - expected).abs() > (tolerance + rounding) * expected:
            raise UnfitError(
                "The natural step needs the actor's Jacobian, and no method gives it. A layer has "
                "no second derivative, and the actor's outputs do not change as its gradient says, "
                "as with a straight-through, clipped or half-precision layer. Freeze the weights "
                "before that layer, or write it with torch's own operations in float32."
            )


class AutogradJacobian(_OnTheWeights):
    """By plain autograd. Every layer needs a second derivative."""

    def __init__(self, network: Network, weights: Tensors) -> None:
        super().__init__(network, weights)
        self._vectors = tuple(torch.zeros_like(x, requires_grad=True) for x in self._outputs)
        with torch.enable_grad():
            product = dot(self._outputs, self._vectors)
            pulled = torch.autograd.grad(product, weights, create_graph=True, allow_unused=True)
            self._pulled = dense(pulled, weights)
        if Graph(self._outputs).has_python:  # autograd skips its missing derivative in silence
            self._verify(1e-4, each_weight=True)

    def push(self, vectors: Tensors) -> Tensors:
        return pull_back(self._pulled, vectors, self._vectors)


class DifferenceJacobian(_OnTheWeights):
    """``Jx`` by central differences. A first derivative is enough."""

    def __init__(self, network: Network, weights: Tensors) -> None:
        super().__init__(network, weights)
        self._verify(0.05, each_weight=False)

    @torch.no_grad()
    def _moved(self, vectors: Tensors, size: Tensor) -> Tensors:
        # Writing to .data leaves valid the graph that pull() goes on using.
        origin = [weight.clone() for weight in self._weights]
        try:
            for weight, vector in zip(self._weights, vectors, strict=True):
                weight.data.add_(size * vector)
            return tuple(output.clone() for output in self._network())
        finally:
            for weight, old in zip(self._weights, origin, strict=True):
                weight.data.copy_(old)

    def push(self, vectors: Tensors) -> Tensors:
        # This length balances rounding against curvature, and crosses few of ReLU's kinks.
        length = torch.finfo(self._outputs[0].dtype).eps ** (1 / 3) / 5
        size = length / dot(vectors, vectors).sqrt().clamp_min(1e-20)
        pairs = zip(self._moved(vectors, size), self._moved(vectors, -size), strict=True)
        return tuple(((after - before) / (2 * size)).nan_to_num(0) for after, before in pairs)


class ChunkedJacobian:
    """The Jacobians of consecutive chunks of states, of which one at a time is in memory.

    Args:
        chunks: the rows of each chunk, and a function that makes its Jacobian.
    """

    def __init__(self, chunks: Sequence[tuple[slice, Callable[[], Jacobian]]]) -> None:
        self._chunks = chunks

    def pull(self, vectors: Tensors) -> Tensors:
        total: Tensors = ()
        for rows, make in self._chunks:
            part = make().pull(tuple(x[rows] for x in vectors))
            total = tuple(x + y for x, y in zip(total, part, strict=True)) if total else part
        return total

    def push(self, vectors: Tensors) -> Tensors:
        parts = [make().push(vectors) for _, make in self._chunks]
        return tuple(torch.cat(pieces) for pieces in zip(*parts, strict=True))
