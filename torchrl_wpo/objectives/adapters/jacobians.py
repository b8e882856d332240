"""Products with ``J = ∂φ/∂θ``, the Jacobian of a network's outputs in its weights.

Each class has ``pull``, which gives ``Jᵀx`` for ``x`` laid out like φ, and ``push``, which gives
``Jx`` for ``x`` laid out like the weights. They ask less and less of the network's layers. Each
raises if it cannot be right, so that :func:`with_any_jacobian` can go on to the next.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from torchrl_wpo import _private
from torchrl_wpo._torch.autodiff import Graph, dense, may_read, pull_back
from torchrl_wpo.geometry.shapes import Tensors, at_least_float32, dot, total
from torchrl_wpo.objectives.adapters.deterministic import DeterministicActor
from torchrl_wpo.objectives.adapters.fallbacks import UnfitError
from torchrl_wpo.objectives.adapters.tensor_modes import Substitute

Network = Callable[[], Tensors]
"""Gives φ from the present values of the weights."""
Solve = Callable[[Any, Tensors], Tensor]
"""Gives the flat step of some weights, from a class of Jacobian and those weights."""


def with_any_jacobian(
    actor: DeterministicActor, solve: Solve, params: Tensors | None = None
) -> tuple[Tensors, Tensor]:
    """Return the trainable weights, and their step by the first Jacobian that the layers allow.

    The choice is not remembered, since it depends on the contexts and the frozen layers of a call.
    Given the ``params`` φ, it first tries the graph that they already have.
    """
    if params is not None and (weights := actor.weights()) and not actor.is_chunked:
        graph = Graph(params)
        if not graph.has_python and set(map(id, graph.leaves)) == set(map(id, weights)):
            # If a layer has no second derivative there, a later method gives the cause.
            with suppress(RuntimeError), _private.without_gradient_hooks(weights):
                return weights, solve(lambda *_: GraphJacobian(params, weights), weights)
    methods = {
        "torch.func": FuncJacobian,
        "plain autograd": AutogradJacobian,
        "central differences": DifferenceJacobian,
    }
    if not actor.weights():  # only autograd's graph can show what else is trainable
        del methods["torch.func"]
    task, attempt = "The step over the actor's weights", partial(_attempt, actor, solve)
    return actor.reader.fallbacks.first_that_works(task, methods, False, attempt)


def _attempt(actor: DeterministicActor, solve: Solve, kind: Any) -> Any:
    if kind is not FuncJacobian:
        return _attempt_outside_func(actor, solve, kind)
    weights = actor.weights()
    if torch.compiler.is_compiling():  # it cannot trace every method under a tensor mode
        return weights, solve(partial(FuncJacobian, substitute=actor.substituted), weights)
    # A tensor from inside torch.func is of no use afterwards, and cannot be pickled.
    modules = list(actor.network.modules())
    if any(map(_private.has_forward_hooks, modules)):
        raise UnfitError("A hook may keep a tensor.")
    change = solve(FuncJacobian, weights)
    kept = (value for module in modules for value in vars(module).values())
    if any(type(value) is Tensor and _private.is_wrapped(value) for value in kept):
        raise UnfitError("A layer kept a tensor.")
    return weights, change


@torch.compiler.disable
def _attempt_outside_func(actor: DeterministicActor, solve: Solve, kind: Any) -> Any:
    """Solve for the actor's weights, and any others that φ depends on, such as an encoder's."""
    with _twice_differentiable(actor.network):
        weights, (_, first_chunk) = actor.weights(), actor.params_by_chunk(actor.batch.shape)[0]
        with torch.enable_grad():
            further = {id(leaf): leaf for leaf in Graph(first_chunk()).leaves}
        known = set(map(id, weights))
        if further.keys() - known:  # a leaf may also be data
            known.update(map(id, actor.batch.values(True, True)))
        weights += tuple(leaf for key, leaf in further.items() if key not in known)
        if not weights:
            return (), actor.like.new_zeros(0)
        with _private.without_gradient_hooks(weights):  # they may clip, or step an optimiser
            return weights, solve(kind, weights)


@contextmanager
def _twice_differentiable(network: nn.Module) -> Iterator[None]:
    """Within it, a network avoids the compiled and fused code that has no second derivative."""
    with ExitStack() as stack, sdpa_kernel(SDPBackend.MATH):
        stack.enter_context(torch.compiler.set_stance("force_eager"))
        if any(isinstance(module, nn.RNNBase) for module in network.modules()):
            libraries: tuple[Any, ...] = (torch.backends.cudnn, torch.backends.mkldnn)
            for library in libraries:
                stack.callback(setattr, library, "enabled", library.enabled)
                library.enabled = False
        yield


def jacobian_of(actor: DeterministicActor, shape: torch.Size, kind: Any, weights: Tensors) -> Any:
    """Return the Jacobian in ``weights`` of the actor's φ, whose states have ``shape``."""
    chunks = [(rows, partial(kind, run, weights)) for rows, run in actor.params_by_chunk(shape)]
    return chunks[0][1]() if len(chunks) == 1 else ChunkedJacobian(chunks)


class FuncJacobian:
    """The Jacobian by ``torch.func``, which compiles as one graph. Every layer needs a rule.

    ``substitute(old, new)`` makes the context in which the network reads other weights.
    """

    def __init__(self, network: Network, weights: Tensors, substitute: Any = Substitute) -> None:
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


class GraphJacobian:
    """The Jacobian of outputs that already have a graph of torch's own operations."""

    def __init__(self, outputs: Tensors, weights: Tensors) -> None:
        self._outputs, self._weights = outputs, weights
        self._first: tuple[Tensors, Tensors] | None = None

    @torch.enable_grad()
    def pull(self, vectors: Tensors) -> Tensors:
        """The first is recorded. It is linear, so its own VJP is the JVP."""
        leaves, is_first = tuple(x.detach().requires_grad_() for x in vectors), not self._first
        product = dot(self._outputs, leaves)
        pulled = torch.autograd.grad(
            product, self._weights, retain_graph=True, create_graph=is_first
        )
        self._first = self._first or (pulled, leaves)
        return tuple(x.detach() for x in pulled)

    def push(self, vectors: Tensors) -> Tensors:
        assert self._first is not None
        return torch.autograd.grad(*self._first, vectors, retain_graph=True, materialize_grads=True)


class _OnTheWeights:
    """Runs the network on its own weights, and pulls by plain autograd."""

    push: Callable[[Tensors], Tensors]

    def __init__(self, network: Network, weights: Tensors) -> None:
        self._network, self._weights = network, weights
        with torch.enable_grad():
            self._outputs = network()

    def pull(self, vectors: Tensors) -> Tensors:
        return pull_back(self._outputs, vectors, self._weights)

    def _verify(self, tolerance: float, *, each_weight: bool) -> None:
        """Check that ``⟨u, Jv⟩ = ⟨Jᵀu, v⟩`` for a random ``u``, and ``v`` along ``Jᵀu``."""
        if not may_read(self._outputs[0]):
            return
        noise = torch.Generator().manual_seed(0)
        # Huge outputs are the logits of masked actions, which no step moves.
        u = tuple(
            torch.randn(x.shape, generator=noise).to(x).where(x.abs() < 1e6, 0.0)
            for x in self._outputs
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
    """The Jacobian by plain autograd. Every layer needs a second derivative."""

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
    """The Jacobian with ``Jx`` by central differences. A first derivative is enough."""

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
    """The Jacobians of consecutive chunks of rows. Each is made when needed, and then dropped."""

    def __init__(self, chunks: Sequence[tuple[slice, Callable[[], Any]]]) -> None:
        self._chunks = chunks

    def pull(self, vectors: Tensors) -> Tensors:
        sums: Tensors = ()
        for rows, make in self._chunks:
            part = make().pull(tuple(x[rows] for x in vectors))
            sums = tuple(map(total, zip(sums, part, strict=True))) if sums else part
        return sums

    def push(self, vectors: Tensors) -> Tensors:
        parts = [make().push(vectors) for _, make in self._chunks]
        return tuple(torch.cat(pieces) for pieces in zip(*parts, strict=True))
