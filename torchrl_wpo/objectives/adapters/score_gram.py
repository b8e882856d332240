"""The inner products of the rows' scores ``∇θ log π``, without forming those scores."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from torchrl_wpo.geometry.shapes import Tensors, align, dot, pack

# The scores of the weights outside linear layers are formed, at a pass for each weight.
_MOST_OTHER_WEIGHTS = 128


class _LinearCalls(TorchFunctionMode):
    """Records the input, the output and the weights of each linear layer that runs."""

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
def score_gram(
    network: Callable[[], Tensors], weights: Tensors, scores: Tensors, shape: torch.Size
) -> Tensor | None:
    """Return ``SSᵀ``, where each row of ``S`` is one state's score over the ``weights``.

    A linear layer with inputs ``X`` and output scores ``D`` adds ``(XXᵀ) ∘ (DDᵀ)``. That holds only
    if the layer reads one row for each state, and no other state depends on that row. The caller
    must check the result. It is ``None`` if too many weights lie elsewhere.

    Args:
        network: gives the policy's parameters φ.
        weights: those that the step moves.
        scores: ``∇φ log π`` in each state.
        shape: that of the states.
    """
    with _LinearCalls() as recorder:
        params = network()
    others, layers = {id(weight): weight for weight in weights}, []
    for output, rows, weight, bias in recorder.calls:
        if rows.shape[:-1] == shape and others.pop(id(weight), None) is not None:
            has_bias = others.pop(id(bias), None) is not None
            layers.append((output, rows.detach().reshape(shape.numel(), -1), has_bias))
    count = sum(weight.numel() for weight in others.values())
    if not layers or count > _MOST_OTHER_WEIGHTS:
        return None

    factors = params[0].new_ones(shape, requires_grad=True)
    summed = dot(params, [score * align(factors, score) for score in scores])
    outputs = [output for output, _, _ in layers]
    pulled = torch.autograd.grad(summed, outputs, retain_graph=True, materialize_grads=True)
    gram = factors.new_zeros(shape.numel(), shape.numel())
    for back, (_, rows, has_bias) in zip(pulled, layers, strict=True):
        back = back.detach().reshape(len(rows), -1)
        gram.addcmul_(back @ back.mT, (rows @ rows.mT).add_(int(has_bias)))
    if count:  # Sᵀ·factors is linear in the factors, so its Jacobian in them is Sᵀ
        rest = list(others.values())
        pulled = torch.autograd.grad(summed, rest, create_graph=True, materialize_grads=True)
        basis = torch.eye(count).to(gram)
        (columns,) = torch.autograd.grad(
            pack(pulled, 0), factors, basis, is_grads_batched=True, allow_unused=True
        )
        if columns is not None:
            gram.addmm_(columns.flatten(1).mT, columns.flatten(1))
    return gram
