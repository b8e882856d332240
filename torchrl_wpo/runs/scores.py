"""Evaluating a run as it goes: when to, what it scores, and which policy is its best."""

import copy
import logging
import math
from collections.abc import Mapping
from typing import Any

from torchrl_wpo import _signals
from torchrl_wpo.agent.agent import Agent
from torchrl_wpo.collectors.evaluation import ValueErrors
from torchrl_wpo.collectors.regression import policy_table
from torchrl_wpo.envs.adapters import has_own_batch
from torchrl_wpo.envs.reports import RETURN
from torchrl_wpo.migrations import upgrade_best_notes
from torchrl_wpo.record.checkpoints import policy_components
from torchrl_wpo.runs.config import STEPS_WITH_NO_LIMIT, maximizes
from torchrl_wpo.runs.video import record_video

_log = logging.getLogger(__name__)
GAP, EVAL = "optimality_gap", "eval/"


def prefixed(evaluation: dict[str, float]) -> dict[str, float]:
    return {EVAL + name: value for name, value in evaluation.items()}


def metrics_in(result: dict[str, Any]) -> dict[str, float]:
    """The metrics of a run's last evaluation, by their names in the log, from its result."""
    found = {key.removeprefix("eval_"): x for key, x in result.items() if key.startswith("eval_")}
    return prefixed(found | {key: x for key, x in result.items() if key == GAP})


class Scores:
    """Evaluates a ``Run``'s policy, and saves it whenever it is at least the best so far.

    Attributes:
        latest: the metrics of the latest evaluation that this process has concluded.
        has_played: whether it has played any episode.
        longest_episode: the most frames that a training episode has had, which the loop notes.
    """

    def __init__(self, run: Any) -> None:
        self._run, self._cfg, self._evaluator = run, run.cfg, run.envs.evaluator
        self.latest: dict[str, float] = {}
        self.has_played, self._highest = False, (-math.inf, -math.inf)
        self._episodes = None  # which ones are played, if a config can tell
        if self._evaluator is not None and not self._cfg.eval.env.from_python:
            self._episodes = (
                f"{self._evaluator.episodes()[:4]} in {self._cfg.eval.env.model_dump()}"
            )
        if self._evaluator is not None and (notes := run.folder.checkpoints.best_notes()):
            notes, best = upgrade_best_notes(notes), copy.deepcopy(run.learner.evaluated)
            if not self._is_current(notes):
                run.folder.checkpoints.load_best(policy_components(best))
            self._highest = self._rank(self._recall(notes, best))
        self._is_due, self.longest_episode = False, 0.0

    def is_due(self, before: int) -> bool:
        """Whether to evaluate after the batch from frame ``before``, if it is not the last.

        By default, a costly evaluation waits until training has taken a multiple of its frames, and
        is left out if the last one then could not.
        """
        cfg, frames = self._cfg, self._run.progress.frames
        is_given = isinstance(cfg.eval.interval, int)
        interval = cfg.eval.interval if is_given else max(cfg.total_frames // 10, 1)
        self._is_due |= self._run.progress.crossed(interval, before)
        if not self._is_due or cfg.eval.interval != "auto":
            return self._is_due
        plan, limit = self._evaluator.episodes(), self._evaluator.time_limit or 0
        longest = max(self.longest_episode, limit if limit <= STEPS_WITH_NO_LIMIT else 0)
        cost = plan.episodes * min(longest, (plan.max_steps or math.inf) * cfg.env.action_repeat)
        # Beside a simulator's few updates, frames are costly. Elsewhere only endless episodes are.
        multiple = 10 if has_own_batch(self._run.envs.first) else 0 if limit else 1 / 2
        since = frames - self._run.metrics.latest_evaluation.get("frames", 0)
        return multiple * cost <= min(since, cfg.total_frames - frames)

    def gap(self, agent: Agent) -> dict[str, float]:
        mdp = self._run.mdp
        return {} if mdp is None else {GAP: mdp.gap(policy_table(agent, mdp))}

    def evaluate(self, agent: Agent) -> dict[str, float]:
        run, errors = self._run, None
        # The critic knows nothing of another task's rewards, and may not find its observations.
        is_known = agent is run.learner.evaluated and not self._cfg.eval.env.differs
        if is_known and run.learner.has_values:
            errors = ValueErrors(run.learner.values, self._cfg.algo.gamma)
        with _signals.interruptible():
            self.has_played, episodes = True, self._evaluator.play(agent, errors)
            if self._cfg.eval.video and agent is run.learner.evaluated:
                path = run.folder.video(run.progress.frames)
                record_video(agent, self._cfg.evaluated_env, self._evaluator, path)
            self._evaluator.reseed(run.training_seed())
        found = {} if errors is None else {"value_error": errors.mean()}
        return run.metrics.of_evaluation(episodes) | self.gap(agent) | found

    def conclude(self, evaluation: dict[str, float]) -> None:
        """Act on an evaluation, to which a callback may have added."""
        run, self.latest, self._is_due = self._run, evaluation, False
        finite = {name: value for name, value in evaluation.items() if math.isfinite(value)}
        notes = {"metrics": finite, "episodes": self._episodes}
        run.metrics.latest_evaluation = notes | {"frames": run.progress.frames}
        if (rank := self._rank(evaluation)) < self._highest:
            return
        try:
            parts = policy_components(run.learner.evaluated) | {"progress": run.progress}
            run.folder.checkpoints.save_best(parts, run.envs.spaces, notes)
            self._highest = rank
        except OSError as error:
            _log.warning(f"The best policy so far was not saved: {error}.")

    def recalled(self) -> dict[str, float]:
        """The evaluation that a resumed run made at this very frame, if it made one."""
        notes = self._run.metrics.latest_evaluation
        if self._evaluator is None or notes.get("frames") != self._run.progress.frames:
            return {}
        return self._recall(notes, self._run.learner.evaluated)

    def _is_current(self, notes: Mapping[str, Any]) -> bool:
        same_episodes = self._episodes is not None and notes["episodes"] == self._episodes
        return same_episodes and self._cfg.eval.metric in notes["metrics"]

    def _recall(self, notes: Mapping[str, Any], agent: Agent) -> dict[str, float]:
        """A stored evaluation, with what a callback added. New episodes or metrics are played."""
        return notes["metrics"] | ({} if self._is_current(notes) else self.evaluate(agent))

    def _rank(self, evaluation: Mapping[str, float]) -> tuple[float, float]:
        """By ``eval.metric``. The return breaks a tie."""
        plan = self._cfg.eval
        value = evaluation.get(plan.metric, math.nan)
        score = value if maximizes(plan.metric, plan.direction) else -value
        return -math.inf if math.isnan(score) else score, evaluation[RETURN]
