"""Finding the later steps of a row's episode, in a buffer where several episodes interleave."""

import torch
from tensordict import TensorDictBase
from torch import Tensor

from torchrl_wpo.data.replay import Replay

_FARTHEST = 1000  # a row stops learning of later steps once it has this many
_LATER, _RUN, _HOP = "later_steps", "run", "hop"


class EpisodeLinks:
    """Keeps three columns of a replay, which hold no index and so survive a resume.

    An episode is stored as *runs* of neighbouring rows, one for each batch. A row holds its
    episode's number of later steps, and those of its own run. The last row of a run holds the
    distance to the next run. The oldest rows are overwritten first, so later steps are still there.
    """

    def __init__(self, replay: Replay) -> None:
        self._replay = replay
        self._written = -1

    def extend(self, rows: TensorDictBase, episodes: Tensor, is_last: Tensor) -> None:
        """Store rows, given the number of each one's episode, and whether it ends its run."""
        places = torch.arange(len(rows), device=is_last.device)
        if self._written != self._replay.write_count:  # it is new, or has been loaded
            # The index and the episode of each row whose episode may go on.
            self._open, self._episodes = places[:0], places[:0]
        lasts = places[is_last]
        own_run = torch.searchsorted(lasts, places)
        run = lasts[own_run] - places
        rows = rows.copy().update({_LATER: run, _RUN: run, _HOP: torch.zeros_like(run)})
        index = self._replay.extend(rows)[-len(rows) :].to(places.device)
        stored, self._written = self._replay.storage[:], self._replay.write_count

        firsts = torch.cat([places[:1], lasts[:-1] + 1])
        numbers, order = episodes[firsts].sort(stable=True)
        found = torch.searchsorted(numbers, self._episodes).clamp_max(len(numbers) - 1)
        is_kept = ~torch.isin(self._open, index)
        goes_on = is_kept & (numbers[found] == self._episodes)
        # Another collector may use the same numbers, so the observations must meet too.
        old, start = self._open[goes_on], firsts[order[found[goes_on]]]
        is_tail = stored[_LATER][old] == 0
        before, after = stored["next", "observation"][old], rows["observation"][start]
        is_same = ~torch.isin(start, start[is_tail & (before != after).any(-1)])
        old, start, is_tail = old[is_same], start[is_same], is_tail[is_same]
        stored[_HOP][old[is_tail]] = (index[start] - old)[is_tail] % len(stored)
        stored[_LATER][old] += run[start] + 1

        is_open = ~rows["next", "done"][lasts, 0][own_run]
        stays = is_open[start] & (stored[_LATER][old] < _FARTHEST)
        waits = is_kept & ~goes_on  # a batch may come from only some of the workers
        self._open = torch.cat([self._open[waits], old[stays], index[is_open]])
        self._episodes = torch.cat(
            [self._episodes[waits], episodes[start[stays]], episodes[is_open]]
        )

    def draw_later(self, index: Tensor) -> Tensor:
        """For each row, the index of one from among itself and its episode's later steps."""
        stored = self._replay.storage[:]
        later, run, hop = (stored.get(key) for key in (_LATER, _RUN, _HOP))
        steps = (torch.rand(len(index), device=index.device) * (later[index] + 1)).long()
        while steps.any():
            within = steps.minimum(run[index])
            index, steps = (index + within) % len(stored), steps - within
            index, steps = (index + hop[index] * (steps > 0)) % len(stored), (steps - 1).relu()
        return index
