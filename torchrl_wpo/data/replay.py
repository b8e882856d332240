"""The replay buffer."""

from typing import Any

import psutil
import torch
from tensordict import NestedKey, TensorDict
from torch import Tensor
from torchrl.data import LazyTensorStorage, ReplayBuffer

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


class Replay(ReplayBuffer):
    """A buffer that knows whether it fits, and whose state is the filled rows, with no copy.

    TorchRL's state holds the whole capacity, and its dumps hold a pickle. With ``recency`` p, the
    k-th oldest row is drawn with a weight of about kᵖ.
    """

    def __init__(
        self, capacity: int, row_bytes: int, device: torch.device, recency: float = 0
    ) -> None:
        check_room(capacity, capacity * row_bytes, device)
        super().__init__(storage=LazyTensorStorage(capacity, device=device))
        self._recency = recency

    def ranks(self, count: int) -> Tensor:
        """Draw rows by their ranks, which count from the oldest."""
        size = len(self)
        share = torch.rand(count, dtype=torch.float64, device=self.storage.device)
        return (size * share ** (1 / (1 + self._recency))).long().clamp_max(size - 1)

    def places(self, ranks: Tensor) -> Tensor:
        """Where the storage holds the rows of these ranks."""
        return (ranks + self.write_count) % len(self)

    def column(self, key: NestedKey) -> Tensor:
        """One value of every row, by its place, with no copy."""
        return self.storage[:].get(key)

    def rows(self, ranks: Tensor) -> TensorDict:
        """The buffer's own indexing would copy the places to the host."""
        return self.storage.get(self.places(ranks))

    def draw(self, count: int) -> TensorDict:
        return self.rows(self.ranks(count))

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
