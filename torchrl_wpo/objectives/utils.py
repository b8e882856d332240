"""Pieces that both losses use."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from tensordict import NestedKey, TensorDict, TensorDictBase
from torch import Tensor, nn

from torchrl_wpo.geometry.shapes import Tensors, pack


def require_keys(tensordict: TensorDictBase, keys: Iterable[NestedKey]) -> None:
    """Name the first of ``keys`` that the batch lacks."""
    for key in keys:
        if tensordict.get(key, None) is None:
            raise KeyError(
                f"The batch has no {key!r}. If it goes by another name, call loss.set_keys()."
            )


def require_shape(key: NestedKey, value: Tensor, shape: tuple[int, ...]) -> None:
    if value.shape != shape:
        raise ValueError(f"{key!r} has shape {tuple(value.shape)}, and needs {tuple(shape)}.")


def state_weight(loss: Any, tensordict: TensorDictBase, like: Tensor) -> Tensor:
    """Each state's share of the batch, after masks and priority weights. The shares sum to 1."""
    priority = loss._maybe_get_priority_weight(tensordict)
    weight = loss._reduce_loss(
        torch.ones_like(like), tensordict, reduction="none", weights=priority
    )
    return (weight / weight.sum().clamp_min(torch.finfo(like.dtype).tiny)).to(like.dtype)


def with_gradient_of(value: Tensor, surrogate: Tensor) -> Tensor:
    """A loss that reads as ``value`` in the logs, and has the gradient of ``surrogate``."""
    return value.detach() + (surrogate - surrogate.detach())


class Steady:
    """Within it, a network has no dropout, and its normalisation does not mix samples.

    Recurrent layers keep their mode, since cuDNN differentiates them in training mode only.
    """

    def __init__(self, network: nn.Module) -> None:
        self._modules = [
            m for m in network.modules() if m.training and not isinstance(m, nn.RNNBase)
        ]

    def __enter__(self) -> None:
        for module in self._modules:
            module.training = False

    def __exit__(self, *error: object) -> None:
        for module in self._modules:
            module.training = True


class ActorWeights:
    """An actor's trainable weights, as the argument of pure functions for ``torch.func``."""

    def __init__(self, actor: nn.Module, params: TensorDictBase) -> None:
        self._actor, self._params = actor, params
        self._recurrent = any(isinstance(module, nn.RNNBase) for module in actor.modules())
        self.trainable: list[Tensor] = []
        self._slots: list[tuple[NestedKey, int]] = []
        for key, value in params.items(True, True):
            if value.requires_grad:
                # A weight that two layers share has two keys and one slot.
                known = [i for i, other in enumerate(self.trainable) if other is value]
                self._slots.append((key, known[0] if known else len(self.trainable)))
                if not known:
                    self.trainable.append(value)

    @property
    def values(self) -> Tensors:
        return tuple(weight.detach() for weight in self.trainable)

    def call(self, weights: Tensors, function: Callable[[], Any]) -> Any:
        """Call ``function`` while the actor holds ``weights``."""
        params = TensorDict(dict(self._params.items(True, True)), [])
        for key, slot in self._slots:
            params.set(key, weights[slot])
        with params.to_module(self._actor, preserve_module_state=False), Steady(self._actor):
            if not self._recurrent:
                return function()
            # The libraries' fused recurrent kernels cannot be differentiated twice.
            with (
                torch.backends.cudnn.flags(enabled=False),
                torch.backends.mkldnn.flags(enabled=False),
            ):
                return function()

    def surrogate(self, step: Tensor) -> Tensor:
        """A scalar whose gradient in the weights is ``−step``."""
        return -(step.detach() * pack(self.trainable, 0)).sum()
