"""Keeping a run's best policy."""

import copy
import logging
import math
from collections.abc import Callable, Mapping
from typing import NamedTuple

from torchrl_wpo.agent.agent import Agent
from torchrl_wpo.envs.reports import RETURN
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
        episodes: says which episodes those are of. If a resumed run plays others, or ranks them by
            a new metric, the saved policy plays them too, so that the two can be compared.

    Attributes:
        has_played: whether it did.
    """

    def __init__(
        self,
        checkpoints: Checkpoints,
        agent: Agent,
        progress: Progress,
        criterion: Criterion,
        evaluate: Callable[[Agent], dict[str, float]],
        episodes: str,
    ) -> None:
        self._checkpoints, self._criterion, self._episodes = checkpoints, criterion, episodes
        self._spaces = agent.observations.spaces
        self._parts = policy_components(agent) | {"progress": progress}
        self._highest, self.has_played = (-math.inf, -math.inf), False
        if notes := checkpoints.best_notes():
            evaluation = notes["metrics"] if notes["episodes"] == episodes else {}
            self.has_played = criterion.metric not in evaluation
            if self.has_played:
                checkpoints.load_best(policy_components(saved := copy.deepcopy(agent)))
                evaluation = evaluate(saved)
            self._highest = criterion.rank(evaluation)

    def offer(self, evaluation: dict[str, float]) -> None:
        if (rank := self._criterion.rank(evaluation)) < self._highest:
            return
        finite = {name: value for name, value in evaluation.items() if math.isfinite(value)}
        try:
            notes = {"metrics": finite, "episodes": self._episodes}
            self._checkpoints.save_best(self._parts, self._spaces, notes)
            self._highest = rank
        except OSError as error:
            _log.warning(f"The best policy so far was not saved: {error}.")
