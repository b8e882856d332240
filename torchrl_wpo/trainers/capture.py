"""Capturing an update as a CUDA graph, only once it is known that it can be."""

import gc
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from unittest import mock

import torch
from tensordict import TensorDictBase
from tensordict.nn import CudaGraphModule

from torchrl_wpo._errors import RunError

_WARM_UP_CALLS = 5  # the last of them is followed by the capture


class WaitsForTheGpu(RuntimeError):
    """The update reads a value on the host, so no graph can hold it. It was not taken."""


class Captured:
    """Calls ``update`` for real a few times, and from then on replays its graph.

    A capture that fails leaves its stream and CUDA's generator unusable. So the call before it is
    a rehearsal, in which any wait for the GPU is an error. A capture that fails all the same ends
    the run.
    """

    def __init__(
        self, update: Callable[[TensorDictBase], TensorDictBase], device: torch.device
    ) -> None:
        self._calls = 0
        self._graph = CudaGraphModule(update, _WARM_UP_CALLS, [], [], device)

    def __call__(self, batch: TensorDictBase) -> TensorDictBase:
        self._calls += 1
        if self._calls == _WARM_UP_CALLS - 1:
            return self._rehearse(batch)
        if self._calls == _WARM_UP_CALLS:
            return self._capture(batch)
        return self._graph(batch)

    def _rehearse(self, batch: TensorDictBase) -> TensorDictBase:
        try:
            with _refusing_to_wait():
                return self._graph(batch)
        except RuntimeError as error:
            if "synchroniz" not in str(error):
                raise
            torch.cuda.synchronize()  # it has left work on the stream of the warm-up
            raise WaitsForTheGpu(str(error)) from error

    def _capture(self, batch: TensorDictBase) -> TensorDictBase:
        try:
            with _without_garbage_collection():
                return self._graph(batch)
        except RuntimeError as error:
            cause = str(error).strip().partition("\n")[0]
            raise RunError(
                f"The update cannot be captured as a CUDA graph: {cause} "
                "Use update.cuda_graph=false, in a new process."
            ) from error


@contextmanager
def _refusing_to_wait() -> Iterator[None]:
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Synchronization debug mode is a prototype")
        torch.cuda.set_sync_debug_mode("error")
    try:
        # Code that would skip its checks of values in a capture must skip them here too.
        with mock.patch.object(torch.cuda, "is_current_stream_capturing", return_value=True):
            yield
    finally:
        torch.cuda.set_sync_debug_mode(before)


@contextmanager
def _without_garbage_collection() -> Iterator[None]:
    """Freeing an earlier run's graph in the midst of a capture would spoil the capture."""
    was_enabled = gc.isenabled()
    gc.collect()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
