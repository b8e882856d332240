"""Making the user's own plain encoder, actor or critic, and checking its shapes."""

import copy
import inspect
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from torchrl_wpo._errors import RunError
from torchrl_wpo.learners.settings import Settings

_ROWS = 3


class CustomCritic(nn.Module):
    """Gives a critic one batch dimension, and its inputs joined unless it takes them ``apart``.

    Logits go through one more layer, which starts as the identity. A move of the critics' range
    must change their last layer, and the user's module need not end in one.
    """

    def __init__(self, module: nn.Module, apart: bool, outputs: int) -> None:
        super().__init__()
        self.module, self._apart, self.outputs = module, apart, outputs
        self.output: nn.Module = nn.Identity()
        if outputs > 1:
            self.output = nn.Linear(outputs, outputs)
            nn.init.eye_(self.output.weight)
            nn.init.zeros_(self.output.bias)

    def forward(self, *inputs: Tensor) -> Tensor:
        rows = [x.reshape(-1, x.shape[-1]) for x in inputs]
        output = self.module(*rows) if self._apart else self.module(torch.cat(rows, -1))
        return self.output(output.reshape(*inputs[0].shape[:-1], -1))


def _required(function: Any) -> list[str]:
    parameters = inspect.signature(function).parameters.values()
    single = (p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD))
    return [p.name for p in single if p.default is p.empty]


def _build(settings: Settings, role: str, sizes: Sequence[int], **named: Any) -> nn.Module:
    """A new module. Its maker's parameters that have no value get ``named`` ones, or ``sizes``."""
    key, make = f"network.{role}", settings.part(role)
    if isinstance(make, nn.Module):
        return copy.deepcopy(make).float()
    if not callable(make):
        raise RunError(f"{key} must be a torch.nn.Module, or make one: got {make!r}.")
    values = {name: named[name] for name in _required(make) if name in named}
    rest = [name for name in _required(make) if name not in named]
    sizes = [sum(sizes)] if len(rest) == 1 else sizes
    if len(rest) > len(sizes):
        raise RunError(
            f"{key} needs a value for {rest[len(sizes)]!r}, which is no size of its input."
        )
    values |= dict(zip(rest, sizes, strict=False))
    try:
        module = make(**values)
    except (TypeError, AttributeError) as error:
        raise RunError(f"{key} must make a torch.nn.Module from {values}: {error}") from error
    if not isinstance(module, nn.Module):
        raise RunError(f"{key} must make a torch.nn.Module from {values}: got {module!r}.")
    return copy.deepcopy(module).float()  # it may be one that the maker returns every time


def _count_features(module: nn.Module, role: str, shapes: Sequence[Sequence[int]]) -> int:
    """The number of features that the module gives. This also sizes its lazy layers."""
    shapes = [[_ROWS, *shape] for shape in shapes]
    told = f"network.{role} is given float32 of shape {' and '.join(map(str, shapes))}"
    try:
        with torch.no_grad():
            output = module.cpu().eval()(*map(torch.zeros, shapes))
    except Exception as error:
        raise RunError(f"{told}, and fails: {type(error).__name__}: {error}") from error
    if not isinstance(output, Tensor) or output.shape[:1] != (_ROWS,) or not output.numel():
        got = list(output.shape) if isinstance(output, Tensor) else type(output).__name__
        raise RunError(f"{told}. It must return one tensor with {_ROWS} rows: got {got}.")
    module.train()
    return math.prod(output.shape[1:])


def custom_encoder(settings: Settings, shape: tuple[int, ...]) -> tuple[nn.Module, int]:
    """The encoder of one vector or image, and the number of its features."""
    module = _build(settings, "encoder", shape[:1], shape=shape)
    return module, _count_features(module, "encoder", [shape])


def custom_actor(settings: Settings, size: int, outputs: int) -> nn.Module:
    """What gives the numbers that the policy's head takes."""
    module = _build(settings, "actor", [size], out_features=outputs)
    if (found := _count_features(module, "actor", [[size]])) != outputs:
        raise RunError(
            f"network.actor gives {found} numbers for each row, and must give {outputs}."
        )
    return module


def custom_critic(settings: Settings, sizes: Sequence[int], outputs: int) -> CustomCritic:
    """A critic of inputs of these sizes. It may give one value, whatever ``outputs`` would suit."""
    module = _build(settings, "critic", sizes, out_features=outputs)
    apart = len(_required(module.forward)) > 1
    found = _count_features(
        module, "critic", [[size] for size in (sizes if apart else [sum(sizes)])]
    )
    if found not in (1, outputs):
        bins = f", or algo.critic_bins={outputs}" if outputs > 1 else ""
        raise RunError(f"network.critic gives {found} numbers for each row, and must give 1{bins}.")
    return CustomCritic(module, apart, found)


@torch.no_grad()
def redraw_copies(twins: Sequence[nn.Module]) -> None:
    """Shuffle the weights of any critic that is a copy of the first, since equal twins stay equal.

    That keeps the scale of each layer, however it was drawn.
    """
    for twin in twins[1:]:
        if all(map(torch.equal, twin.parameters(), twins[0].parameters())):
            for weight in getattr(twin, "module", twin).parameters():
                if weight.requires_grad:
                    weight.copy_(weight.flatten()[torch.randperm(weight.numel())].view_as(weight))
