"""Keeping the policy that has had a run's highest evaluation."""

import copy
import logging
import math
from collections.abc import Callable
from typing import Any

from torch import Tensor

from torchrl_wpo.agent.agent import Agent
from torchrl_wpo.record.checkpoints import Checkpoints
from torchrl_wpo.record.progress import Progress

_log = logging.getLogger(__name__)


class Best:
    """Saves ``agent`` whenever its evaluation is at least the highest so far.

    Args:
        checkpoints: the run's.
        agent: the policy that is evaluated.
        progress: the run's counters.
        evaluate: gives an agent's returns.
        episodes: plain values that say which episodes those are. If a resumed run plays others,
            the saved policy plays them too, so that the two returns can be compared.
    """

    def __init__(
        self,
        checkpoints: Checkpoints,
        agent: Agent,
        progress: Progress,
        evaluate: Callable[[Agent], Tensor],
        episodes: list[Any],
    ) -> None:
        self._checkpoints, self._episodes = checkpoints, episodes
        self._spaces, self._parts = (
            agent.observations.spaces,
            {"agent": agent, "progress": progress},
        )
        notes = checkpoints.best_notes()
        self._highest = notes["eval_return"] if notes else -math.inf
        if notes and notes["episodes"] != episodes:
            checkpoints.load_best({"agent": (saved := copy.deepcopy(agent))})
            self._highest = float(evaluate(saved).mean())

    def offer(self, eval_return: float) -> None:
        if eval_return < self._highest:
            return
        try:
            notes = {"eval_return": eval_return, "episodes": self._episodes}
            self._checkpoints.save_best(self._parts, self._spaces, notes)
            self._highest = eval_return
        except OSError as error:
            _log.warning(f"The best policy so far was not saved: {error}.")
