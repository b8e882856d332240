"""Bringing the cause of a worker's failure to the process that learns."""

import math
import traceback
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from torchrl_wpo.envs.batch import Batch, Step


class WorkerFailed(RuntimeError):
    """The message holds the worker's own traceback, if it left one."""


class Guarded(Batch):
    """A worker's environments. After an exception they pay NaN, which stops the run.

    If the worker died instead, TorchRL would wait a minute for it, and then name another error.

    Args:
        inner: the environments.
        report: the file to which the traceback is written.
    """

    def __init__(self, inner: Batch, report: Path) -> None:
        super().__init__([inner], inner.spaces, inner.count)
        self._report, self._failed = report, False
        self._last = [self.observation_spec[key].zero() for key in inner.spaces.keys]

    def _try(self, method: str, *arguments: Any) -> Any:
        try:
            return None if self._failed else getattr(self.envs[0], method)(*arguments)
        except Exception:
            self._failed = True
            try:
                self._report.write_text(traceback.format_exc(), "utf-8")
            except OSError:  # the run's folder is on another machine
                traceback.print_exc()
            return None

    def seed_copies(self, seed: int) -> int:
        return self._try("seed_copies", seed)

    def begin(self, which: Tensor | None = None) -> list[Tensor]:
        self._last = self._try("begin", which) or self._last
        return self._last

    def advance(self, action: Tensor, which: Tensor | None = None) -> Step:
        if (step := self._try("advance", action, which)) is not None:
            return step
        never = torch.zeros(self.count, dtype=torch.bool)
        return Step(self._last, torch.full((self.count,), math.nan).double(), never, never)


def worker_failure(collector: Any, report: Path) -> WorkerFailed | None:
    """What went wrong in one of a collector's workers, if anything did."""
    if report.exists():
        return WorkerFailed(f"A worker's environment failed.\n{report.read_text('utf-8')}")
    for index, process in enumerate(getattr(collector, "procs", ())):
        with suppress(ValueError):  # TorchRL has closed it, because another died
            if process.exitcode:
                return WorkerFailed(f"Worker {index} died, with exit code {process.exitcode}.")
    return None
