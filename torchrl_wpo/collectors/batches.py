"""Taking a collector's batches: ahead of time while a GPU learns, and until a signal comes."""

from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import suppress
from typing import Any

from tensordict import TensorDictBase

from torchrl_wpo import _signals


class Batches:
    """A collector whose next batch can be collected before it is asked for.

    A GPU runs its updates after the host has queued them. Collecting in that time costs nothing,
    and the actions then come from weights that are one batch older.
    """

    def __init__(self, collector: Any) -> None:
        self._collector, self._batches = collector, iter(collector)
        self._ahead: Future[TensorDictBase] | None = None

    def prefetch(self) -> None:
        """An error waits until the batch is asked for, so that the updates can first be saved."""
        self._ahead = Future()
        try:
            self._ahead.set_result(self._collect())
        except (Exception, _signals.Interrupted) as error:
            self._ahead.set_exception(error)

    def _collect(self) -> TensorDictBase:
        with _signals.interruptible():
            return next(self._batches)

    def __iter__(self) -> Iterator[TensorDictBase]:
        with suppress(_signals.Interrupted):
            while True:
                ahead, self._ahead = self._ahead, None
                yield self._collect() if ahead is None else ahead.result()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._collector, name)
