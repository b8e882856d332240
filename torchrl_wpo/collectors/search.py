"""Searching for a sparse reward with random actions that are held for several steps."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from torchrl_wpo.geometry.shapes import align

_LONGEST_HOLD = 40
_KEPT_ROWS = 64
_RARE_SHARE = 0.02
_ENOUGH_FINDS = 20


def _is_paid(reward: Tensor, sizes: Tensor) -> Tensor:
    """Which rewards differ from a constant less some charge for the ``sizes`` of the action.

    The charge is fitted by least absolute deviations, so the few that differ do not move it.
    """
    centred = reward - reward.median()
    if not (usual := centred.abs().quantile(0.9)):
        return centred != 0
    centred = centred.clamp(-100 * usual, 100 * usual)
    features, weights = torch.cat([torch.ones_like(reward), sizes], 1), torch.ones_like(reward)
    for _ in range(30):
        fit = torch.linalg.pinv(weights * features) @ (weights * centred)
        error = (centred - features @ fit).abs()
        weights = error.clamp_min(1e-6 * usual).rsqrt()
    rounding = 1e-6 * reward.median().abs()
    return error > 1e-3 * usual + rounding


class Search(nn.Module, ABC):
    """Decides when random actions take the policy's place.

    Args:
        start: the frame at which the warm-up ends.
        limit: the most frames that the search may take.

    Attributes:
        at_bounds: whether the actions lie at their bounds, where they move a system the furthest.
        active: whether the search is on. It is a tensor, so that it reaches a collector's workers.
        is_over: whether it needs no more updates.
        recent: the latest rewards, each beside the sizes of its action.
    """

    at_bounds: bool
    active: Tensor
    is_over: Tensor | bool

    def __init__(self, start: int, limit: int) -> None:
        super().__init__()
        self._start, self._end = start, start + limit
        self.register_buffer("active", torch.tensor(False))
        self.recent: Tensor | None = None

    @abstractmethod
    def update(
        self, reward: Tensor, vectors: Sequence[Tensor], terminated: Tensor, frames: range
    ) -> None:
        """Take the steps that hold ``frames``, one environment after another.

        ``vectors`` are the actions' continuous part, in the policy's units and in the task's.
        """


class SparseRewardSearch(Search):
    """Searches while rewards are rare.

    A step is *paid* if its reward depends on the state, or if it terminates an episode. While such
    steps are rare, a policy mostly learns to do nothing. So if under 2% of the warm-up's steps are
    paid, the search begins. It ends once 2% are, or once it has found 20 separate runs of them. A
    task with a dense reward is never searched, because held actions lead it into worse gaits.
    """

    at_bounds = True
    is_over: Tensor
    counts: Tensor

    def __init__(self, start: int, limit: int) -> None:
        super().__init__(start, limit)
        self.register_buffer("is_over", torch.tensor(False))
        self.register_buffer("counts", torch.zeros(3, dtype=torch.long))  # steps, paid ones, finds

    @property
    def has_seen_few_payments(self) -> bool:
        steps, paid, _ = self.counts.tolist()
        return bool(paid < _RARE_SHARE * steps)

    def update(
        self, reward: Tensor, vectors: Sequence[Tensor], terminated: Tensor, frames: range
    ) -> None:
        squares = [x.double().square() for x in vectors]
        sizes = [y for x in squares for y in (x.sum(-1), x.sum(-1).sqrt(), x.sqrt().sum(-1))]
        rows = torch.stack([reward.squeeze(-1).double(), *sizes], -1)
        rows = rows if self.recent is None else torch.cat([self.recent.to(rows.device), rows])
        self.recent = rows[-_KEPT_ROWS:]
        paid = _is_paid(rows[:, :1], rows[:, 1:])[len(rows) - len(reward) :] | terminated
        finds = torch.cat([paid[:1], paid[1:] & ~paid[:-1]])
        self.counts += self.counts.new_tensor([len(paid), int(paid.sum()), int(finds.sum())])
        if frames.stop >= self._start:
            is_rare = self.has_seen_few_payments and bool(self.counts[2] < _ENOUGH_FINDS)
            self.active.fill_(is_rare and frames.stop < self._end)
            self.is_over.copy_(~self.active)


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
