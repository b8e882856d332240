"""The range and the search of ``algo.reward_rules=extremes``, with which saved runs resume."""

from collections.abc import Sequence

import torch
from torch import Tensor

from torchrl_wpo.collectors.search import Search
from torchrl_wpo.modules.normalizers import RewardScaler


class TrimmedRange(RewardScaler):
    """The returns lie within ``scale`` of ``center``.

    If all rewards have one sign, the one nearest to 0 is the centre. Otherwise 0 is. The highest
    reward so far counts as the second highest, and the lowest as the second lowest.
    """

    center: Tensor
    extremes: Tensor

    def __init__(self, gamma: float, *, min_scale: float) -> None:
        super().__init__(gamma, min_scale=min_scale)
        self.register_buffer("center", torch.zeros(()))
        # The two highest of the rewards' negatives, and the two highest of the rewards.
        self.register_buffer("extremes", torch.full((2, 2), torch.finfo(torch.float32).min))

    def origin(self) -> Tensor:
        return self.center

    def update(self, reward: Tensor, terminated: Tensor, mask: Tensor | None = None) -> None:
        seen = (reward if mask is None else reward[mask]).flatten()
        candidates = torch.cat([self.extremes, torch.stack([-seen, seen])], 1)
        second = self.extremes.copy_(candidates.topk(2).values)[:, 1]
        low, high = torch.where(second.sum() >= 0, second, 0.0)  # else fewer than three are known
        center = torch.zeros_like(low).clamp(-low, high)
        # What the range has reached stays in it. Its bins must also stay apart in float32.
        moved = torch.where(self.center == 0, 0.0, (self.center - center).abs())
        self.scale.add_(moved).clamp_(min=1e-4 * center.abs())
        self.center.copy_(center)
        super().update(reward.clamp(-low, high), terminated, mask)


class FirstRewardSearch(Search):
    """Holds uniform actions until twice the frame at which a step is first paid."""

    at_bounds = is_over = False
    found_at: Tensor

    def __init__(self, start: int, limit: int) -> None:
        super().__init__(start, limit)
        self.register_buffer("found_at", torch.tensor(-1))

    def update(
        self, reward: Tensor, vectors: Sequence[Tensor], terminated: Tensor, frames: range
    ) -> None:
        if self.found_at < 0 and frames.start < self._end:
            rows = torch.cat([reward, vectors[0]], -1).double()
            rows = rows if self.recent is None else torch.cat([self.recent.to(rows.device), rows])
            self.recent = rows[-64:]
            if terminated.any() or not _is_a_cost(rows[:, 0], rows[:, 1:]):
                self.found_at.fill_(frames.start)
        end = self._end if self.found_at < 0 else min(2 * int(self.found_at), self._end)
        self.active.fill_(self._start <= frames.stop < end)


def _is_a_cost(reward: Tensor, vector: Tensor) -> bool:
    """Whether the rewards are a constant, less some charge for the size of the actions."""
    sizes = [torch.ones_like(reward), vector.square().sum(-1), vector.abs().sum(-1)]
    features, centred = torch.stack(sizes, -1), reward - reward[0]
    fitted = features @ (torch.linalg.pinv(features) @ centred)
    return bool((centred - fitted).abs().max() <= 1e-3 * centred.abs().max())
