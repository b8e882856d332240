"""The replay buffer."""

from typing import Any

import psutil
import torch
from tensordict import NestedKey, TensorDict
from torch import Tensor
from torchrl.data import LazyTensorStorage, ReplayBuffer

from torchrl_wpo._errors import RunError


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
    """A buffer that knows whether it fits, and whose state is the filled rows as plain tensors.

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

    def draw(self, count: int) -> TensorDict:
        return self[self.places(self.ranks(count))] if self._recency else self.sample(count)

    def state_dict(self) -> dict[str, Any]:
        if not len(self):
            return {}
        cursor = self.write_count % self.storage.max_size
        oldest_first = torch.arange(len(self)).roll(-cursor)
        return self[oldest_first].to_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.empty()
        if state_dict:
            rows = TensorDict(state_dict, len(state_dict["action"]))
            self.extend(rows[-self.storage.max_size :])
