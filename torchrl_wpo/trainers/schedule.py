"""When a run evaluates, when it ends, and how its learning rate falls."""

import math
from collections.abc import Callable

LR_SCHEDULES: dict[str, Callable[[float], float]] = {
    "constant": lambda passed: 1.0,
    "linear": lambda passed: 1 - passed,
    "cosine": lambda passed: (1 + math.cos(math.pi * passed)) / 2,
}
"""The share of the first rate that is left, once a share of the run has passed."""


class Schedule:
    """Spaces evaluations so that training pays for each of them, the last one included.

    An evaluation is never cut short. So one that is due waits until it has been paid for, and is
    left out if the last one then could not be.

    Args:
        total: the run's frames.
        interval: the frames between two evaluations, or ``None`` for a tenth of the run.

    Keyword Args:
        price: the frames of training that pay for each step of an evaluation's longest episode.
        time_limit: the steps of that episode, as far as they are known.
        max_steps: the most steps that it can have.
        growth: with 1, the run goes on past ``total`` until it has paid for its last evaluation.
            With less, it grows by that power of the factor that this would take.
    """

    def __init__(
        self,
        total: int,
        interval: int | None,
        *,
        price: float = 0,
        time_limit: int = 0,
        max_steps: float = math.inf,
        growth: float = 0,
    ) -> None:
        self.total = self._least_total = total
        self._interval, self._growth = interval, growth
        self._price, self._max_steps = price, max_steps
        self._cost, self._evaluated_at, self._due = 0, 0, False
        self.note_episode(time_limit)

    def note_episode(self, steps: int) -> None:
        """Take the length of a training episode, which may still be going on."""
        self._cost = max(self._cost, math.ceil(self._price * min(steps, self._max_steps)))
        factor = (self._evaluated_at + self._cost) / self._least_total
        self.total = max(self.total, round(self._least_total * factor**self._growth))

    def is_due(self, before: int, frames: int) -> bool:
        """Whether to evaluate after the batch from frame ``before``, if it is not the last."""
        interval = self._interval or max(self.total // 10, 1)
        self._due |= frames // interval > before // interval
        return self._due and self._cost <= min(frames - self._evaluated_at, self.total - frames)

    def note_evaluation(self, frames: int) -> None:
        self._evaluated_at, self._due = frames, False
