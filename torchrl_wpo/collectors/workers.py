"""Collectors in other processes, whose failures end the run at once and name their cause."""

import sys
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase
from torchrl.checkpoint import GlobalRNGState
from torchrl.collectors import MultiAsyncCollector, MultiSyncCollector
from torchrl.weight_update import SharedMemWeightSyncScheme

from torchrl_wpo import _private
from torchrl_wpo._files import write_whole
from torchrl_wpo.collectors.collector import CollectorState, TransitionCollector

_NO_FILE = "<dynamic-code>"
_SECONDS_TO_STOP = 3  # for the other workers, once one has failed


class WorkerFailed(RuntimeError):
    """The message holds the worker's own traceback, if it left one."""


class WorkerCollector(TransitionCollector):
    """The collector inside a worker. After an exception it writes the traceback to ``report``.

    If it had started, it then gives empty batches, so that the run learns of it with the next one.
    With no ``report``, the exception is raised.
    """

    def __init__(self, *arguments: Any, report: Path | None = None, **options: Any) -> None:
        self._report = report
        try:
            super().__init__(*arguments, **options)
        except (Exception, SystemExit):
            self._write_report()
            raise

    def _write_report(self) -> None:
        if self._report is None:
            return
        # A script's classes reach a worker through cloudpickle, which drops their file's name.
        script = getattr(sys.modules["__main__"], "__file__", _NO_FILE)
        write_whole(self._report, traceback.format_exc().replace(_NO_FILE, script))

    def state(self) -> CollectorState:
        return replace(super().state(), generators=GlobalRNGState().state_dict())

    def iterator(self) -> Iterator[TensorDictBase]:
        try:
            yield from super().iterator()
        except (Exception, SystemExit):
            if self._report is None:
                raise
            self._write_report()
        shape = self.n_env, self.frames_per_batch
        while True:
            yield TensorDict({("collector", "traj_ids"): torch.zeros(shape).long()}, shape)


class _WeightSync(SharedMemWeightSyncScheme):
    """TorchRL's own would wait minutes for a worker that has died, and for ever to send to one."""

    def init_on_sender(self, *arguments: Any, **options: Any) -> None:
        super().init_on_sender(*arguments, **options)
        for queue in _private.queues_to_workers(self):
            queue.cancel_join_thread()

    def _wait_for_unacknowledged_workers(self) -> None:
        while _private.awaits_a_worker(self):
            self.context.check_workers()
            time.sleep(0.0005)
        super()._wait_for_unacknowledged_workers()


class _Watched:
    """What the two multi-process collectors add to TorchRL's.

    Args:
        report: the file to which a worker writes the traceback of a failure.
    """

    procs: Any

    def __init__(self, *arguments: Any, report: Path, **options: Any) -> None:
        self._report, self.procs = report, []
        options |= {"collector_class": partial(WorkerCollector, report=report)}
        # Atomic, so that a worker never acts on half of an update.
        self._weight_sync = _WeightSync(atomic=True)
        options |= {"weight_sync_schemes": {"policy": self._weight_sync}}
        with self._naming_failures():
            super().__init__(*arguments, use_buffers=False, **options)  # type: ignore[call-arg]

    def iterator(self) -> Iterator[TensorDictBase]:
        with self._naming_failures():
            for batch in super().iterator():  # type: ignore[misc]
                self.check_workers()
                yield batch

    def shutdown(self, timeout: float | None = None, **options: Any) -> None:
        # Left to its finaliser, this would start a thread as Python exits, and wait for ever.
        self._weight_sync.shutdown()
        super().shutdown(timeout, **options)  # type: ignore[misc]

    def check_workers(self) -> None:
        if failure := self._failure():
            self.closed = False  # or one that failed to start would not stop the others
            self.shutdown(timeout=_SECONDS_TO_STOP)
            raise WorkerFailed(failure) from None

    def _failure(self) -> str | None:
        if self._report.exists():
            return f"A worker's environment failed.\n{self._report.read_text('utf-8')}"
        for index, process in enumerate(self.procs):
            with suppress(ValueError):  # TorchRL has closed it, because another died
                if process.exitcode is not None:
                    return f"Worker {index} died, with exit code {process.exitcode}."
        return None

    @contextmanager
    def _naming_failures(self) -> Iterator[None]:
        try:
            yield
        except WorkerFailed:
            raise
        except Exception:
            time.sleep(0.2)  # a worker's pipes close before it has an exit code
            self.check_workers()
            raise


class SyncWorkers(_Watched, MultiSyncCollector):
    pass


class AsyncWorkers(_Watched, MultiAsyncCollector):
    @property
    def _queue_len(self) -> int:
        """Room for every worker's batch. A worker drops one for which there is none."""
        return self.num_workers
