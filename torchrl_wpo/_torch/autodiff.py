"""Derivatives by ``torch.func`` where they must compile, and by plain autograd elsewhere.

``torch.func`` compiles as one graph. It fails on operations that have no rule for it, on code that
reads a tensor's memory, and under saved-tensor hooks such as ``save_on_cpu``.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
from tensordict import TensorDictBase
from torch import Tensor, nn
from torch.autograd.function import BackwardCFunction
from torchrl.modules import set_recurrent_mode

from torchrl_wpo import _private
from torchrl_wpo._torch.contexts import bound

T = TypeVar("T")
Tensors = tuple[Tensor, ...]


def may_read(tensor: Tensor) -> bool:
    """Return whether Python may branch on ``tensor``. A compiled or captured graph cannot."""
    if torch.compiler.is_compiling():
        return False
    return not (tensor.is_cuda and torch.cuda.is_current_stream_capturing())


def gradient(
    function: Callable[[Tensors], tuple[Tensor, T]], inputs: Tensors, *, nested: bool = False
) -> tuple[Tensors, T]:
    """Return the gradient of ``function``'s first result, a scalar, and its second result.

    Args:
        function: it must depend on nothing else that requires a gradient, unless ``nested``.
        inputs: where to evaluate it.
        nested: this gradient is differentiated again, by an enclosing call.
    """
    if torch.compiler.is_compiling() or _private.is_in_transform():
        # Inside a try block, a break in the graph makes the compiler leave this frame to Python.
        # Outside one, it would resume within torch.func, and crash.
        try:
            return torch.func.grad(function, has_aux=True)(inputs)
        except NotImplementedError:
            pass
    return _by_autograd(function, inputs, nested)


@torch.compiler.disable
@torch.enable_grad()
def _by_autograd(function: Any, inputs: Tensors, nested: bool) -> tuple[Tensors, Any]:
    leaves = tuple(x.detach().requires_grad_() for x in inputs)
    value, extra = function(leaves)
    if nested:
        return torch.autograd.grad(value, leaves, create_graph=True, materialize_grads=True), extra
    if value.requires_grad:
        value.backward()  # autograd.grad would skip a missing second derivative in silence
    return dense([leaf.grad for leaf in leaves], leaves), extra


class Graph:
    """What autograd's graph holds behind some tensors.

    Attributes:
        leaves: the tensors that receive their gradient.
        has_python: whether part of the backward pass is a custom ``autograd.Function``.
        is_reentrant: whether it holds a checkpoint with ``use_reentrant=True``. Such a checkpoint
            hides the leaves within it, and works with a plain ``backward()`` alone.
    """

    def __init__(self, outputs: Sequence[Tensor]) -> None:
        self.leaves = [x for x in outputs if x.requires_grad and x.is_leaf]
        self.has_python = self.is_reentrant = False
        waiting: list[Any] = [x.grad_fn for x in outputs]
        seen: set[Any] = {None}
        while waiting:
            node = waiting.pop()
            if node in seen:
                continue
            seen.add(node)
            if isinstance(node, BackwardCFunction):
                self.has_python = True
                is_checkpoint = type(node).__name__ == "CheckpointFunctionBackward"
                self.is_reentrant |= getattr(node, "is_reentrant", is_checkpoint)
            elif hasattr(node, "variable"):
                self.leaves.append(node.variable)
            waiting.extend(parent for parent, _ in node.next_functions)


@contextmanager
def gradients_set_aside(leaves: Sequence[Tensor]) -> Iterator[None]:
    """Within it, ``leaves`` start with no ``grad``. Afterwards they have their old one."""
    saved = [leaf.grad for leaf in leaves]
    for leaf in leaves:
        leaf.grad = None
    try:
        yield
    finally:
        for leaf, grad in zip(leaves, saved, strict=True):
            leaf.grad = grad


def pull_back(outputs: Tensors, vectors: Tensors, leaves: Sequence[Tensor]) -> Tensors:
    """Return the vector-Jacobian product on a graph that exists already. The graph is kept."""
    live = [(x, vector) for x, vector in zip(outputs, vectors, strict=True) if x.requires_grad]
    outputs, vectors = tuple(x for x, _ in live), tuple(vector for _, vector in live)
    found: Sequence[Tensor | None] = [None] * len(leaves)
    graph = Graph(outputs)
    if graph.is_reentrant:
        with gradients_set_aside([*leaves, *graph.leaves]):
            torch.autograd.backward(outputs, vectors, retain_graph=True)
            found = [leaf.grad for leaf in leaves]
    elif live and leaves:
        found = torch.autograd.grad(outputs, leaves, vectors, retain_graph=True, allow_unused=True)
    return dense(found, leaves)


def gradient_of(value: Tensor, leaves: Sequence[Tensor]) -> Tensors:
    """Return the gradient of a scalar, on a graph that exists already. The graph is kept."""
    return pull_back((value,), (torch.ones_like(value),), leaves)


def dense(gradients: Sequence[Tensor | None], leaves: Sequence[Tensor]) -> Tensors:
    """Return the gradients as dense tensors, with zeros for each leaf that was not reached."""
    pairs = zip(gradients, leaves, strict=True)
    return tuple(torch.zeros_like(leaf) if x is None else x.to_dense() for x, leaf in pairs)


@torch.compiler.disable
def with_backward_inside(
    run: Callable[..., Tensor], network: nn.Module, inputs: TensorDictBase, params: TensorDictBase
) -> Tensor:
    """Return ``run(inputs, params)``, in whose backward pass ``network`` holds ``params`` too.

    A checkpointed layer runs again in that pass, and would otherwise read other weights.
    """
    sources, leaves = [], []

    def cut(tensor: Tensor) -> Tensor:
        if not tensor.requires_grad:
            return tensor
        sources.append(tensor)
        leaves.append(tensor.detach().requires_grad_())
        return leaves[-1]

    own = params.apply(cut)
    return _BoundInBackward.apply((run(inputs.apply(cut), own), leaves, network, own), *sources)


class _BoundInBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inner: Any, *sources: Tensor) -> Tensor:
        ctx.inner, output = inner, inner[0]
        ctx.is_reentrant = Graph([output]).is_reentrant
        return output.detach().clone()

    @staticmethod
    def backward(ctx: Any, *vectors: Tensor) -> Any:
        output, leaves, network, params = ctx.inner
        with bound(network, params), set_recurrent_mode(True):
            return None, *pull_back((output,), vectors, leaves)
