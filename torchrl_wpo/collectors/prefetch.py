"""Collecting on the host while a GPU learns."""

from collections.abc import Iterator
from concurrent.futures import Future
from typing import Any

from tensordict import TensorDictBase


class Prefetching:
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
            self._ahead.set_result(next(self._batches))
        except Exception as error:
            self._ahead.set_exception(error)

    def __iter__(self) -> Iterator[TensorDictBase]:
        while True:
            ahead, self._ahead = self._ahead, None
            yield next(self._batches) if ahead is None else ahead.result()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._collector, name)
