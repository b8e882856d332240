"""The replay buffer."""

from typing import Any

import psutil
import torch
from tensordict import TensorDict
from torchrl.data import LazyTensorStorage, ReplayBuffer

from torchrl_wpo._errors import RunError


class Replay(ReplayBuffer):
    """A buffer that knows whether it fits, and whose state is the filled rows as plain tensors.

    TorchRL's state holds the whole capacity, and its dumps hold a pickle. With ``recency`` p, the
    k-th oldest row is drawn with a weight of about kᵖ.
    """

    def __init__(
        self, capacity: int, row_bytes: int, device: torch.device, recency: float = 0
    ) -> None:
        if device.type == "cuda":
            memory = torch.cuda.get_device_properties(device).total_memory
        else:
            memory = psutil.virtual_memory().total
        if capacity * row_bytes > memory:
            raise RunError(
                f"algo.replay_size={capacity} needs {capacity * row_bytes / 2**30:.1f} GiB, and "
                f"the {device.type} has {memory / 2**30:.1f} GiB of memory: lower it."
            )
        super().__init__(storage=LazyTensorStorage(capacity, device=device))
        self._recency = recency

    def draw(self, count: int) -> TensorDict:
        if not self._recency:
            return self.sample(count)
        size = len(self)
        share = torch.rand(count, dtype=torch.float64, device=self.storage.device)
        rank = (size * share ** (1 / (1 + self._recency))).long().clamp_max(size - 1)
        return self[(rank + self.write_count) % size]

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
