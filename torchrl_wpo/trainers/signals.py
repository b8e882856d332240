"""The signals by which a scheduler warns that a job's time is nearly up."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

WARNINGS = [getattr(signal, name) for name in ("SIGUSR1", "SIGUSR2") if hasattr(signal, name)]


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


@contextmanager
def hearing_warnings(stop: Callable[[], None]) -> Iterator[list[str]]:
    """Within it, a warning calls ``stop`` and joins the list. A second one interrupts no save."""
    heard: list[str] = []

    def hear(number: int, frame: object) -> None:
        heard.append(signal.Signals(number).name)
        stop()

    with ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():  # no other may set a handler
            for number in WARNINGS:
                previous = signal.signal(number, hear) or signal.SIG_DFL
                stack.callback(signal.signal, number, previous)
        yield heard
