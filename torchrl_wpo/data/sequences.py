"""Sequences of steps, for networks that have memory."""

import math
from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor
from torchrl.data import Storage

from torchrl_wpo.data.replay import RecencySampler

# An update learns from this many steps at the end of each sequence. The rest fill the memory.
_TRAINED_STEPS = 8
_BACK = "rows_back"


def episode_numbers(ids: Tensor) -> Tensor:
    """A collector's ids, ``[environments, steps]``, made distinct even if workers count alike.

    A number's remainder by the count of environments says which one it belongs to.
    """
    return ids * len(ids) + torch.arange(len(ids), device=ids.device).unsqueeze(1)


def windows(rows: TensorDictBase, longest: int) -> TensorDictBase:
    """Cut ``[environments, steps]`` into equal sequences. The last may overlap the one before."""
    steps = rows.shape[-1]
    length = math.ceil(steps / math.ceil(steps / longest))
    starts = torch.arange(0, steps, length).clamp_max(steps - length)
    return rows[:, starts.unsqueeze(-1) + torch.arange(length)].reshape(-1, length)


class SequenceSampler(RecencySampler):
    """Draws ``[sequences, steps]`` from a buffer where the environments' batches lie side by side.

    Each row holds the distance back to its environment's step before.

    Args:
        recency: as for :class:`RecencySampler`, of the last step that is trained.
        length: the steps of a sequence, up to the last that is trained.
        n_steps: the steps of a return. A sequence goes on far enough to hold them.
        restart: the key that marks a row which does not follow from the one before.

    Attributes:
        trained: the positions in a sequence of the steps to learn from.
        ends: for each environment, the rows after its latest one, and that row's episode.
    """

    def __init__(self, recency: float, length: int, n_steps: int, restart: str) -> None:
        super().__init__(recency)
        self._length, self._n_steps, self._restart = length, n_steps, restart
        self.trained = slice(length - min(_TRAINED_STEPS, math.ceil(length / 2)), length)
        self.ends: tuple[Tensor, Tensor] | None = None

    def link(self, rows: TensorDictBase, episodes: Tensor, kept: Tensor | None = None) -> None:
        """Mark ``[environments, steps]`` that the buffer is about to take, given episodes' ids.

        It takes only those that are ``kept``. An episode starts after each of the others.
        """
        back = torch.ones(rows.shape, dtype=torch.int64, device=rows.device)
        counts = back.sum(1) if kept is None else kept.sum(1)
        ends = counts.cumsum(0)
        back[:, 0], restart = 0, rows.get(self._restart).clone()
        if self.ends is not None and len(self.ends[0]) == len(rows):  # a resumed run's may differ
            rows_after, episodes_before = self.ends
            back[:, 0] = ends - counts + rows_after.to(back.device) + 1
            # An asynchronous batch may come from another worker than the last.
            restart[:, 0, 0] |= episodes[:, 0].to(back.device) != episodes_before.to(back.device)
        self.ends = ends[-1] - ends, episodes[:, -1].clone()
        rows.update({_BACK: back, self._restart: restart})

    def sample(self, storage: Storage, batch_size: int) -> tuple[Tensor, dict[str, Any]]:
        """Where the past is not in the buffer, its oldest row is repeated."""
        ranks, back = [self.draw_ranks(storage, batch_size)], storage[:].get(_BACK)
        for _ in range(self._length - 1):
            earlier = ranks[0] - back[self.index_of(storage, ranks[0])]
            ranks.insert(0, torch.where(earlier < 0, ranks[0], earlier))
        # A return stops at the end of its batch, so it never reaches a row of another environment.
        ranks += [ranks[-1] + ahead for ahead in range(1, self._n_steps)]
        return self.index_of(storage, torch.stack(ranks, 1).clamp_max(len(storage) - 1)), {}

    def restart_at_repeats(self, rows: TensorDictBase, index: Tensor) -> None:
        """Mark the drawn ``rows`` that only repeat the one before."""
        rows.get(self._restart)[:, 1:, 0] |= index.diff() == 0
