"""The replay buffer, and its sampler."""

from typing import Any

import psutil
import torch
from tensordict import TensorDict
from torch import Tensor
from torchrl.data import LazyTensorStorage, RandomSampler, ReplayBuffer, Storage

from torchrl_wpo._errors import RunError

_OLDEST = "oldest_row"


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
    """A buffer whose state is its filled rows, with no copy.

    TorchRL's own state holds the whole capacity, and its dumps hold a pickle.
    """

    def __init__(self, capacity: int, device: torch.device, sampler: RecencySampler) -> None:
        super().__init__(storage=LazyTensorStorage(capacity, device=device), sampler=sampler)

    def state_dict(self) -> dict[str, Any]:
        if not len(self):
            return {}
        # torch.save would write a view's whole storage. Through DLPack it has one of its own size.
        rows = self.storage[:].apply(torch.from_dlpack).to_dict()
        oldest = self.write_count % len(self)
        return rows | {_OLDEST: oldest} if oldest else rows

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.empty()
        if state_dict:
            columns = {key: value for key, value in state_dict.items() if key != _OLDEST}
            rows, oldest = TensorDict(columns, len(columns["action"])), state_dict.get(_OLDEST, 0)
            for part in (rows[oldest:], rows[:oldest]):
                if len(part):
                    self.extend(part[-self.storage.max_size :])
