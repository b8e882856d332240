"""Searching for a sparse reward with random actions that are held for several steps."""

import torch
from torch import Tensor, nn

from torchrl_wpo.geometry.shapes import where_rows

_LONGEST_HOLD, _LONGEST_TURN = 40, 1000


class Search(nn.Module):
    """Takes the policy's place in every other episode of each copy. Half of them begin with one.

    In a long episode, the turn also changes after every thousand steps.

    Fresh draws cancel one another, so they seldom take a slow system far from its start. So each is
    held, for ``n`` steps with a probability in proportion to ``n^-1.5``.

    Args:
        frames: how long it lasts, with the policy's turns.

    Attributes:
        active: whether it is on. It is a tensor, so that it reaches a collector's workers.
    """

    active: Tensor

    def __init__(self, frames: int) -> None:
        super().__init__()
        self._frames = frames
        self.register_buffer("active", torch.tensor(True))
        # For each copy: whether its turn is the search's, the steps of that turn, whether the
        # search has acted in its episode, the action that is held, and for how many more steps.
        self._copies: tuple[Tensor, ...] | None = None

    def follow(self, searched_frames: int) -> None:
        self.active.fill_(searched_frames < self._frames)

    def forward(self, own: Tensor, fresh: Tensor, starts: Tensor) -> tuple[Tensor, Tensor]:
        """Each copy's action, and whether the search has acted in its episode.

        Args:
            own: the policy's actions.
            fresh: random ones.
            starts: whether each copy's episode starts now.
        """
        odds = torch.arange(1, _LONGEST_HOLD + 1, device=own.device) ** -1.5
        steps = torch.multinomial(odds, len(own), replacement=True)
        if self._copies is None:
            is_even = torch.arange(len(own), device=own.device) % 2 == 0
            self._copies = is_even, 0 * steps, is_even, fresh, steps
        has_turn, age, has_acted, held, left = self._copies
        changes, holds = starts | (age == _LONGEST_TURN), (left > 0) & ~starts
        has_turn, age = has_turn ^ changes, age.masked_fill(changes, 0) + 1
        acts = has_turn & bool(self.active)
        has_acted = acts | (has_acted & ~starts)
        held, left = where_rows(holds, held, fresh), torch.where(holds, left - 1, steps)
        self._copies = has_turn, age, has_acted, held, left
        return where_rows(acts, held, own), has_acted
