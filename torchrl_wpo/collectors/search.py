"""Searching for a sparse reward with random actions that are held for several steps."""

import torch
from torch import Tensor, nn

from torchrl_wpo.geometry.shapes import align

_LONGEST_HOLD = 40
_KEPT_ROWS = 64


def _is_a_cost(reward: Tensor, vector: Tensor) -> bool:
    """Whether the rewards are a constant, less some charge for the size of the actions."""
    sizes = [torch.ones_like(reward), vector.square().sum(-1), vector.abs().sum(-1)]
    features, centred = torch.stack(sizes, -1), reward - reward[0]
    fitted = features @ (torch.linalg.pinv(features) @ centred)
    return bool((centred - fitted).abs().max() <= 1e-3 * centred.abs().max())


class SparseRewardSearch(nn.Module):
    """Decides when random actions take the policy's place.

    Until a reward depends on the state or an episode terminates, a policy can only learn to do
    nothing. So if the warm-up shows neither, the search begins. It goes on to twice the frame at
    which it first finds one, in order to find several. A task with a dense reward is never
    searched, because held actions lead it into worse gaits.

    Args:
        start: the frame at which the warm-up ends.
        limit: the most frames that the search may take.

    Attributes:
        active: whether the search is on. It is a tensor, so that it reaches a collector's workers.
        recent: the latest rewards, each beside its action.
    """

    active: Tensor
    found_at: Tensor

    def __init__(self, start: int, limit: int) -> None:
        super().__init__()
        self._start, self._end = start, start + limit
        self.register_buffer("active", torch.tensor(False))
        self.register_buffer("found_at", torch.tensor(-1))
        self.recent: Tensor | None = None

    def update(self, reward: Tensor, vector: Tensor, terminated: Tensor, frames: range) -> None:
        """Take the batch that holds ``frames``. ``vector`` is the actions' continuous part."""
        if self.found_at < 0 and frames.start < self._end:
            rows = torch.cat([reward, vector], -1).flatten(0, -2).double()
            rows = rows if self.recent is None else torch.cat([self.recent.to(rows.device), rows])
            self.recent = rows[-_KEPT_ROWS:]
            if terminated.any() or not _is_a_cost(rows[:, 0], rows[:, 1:]):
                self.found_at.fill_(frames.start)
        end = self._end if self.found_at < 0 else min(2 * int(self.found_at), self._end)
        self.active.fill_(self._start <= frames.stop < end)


class HeldActions:
    """Repeats each action for a random number of steps.

    Fresh draws cancel one another, so they seldom take a slow system far from its start. A run of
    ``n`` steps has a probability in proportion to ``n^-1.5``, so most runs are still short.
    """

    def __init__(self) -> None:
        self._held: tuple[Tensor, Tensor] | None = None

    def __call__(self, fresh: Tensor, starts: Tensor) -> Tensor:
        """The action in each environment, given a fresh one. None is held into a new episode."""
        odds = torch.arange(1, _LONGEST_HOLD + 1, device=fresh.device) ** -1.5
        action, left = fresh, torch.multinomial(odds, len(fresh), replacement=True)
        if self._held is not None:
            before, remaining = self._held
            holds = (remaining > 0) & ~starts
            action = torch.where(align(holds, fresh), before, fresh)
            left = torch.where(holds, remaining - 1, left)
        self._held = action, left
        return action
