"""Evaluating a run as it goes, and telling its user."""

import logging
import math
from contextlib import suppress
from typing import Any

from tqdm import tqdm

from torchrl_wpo import _signals
from torchrl_wpo._errors import RunError
from torchrl_wpo.agent.agent import Agent
from torchrl_wpo.collectors.regression import policy_table
from torchrl_wpo.envs.reports import RETURN, SUCCESS
from torchrl_wpo.record.checkpoints import Progress
from torchrl_wpo.record.curves import save_curves
from torchrl_wpo.record.export import export_policy
from torchrl_wpo.record.loggers import Loggers
from torchrl_wpo.record.metrics import Metrics
from torchrl_wpo.record.run_folder import RunFolder
from torchrl_wpo.trainers.best import Best
from torchrl_wpo.trainers.plan import RunPlan

_log = logging.getLogger(__name__)
GAP, _EVAL = "optimality_gap", "eval/"


class Reporter:
    """Evaluates ``agent`` and logs its metrics as a run goes.

    Attributes:
        loggers: where the rows go.
        best: keeps the best policy, if the run evaluates.
        ended: whether the run has reached its goal or its time, or a watcher has ended it.
    """

    def __init__(
        self, plan: RunPlan, folder: RunFolder, progress: Progress, agent: Agent, metrics: Metrics
    ) -> None:
        self._plan, self._folder, self._progress = plan, folder, progress
        self._agent, self._metrics, self.best = agent, metrics, None
        if plan.evaluate is not None:
            self.best = Best(
                folder.checkpoints, agent, progress, plan.criterion, self._judge, plan.episodes
            )
        self.loggers = Loggers(plan.destination, folder, progress.run_id, progress.frames)
        self._bar = tqdm(
            total=plan.schedule.total,
            initial=progress.frames,
            unit=plan.unit,
            disable=not plan.show_progress,
        )
        limit = self._limit_reached()
        self.ended = limit is not None
        if self.ended and progress.frames < plan.schedule.total:
            _log.warning(f"The run has reached {limit}: raise it to go on.")
        self._last_row = (progress.frames, progress.tick())
        self._evaluation: dict[str, float] = {}
        self._result: dict[str, Any] | None = None
        plan.schedule.note_evaluation(progress.frames)
        if not (plan.mdp is None or progress.frames or folder.read_metric(_EVAL + GAP)):
            self.loggers.log(_prefixed(self._gap(agent)), 0)

    def _is_out_of_time(self) -> bool:
        return self._plan.seconds is not None and self._progress.seconds >= self._plan.seconds

    def _recalled(self) -> dict[str, float]:
        """The evaluation that a resumed run made at this very frame, if it made one."""
        notes = self._metrics.latest_evaluation
        if self.best is None or notes.get("frames") != self._progress.frames:
            return {}
        return self.best.recall(notes, self._agent)

    def _limit_reached(self) -> str | None:
        """The setting at which a resumed run has ended already."""
        plan = self._plan
        if self._progress.frames and self._is_out_of_time():
            return f"stop.seconds={plan.seconds:g}"
        if plan.goal is not None and self._recalled().get(RETURN, -math.inf) >= plan.goal:
            return f"stop.eval_return={plan.goal:g}"
        return None

    def advance(self, before: int, may_evaluate: bool) -> bool:
        """Report on a batch that began at frame ``before``, and say whether it evaluated.

        Without ``may_evaluate``, an evaluation that is due waits, unless it is the run's last.
        """
        plan, progress = self._plan, self._progress
        self._bar.total = plan.schedule.total
        self._bar.update(progress.frames - before)
        progress.tick()
        self.ended |= self._is_out_of_time()
        is_last = self.ended or progress.frames >= plan.schedule.total
        is_due = plan.schedule.is_due(before, progress.frames) and may_evaluate
        evaluates = plan.evaluate is not None and (is_last or is_due)
        if not (evaluates or is_last or progress.crossed(plan.log_interval, before)):
            return False
        row = self._metrics.take()
        try:
            row |= _prefixed(self._judge(self._agent) if evaluates else self._gap(self._agent))
            frames, seconds = self._last_row
            self._last_row = (progress.frames, progress.tick())
            speed = (progress.frames - frames) / (progress.seconds - seconds)
            row["time/frames_per_second"] = speed
            if plan.watch is not None:
                with suppress(_signals.Interrupted), _signals.interruptible():
                    self.ended |= plan.watch(progress.frames, row, self._agent)
            if self.ended and not evaluates and plan.evaluate is not None:
                row |= _prefixed(self._judge(self._agent))
        finally:
            self.loggers.log(row, progress.frames)
        if evaluates or (self.ended and plan.evaluate is not None):
            own = (name for name in row if name.startswith(_EVAL))
            self._conclude({name.removeprefix(_EVAL): row[name] for name in own})
        metric = plan.criterion.metric
        is_missing = metric not in self._evaluation and metric not in plan.reported
        if evaluates and is_missing and not _signals.received():
            raise RunError(f"eval.metric={metric} is not valid: no callback adds eval/{metric}.")
        self._show(row)
        return evaluates

    def _show(self, row: dict[str, float]) -> None:
        latest = {x: self._evaluation.get(x, row.get(f"train/{x}")) for x in (RETURN, SUCCESS)}
        if shown := {name: f"{x:.4g}" for name, x in latest.items() if x is not None}:
            self._bar.set_postfix(shown, refresh=False)

    def _gap(self, agent: Agent) -> dict[str, float]:
        mdp = self._plan.mdp
        return {} if mdp is None else {GAP: mdp.gap(policy_table(agent, mdp))}

    def _judge(self, agent: Agent) -> dict[str, float]:
        assert self._plan.evaluate is not None
        with _signals.interruptible():
            episodes = self._plan.evaluate(agent)
        return self._metrics.of_evaluation(episodes) | self._gap(agent)

    def _conclude(self, evaluation: dict[str, float]) -> None:
        """Act on an evaluation, to which a watcher may have added."""
        assert self.best is not None
        self._evaluation, goal = evaluation, self._plan.goal
        self._plan.schedule.note_evaluation(self._progress.frames)
        self.best.offer(evaluation)
        notes = self.best.notes(evaluation)
        self._metrics.latest_evaluation = notes | {"frames": self._progress.frames}
        self.ended |= goal is not None and evaluation[RETURN] >= goal

    def record_choices(self) -> None:
        choices = self._plan.choices()
        self._folder.write_choices(choices)
        self.loggers.log_choices(choices)

    def finish(self) -> dict[str, Any]:
        """Write ``result.json`` and the learning curve."""
        if self._plan.evaluate is None:
            self._evaluation = self._metrics.of_recent_episodes()
        elif not self._evaluation:
            self._conclude(self._recalled() or self._judge(self._agent))
            if self._progress.frames not in self._folder.read_metric(_EVAL + RETURN):
                self.loggers.log(_prefixed(self._evaluation), self._progress.frames)
        self._result = {
            "frames": self._progress.frames,
            **{f"eval_{name}": x for name, x in self._evaluation.items() if name != GAP},
            "seconds": self._progress.tick(),
            **self._gap(self._agent),
        }
        self._folder.write_result(self._result)
        ylabel, names = "return", {"training": "train/return", "evaluation": "eval/return"}
        if self._plan.unit == "iteration":
            ylabel, names = "optimality gap", {self._plan.algorithm: _EVAL + GAP}
        curves = {label: self._folder.read_metric(name) for label, name in names.items()}
        groups = {label: [curve] for label, curve in curves.items() if curve}
        panels = {self._plan.task: groups}
        save_curves(self._folder.path / "learning_curve.png", panels, f"{self._plan.unit}s", ylabel)
        if self._plan.destination.artifact:
            export_policy(self._agent, self._folder.path / "policy.pt2")
            self.loggers.log_policy(self._folder.path / "policy.pt2")
        return self._result

    def close(self) -> None:
        self._bar.close()
        self.loggers.close(self._result)


def _prefixed(evaluation: dict[str, float]) -> dict[str, float]:
    return {_EVAL + name: value for name, value in evaluation.items()}


def metrics_in(result: dict[str, Any]) -> dict[str, float]:
    """The metrics of a run's last evaluation, by their names in the log, from its result."""
    found = {key.removeprefix("eval_"): x for key, x in result.items() if key.startswith("eval_")}
    return _prefixed(found | {key: x for key, x in result.items() if key == GAP})
