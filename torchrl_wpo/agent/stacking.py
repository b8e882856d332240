"""Showing the networks the latest few values of each observation."""

from collections.abc import Sequence

import torch
from torch import Tensor

from torchrl_wpo.envs.spaces import ObservationField


def pushed(
    fields: Sequence[ObservationField],
    stacks: Sequence[Tensor] | None,
    arrays: Sequence[Tensor],
    starts: Tensor | None = None,
) -> list[Tensor]:
    """The stacks after one more observation. Every tensor has one row for each environment.

    Where there are no ``stacks`` yet, or an episode ``starts``, the observation fills the stack.
    TorchRL's ``CatFrames`` would need an environment around the user's, and ``predict`` has none.
    """
    result = []
    for index, (field, array) in enumerate(zip(fields, arrays, strict=True)):
        if field.stack == 1:
            result.append(array)
            continue
        stack = filled = array.unsqueeze(1).repeat_interleave(field.stack, 1)
        if stacks is not None:
            stack = torch.cat([stacks[index][:, 1:], filled[:, :1]], 1)
            if starts is not None:
                stack[starts] = filled[starts]
        result.append(stack)
    return result
