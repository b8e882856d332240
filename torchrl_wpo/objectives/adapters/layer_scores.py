"""The rows' scores ``∇θ log π``, held as the factors that linear layers give them."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from torchrl_wpo.geometry.shapes import Tensors, align, dot, pack

# The scores of the weights outside linear layers are formed, at a pass for each weight.
_MOST_OTHER_WEIGHTS = 128


class Block(NamedTuple):
    """Some weights, whose score in each row is the outer product of ``outputs`` and ``inputs``.

    Attributes:
        places: those weights' indices. A layer's bias follows its matrix.
        inputs: a layer's, with a 1 appended for its bias. Weights outside layers have none.
        outputs: the score's gradient in the layer's output, or else the scores themselves.
    """

    places: list[int]
    inputs: Tensor | None
    outputs: Tensor


class _LinearCalls(TorchFunctionMode):
    """Records the output, the input and the weights of each linear layer that runs."""

    def __init__(self) -> None:
        super().__init__()
        self.calls: list[tuple[Tensor, ...]] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        output = func(*args, **kwargs or {})
        if func is not functional.linear or len(args) != 3:
            return output
        self.calls.append((output, *args))
        return output.clone()  # an activation may overwrite it


@torch.enable_grad()
def layer_scores(
    network: Callable[[], Tensors], weights: Tensors, scores: Tensors, shape: torch.Size
) -> list[Block]:
    """Return a block for each linear layer, and one for the other weights if those are few.

    A layer's block is its true score only if it reads one row for each state, once, and no other
    state depends on that row.

    Args:
        network: gives the policy's parameters φ.
        weights: those that the step moves.
        scores: ``∇φ log π`` in each state.
        shape: that of the states.
    """
    with _LinearCalls() as recorder:
        params = network()
    others, layers = {id(weight): place for place, weight in enumerate(weights)}, []
    for output, rows, weight, bias in recorder.calls:
        if rows.shape[:-1] == shape and id(weight) in others:
            places = [others.pop(id(x)) for x in (weight, bias) if id(x) in others]
            rows = rows.detach().reshape(shape.numel(), -1)
            layers.append((output, places, functional.pad(rows, (0, len(places) - 1), value=1)))
    if not layers:
        return []
    factors = params[0].new_ones(shape, requires_grad=True)
    summed = dot(params, [score * align(factors, score) for score in scores])
    outputs = [output for output, _, _ in layers]
    pulled = torch.autograd.grad(summed, outputs, retain_graph=True, materialize_grads=True)
    blocks = [
        Block(places, rows, back.detach().reshape(len(rows), -1))
        for back, (_, places, rows) in zip(pulled, layers, strict=True)
    ]
    rest = [weights[place] for place in others.values()]
    if 0 < (count := sum(weight.numel() for weight in rest)) <= _MOST_OTHER_WEIGHTS:
        # Sᵀ·factors is linear in the factors, so its Jacobian in them is Sᵀ.
        pulled = torch.autograd.grad(summed, rest, create_graph=True, materialize_grads=True)
        basis = torch.eye(count).to(factors)
        (columns,) = torch.autograd.grad(
            pack(pulled, 0), factors, basis, is_grads_batched=True, allow_unused=True
        )
        columns = basis.new_zeros(count, shape.numel()) if columns is None else columns
        blocks.append(Block(list(others.values()), None, columns.reshape(count, -1).mT))
    return blocks
