"""The replay buffer, and its sampler."""

from collections.abc import Iterable, Iterator
from typing import Any

import psutil
import torch
from tensordict import TensorDict
from torch import Tensor
from torchrl.data import LazyTensorStorage, RandomSampler, ReplayBuffer, Storage

from torchrl_wpo._errors import RunError

_PIECE_BYTES = 2**22


def check_room(capacity: int, needed: int, device: torch.device) -> None:
    """Refuse a buffer that needs more bytes than the device has."""
    if device.type == "cuda":
        memory = torch.cuda.get_device_properties(device).total_memory
    else:
        memory = psutil.virtual_memory().total
    if needed > memory:
        raise RunError(
            f"algo.replay_size={capacity} needs {needed / 2**30:.1f} GiB, and "
            f"the {device.type} has {memory / 2**30:.1f} GiB of memory: lower it."
        )


class RecencySampler(RandomSampler):
    """Draws the k-th oldest row with a weight of about kᵖ, where p is ``recency``.

    A row's *rank* counts from the oldest. Its *index* is its place in the storage.
    """

    def __init__(self, recency: float) -> None:
        super().__init__()
        self._recency = recency

    def extend(self, index: Tensor) -> None:
        self._newest = index[-1]

    def draw_ranks(self, storage: Storage, count: int) -> Tensor:
        share = torch.rand(count, dtype=torch.float64, device=storage.device)
        ranks = len(storage) * share ** (1 / (1 + self._recency))
        return ranks.long().clamp_max(len(storage) - 1)

    def index_of(self, storage: Storage, ranks: Tensor) -> Tensor:
        return (self._newest + 1 + ranks) % len(storage)

    def sample(self, storage: Storage, batch_size: int) -> tuple[Tensor, dict[str, Any]]:
        return self.index_of(storage, self.draw_ranks(storage, batch_size)), {}


class Replay(ReplayBuffer):
    """A buffer that saves its filled rows in pieces, oldest first.

    TorchRL's own state holds the whole capacity, and its dumps hold a pickle.
    """

    def __init__(self, capacity: int, device: torch.device, sampler: RecencySampler) -> None:
        super().__init__(storage=LazyTensorStorage(capacity, device=device), sampler=sampler)

    def state_pieces(self) -> Iterator[dict[str, Any]]:
        if not len(self):
            yield {}
            return
        rows, oldest = self.storage[:], self.write_count % len(self)
        size = max(_PIECE_BYTES * len(rows) // rows.bytes(), 1)
        for start, end in ((oldest, len(rows)), (0, oldest)):
            for first in range(start, end, size):
                # torch.save would write a view's whole storage.
                yield rows[first : min(first + size, end)].clone().to_dict()

    def load_pieces(self, pieces: Iterable[dict[str, Any]]) -> None:
        self.empty()
        for columns in filter(None, pieces):
            self.extend(TensorDict(columns, len(columns["action"]))[-self.storage.max_size :])
