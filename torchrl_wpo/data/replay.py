"""The replay buffer, and its sampler."""

from collections.abc import Iterable, Iterator
from typing import Any

import psutil
import torch
from tensordict import NestedKey, TensorDict, TensorDictBase
from torch import Tensor
from torchrl.data import LazyTensorStorage, RandomSampler, ReplayBuffer, Storage

from torchrl_wpo._errors import RunError

_PIECE_BYTES = 2**22
_GOLDEN_RATIO = (1 + 5**0.5) / 2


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


def scattered(most: int, total: int, device: torch.device) -> Tensor:
    """At most that many of ``total`` indices. A stride could miss every episode's last step."""
    numbers = torch.arange(min(most, total), device=device)
    return numbers if total <= most else (numbers.double() * _GOLDEN_RATIO % 1 * total).long()


class RecencySampler(RandomSampler):
    """Draws the k-th oldest row with a weight of about kᵖ, where p is ``recency``.

    A row's *rank* counts from the oldest. Its *index* is its place in the storage.
    """

    def __init__(self, recency: float) -> None:
        super().__init__()
        self.recency: float | Tensor = recency

    def extend(self, index: Tensor) -> None:
        self._newest = index[-1]

    def draw_ranks(self, storage: Storage, count: int) -> Tensor:
        share = torch.rand(count, dtype=torch.float64, device=storage.device)
        ranks = len(storage) * share ** (1 / (1 + self.recency))
        return ranks.long().clamp_max(len(storage) - 1)

    def index_of(self, storage: Storage, ranks: Tensor) -> Tensor:
        return (self._newest + 1 + ranks) % len(storage)

    def sample(self, storage: Storage, batch_size: int) -> tuple[Tensor, dict[str, Any]]:
        return self.index_of(storage, self.draw_ranks(storage, batch_size)), {}


class Replay(ReplayBuffer):
    """A buffer that saves its filled rows in pieces, oldest first.

    TorchRL's own state holds the whole capacity, and its dumps hold a pickle.

    Args:
        capacity: the most rows that it keeps.
        planned: the rows for which it takes memory at first. It takes more if more come.
    """

    def __init__(
        self, capacity: int, planned: int, device: torch.device, sampler: RecencySampler
    ) -> None:
        super().__init__(storage=LazyTensorStorage(planned, device=device), sampler=sampler)
        self._capacity = capacity

    def extend(self, rows: TensorDictBase) -> Tensor:
        needed = len(self) + len(rows)
        if self.storage.max_size < self._capacity and needed >= self.storage.max_size:
            rows = torch.cat([self.storage[:], rows]) if len(self) else rows
            size = min(2 * needed, self._capacity)
            self.set_storage(LazyTensorStorage(size, device=self.storage.device))
            self.writer.register_storage(self.storage)  # which set_storage leaves out
            self.empty()
        return super().extend(rows)

    def columns(self, most: int, *keys: NestedKey) -> TensorDictBase:
        """Those of at most that many rows, which are the same ones after a resume."""
        ranks = scattered(most, len(self), self.storage.device)
        return self.storage[:].select(*keys, strict=False)[
            self.sampler.index_of(self.storage, ranks)
        ]

    def state_pieces(self) -> Iterator[dict[str, Any]]:
        return pieces_of(self)

    def load_pieces(self, pieces: Iterable[dict[str, Any]]) -> None:
        self.empty()
        for columns in filter(None, pieces):
            self.extend(TensorDict(columns, len(columns["next"]["reward"]))[-self._capacity :])


def pieces_of(replay: ReplayBuffer) -> Iterator[dict[str, Any]]:
    """A buffer's rows, oldest first, a few megabytes at a time."""
    if not len(replay):
        yield {}
        return
    rows: Any = replay.storage[:]
    if isinstance(rows, list):
        rows = torch.stack(rows)
    rows = rows.filter_non_tensor_data()
    steps = len(rows)
    oldest = replay.write_count * steps // rows.numel() % steps
    size = max(_PIECE_BYTES * steps // rows.bytes(), 1)
    for start, end in ((oldest, steps), (0, oldest)):
        for first in range(start, end, size):
            # torch.save would write a view's whole storage.
            yield rows[first : min(first + size, end)].clone().to_dict()
