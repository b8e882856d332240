"""Stopping a run on a signal: soon, and never in the midst of an update."""

import select
import signal
import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

WARNINGS = [getattr(signal, name) for name in ("SIGUSR1", "SIGUSR2") if hasattr(signal, name)]
"""The signals by which a scheduler warns that a job's time is nearly up."""
_NUMBERS = (signal.SIGINT, signal.SIGTERM, *WARNINGS)
_PATIENCE = 1  # seconds, for a batch to end or for dropped work to return


class Stopped(Exception):
    """A signal stopped the run, and it was saved."""

    def __init__(self, name: str, folder: object = None) -> None:
        super().__init__(name, folder)
        self.signal_name, self.status = name, 128 + signal.Signals[name]
        self.by_scheduler = signal.Signals[name] in WARNINGS

    def __str__(self) -> str:
        return "{} stopped the run, and it is saved. Go on with resume={}".format(*self.args)

    def pass_on(self) -> None:
        """Give a warning to the program's own handler, such as one that requeues the job."""
        number = signal.Signals[self.signal_name]
        if self.by_scheduler and callable(signal.getsignal(number)):
            signal.raise_signal(number)


class Interrupted(BaseException):
    """Work was dropped for a signal. All that a checkpoint holds is whole."""


class _State(threading.local):
    """Only the main thread gets signals, so a run in another is never interrupted."""

    name: str | None = None
    time = 0.0
    may_interrupt = False


_state = _State()
_rescuing = threading.Lock()


def received() -> str | None:
    """The name of the first signal that this run got."""
    return _state.name


def _handle(number: int, frame: object) -> None:
    name = signal.Signals(number).name
    if _state.name is None:
        _state.name, _state.time = name, time.monotonic()
        if _state.may_interrupt:
            raise Interrupted
    elif number not in WARNINGS and signal.Signals[_state.name] not in WARNINGS:
        raise KeyboardInterrupt(f"{name} came before the run was saved.")


@contextmanager
def handling(save: Callable[[], None]) -> Iterator[None]:
    """Within it, a signal asks the run to stop. A second SIGINT or SIGTERM stops it at once.

    Python runs no handler while native code does. So another thread calls ``save`` if work that
    can be dropped does not return.
    """
    with ExitStack() as stack:
        stack.callback(vars(_state).update, name=_state.name, may_interrupt=_state.may_interrupt)
        _state.may_interrupt = False  # a callback may start a run of its own
        if threading.current_thread() is threading.main_thread():  # no other may set a handler
            reader, writer = socket.socketpair()
            stack.enter_context(writer).setblocking(False)
            stack.callback(signal.set_wakeup_fd, signal.set_wakeup_fd(writer.fileno()))
            threading.Thread(target=_rescue, args=(reader, vars(_state), save), daemon=True).start()
            stack.callback(writer.shutdown, socket.SHUT_WR)  # a forked process may hold it open
            for number in _NUMBERS:
                previous = signal.signal(number, _handle) or signal.SIG_DFL
                stack.callback(signal.signal, number, previous)
        yield


def _rescue(reader: socket.socket, state: dict[str, Any], save: Callable[[], None]) -> None:
    with reader:
        while number := reader.recv(1):
            # More to read means that the run is over, or that another signal has come.
            if number[0] in _NUMBERS and not select.select([reader], [], [], _PATIENCE)[0]:
                with _rescuing:
                    if state["may_interrupt"]:
                        save()


@contextmanager
def interruptible() -> Iterator[None]:
    """For work that may be long and can be dropped. A signal raises :class:`Interrupted` in it."""
    before, _state.may_interrupt = _state.may_interrupt, True
    try:
        if _state.name is not None:
            raise Interrupted
        yield
    finally:
        _state.may_interrupt = before
        with _rescuing:  # nothing may change while that thread saves
            pass


def check() -> None:
    """Call it between two updates. A batch that is soon over is ended as usual."""
    if _state.name is not None and time.monotonic() > _state.time + _PATIENCE:
        raise Interrupted
