"""Following each copy's episode from one batch to the next."""

import torch
from torch import Tensor

from torchrl_wpo.envs.reports import SUMMED


class EpisodeTracker:
    """Numbers the episodes from ``first``, and gathers the reports of each. It waits for no GPU."""

    def __init__(self, first: int) -> None:
        self._number: Tensor | int = first
        self._unfinished: Tensor | None = None

    def restart(self) -> None:
        self._number, self._unfinished = self._number + 1, None

    def follow(self, reports: Tensor, done: Tensor) -> tuple[Tensor, Tensor]:
        """For each of ``[copies, steps]``, its episode's number and that episode's reports so far.

        Those are the sums of the first columns of ``reports``, and the latest value of each other.
        """
        ended = done.cumsum(1)
        episode, latest = ended - done.long(), ended[:, -1:]
        numbers, self._number = self._number + episode, self._number + latest

        # What the unfinished episode has had goes in front, as one more step of it.
        nothing = torch.full_like(reports[:, :1], torch.nan)
        earlier = nothing if self._unfinished is None else self._unfinished
        steps = torch.cat([earlier, reports], 1)
        owner = torch.cat([0 * latest, episode], 1).unsqueeze(-1).expand_as(steps)
        sums = torch.zeros_like(steps).scatter_add_(1, owner, steps.nan_to_num())
        times = torch.arange(steps.shape[1], device=steps.device).unsqueeze(-1)
        given_at = torch.where(steps.isnan(), -1, times)
        last = torch.full_like(owner, -1).scatter_reduce(1, owner, given_at, "amax")
        whole = steps.gather(1, last.clamp_min(0)).masked_fill(last < 0, torch.nan)
        whole[..., :SUMMED] = sums[..., :SUMMED]

        self._unfinished = whole.take_along_dim(latest.unsqueeze(-1), 1)
        return numbers, whole.take_along_dim(episode.unsqueeze(-1), 1)
