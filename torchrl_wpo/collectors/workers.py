"""Collecting in a worker, and bringing the cause of its failure to the process that learns."""

import traceback
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase

from torchrl_wpo.collectors.collector import TransitionCollector


class WorkerFailed(RuntimeError):
    """The message holds the worker's own traceback, if it left one."""


class WorkerCollector(TransitionCollector):
    """The collector inside a worker. After an exception it writes the traceback to ``report``.

    It then gives empty batches. If it died, TorchRL would wait a minute and name another error.
    With no ``report``, the exception is raised.
    """

    def __init__(self, *arguments: Any, report: Path | None = None, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._report = report

    def iterator(self) -> Iterator[TensorDictBase]:
        try:
            yield from super().iterator()
        except Exception:
            if self._report is None:
                raise
            self._report.write_text(traceback.format_exc(), "utf-8")
        shape = self.n_env, self.frames_per_batch
        while True:
            yield TensorDict({("collector", "traj_ids"): torch.zeros(shape).long()}, shape)


def worker_failure(collector: Any, report: Path) -> WorkerFailed | None:
    """What went wrong in one of a collector's workers, if anything did."""
    if report.exists():
        return WorkerFailed(f"A worker's environment failed.\n{report.read_text('utf-8')}")
    for index, process in enumerate(getattr(collector, "procs", ())):
        with suppress(ValueError):  # TorchRL has closed it, because another died
            if process.exitcode:
                return WorkerFailed(f"Worker {index} died, with exit code {process.exitcode}.")
    return None
