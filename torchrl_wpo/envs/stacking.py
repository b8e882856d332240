"""Showing the networks the latest few values of each observation."""

from collections.abc import Sequence

import torch
from torch import Tensor

from torchrl_wpo.envs.batch import Batch, Step
from torchrl_wpo.envs.spaces import ObservationField


def pushed(
    fields: Sequence[ObservationField],
    stacks: Sequence[Tensor] | None,
    arrays: Sequence[Tensor],
    starts: Tensor | None = None,
) -> list[Tensor]:
    """The stacks after one more observation. Every tensor has one row for each environment.

    Where there are no ``stacks`` yet, or an episode ``starts``, the observation fills the stack.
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


class Stacked(Batch):
    """``inner``, with each observation in a stack of its field's length."""

    def __init__(self, inner: Batch) -> None:
        super().__init__(inner.envs, inner.spaces, inner.count, inner.home)
        self._inner = inner
        self._stacks: list[Tensor] | None = None

    def seed_copies(self, seed: int) -> int:
        return self._inner.seed_copies(seed)

    def close(self, *, raise_if_closed: bool = False) -> None:
        self.envs, self.is_closed = [], True
        self._inner.close()

    def _update(self, stacks: list[Tensor], which: Tensor | None) -> list[Tensor]:
        if which is not None and self._stacks is not None:
            for new, old, field in zip(stacks, self._stacks, self.spaces.fields, strict=True):
                if field.stack > 1:
                    new[~which] = old[~which]
        self._stacks = stacks
        return [stack.clone() for stack in stacks]

    def begin(self, which: Tensor | None = None) -> list[Tensor]:
        return self._update(pushed(self.spaces.fields, None, self._inner.begin(which)), which)

    def advance(self, action: Tensor, which: Tensor | None = None) -> Step:
        step = self._inner.advance(action, which)
        stacks = pushed(self.spaces.fields, self._stacks, step.observations)
        return step._replace(observations=self._update(stacks, which))
