"""The state of a run that belongs to no network."""

import os
import time
import uuid
from dataclasses import asdict, dataclass, field
from typing import Any

import torch
from torchrl.checkpoint import GlobalRNGState


def _new_run_id() -> str:
    return os.environ.get("WANDB_RUN_ID") or uuid.uuid4().hex[:12]  # a sweep's agent sets it


@dataclass
class Progress:
    """A run's counters, and its id in W&B."""

    frames: int = 0
    seconds: float = 0.0
    run_id: str = field(default_factory=_new_run_id)

    def __post_init__(self) -> None:
        self._clock = time.perf_counter()

    def tick(self) -> float:
        """Bring ``seconds`` up to now, and return it."""
        before, self._clock = self._clock, time.perf_counter()
        self.seconds += self._clock - before
        return self.seconds

    def crossed(self, interval: int, before: int) -> bool:
        """Whether a multiple of ``interval`` has been reached since frame ``before``."""
        return self.frames // interval > before // interval

    def state_dict(self) -> dict[str, Any]:
        self.tick()
        return asdict(self)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        vars(self).update(state_dict)


class RandomState(GlobalRNGState):
    """Lets a run move to a machine with fewer GPUs, which TorchRL's refuses."""

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if len(state_dict.get("torch_cuda", ())) > torch.cuda.device_count():
            del state_dict["torch_cuda"]
        super().load_state_dict(state_dict)
