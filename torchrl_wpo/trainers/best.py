"""Keeping a run's best policy."""

import copy
import logging
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from torchrl_wpo.agent.agent import Agent
from torchrl_wpo.envs.reports import RETURN
from torchrl_wpo.migrations import upgrade_best_notes
from torchrl_wpo.record.checkpoints import Checkpoints, Progress, policy_components

_log = logging.getLogger(__name__)


class Criterion(NamedTuple):
    """The evaluation metric by which policies are ranked. The return breaks a tie."""

    metric: str
    maximize: bool

    def rank(self, evaluation: Mapping[str, float]) -> tuple[float, float]:
        value = evaluation.get(self.metric, math.nan)
        score = value if self.maximize else -value
        return -math.inf if math.isnan(score) else score, evaluation[RETURN]


class Best:
    """Saves ``agent`` whenever its evaluation is at least the best so far.

    Args:
        checkpoints: the run's.
        agent: the policy that is evaluated.
        progress: the run's counters.
        criterion: ranks the evaluations.
        evaluate: gives an agent's metrics.
        episodes: says which episodes those are of, or is ``None`` if no config can tell.

    Attributes:
        has_played: whether :meth:`recall` has played any episode.
    """

    def __init__(
        self,
        checkpoints: Checkpoints,
        agent: Agent,
        progress: Progress,
        criterion: Criterion,
        evaluate: Callable[[Agent], dict[str, float]],
        episodes: str | None,
    ) -> None:
        self._checkpoints, self._criterion, self._episodes = checkpoints, criterion, episodes
        self._spaces = agent.observations.spaces
        self._parts = policy_components(agent) | {"progress": progress}
        self._highest, self.has_played = (-math.inf, -math.inf), False
        self._evaluate = evaluate
        if notes := checkpoints.best_notes():
            notes = upgrade_best_notes(notes)
            evaluation = notes["metrics"]
            if not self._is_current(notes):
                checkpoints.load_best(policy_components(saved := copy.deepcopy(agent)))
                evaluation = self.recall(notes, saved)
            self._highest = criterion.rank(evaluation)

    def _is_current(self, notes: Mapping[str, Any]) -> bool:
        same_episodes = self._episodes is not None and notes["episodes"] == self._episodes
        return same_episodes and self._criterion.metric in notes["metrics"]

    def notes(self, evaluation: Mapping[str, float]) -> dict[str, Any]:
        """An evaluation as it is stored."""
        finite = {name: value for name, value in evaluation.items() if math.isfinite(value)}
        return {"metrics": finite, "episodes": self._episodes}

    def recall(self, notes: Mapping[str, Any], agent: Agent) -> dict[str, float]:
        """A stored evaluation of ``agent``, which plays again for new episodes or a new metric.

        What a watcher added to it is kept.
        """
        if self._is_current(notes):
            return notes["metrics"]
        self.has_played = True
        return notes["metrics"] | self._evaluate(agent)

    def offer(self, evaluation: dict[str, float]) -> None:
        if (rank := self._criterion.rank(evaluation)) < self._highest:
            return
        try:
            self._checkpoints.save_best(self._parts, self._spaces, self.notes(evaluation))
            self._highest = rank
        except OSError as error:
            _log.warning(f"The best policy so far was not saved: {error}.")
