"""Evaluating a run as it goes, keeping its best policy, and telling its user."""

import copy
import logging
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from tqdm import tqdm

from torchrl_wpo.agent.agent import Agent
from torchrl_wpo.collectors.regression import policy_table
from torchrl_wpo.envs.finite_mdp import FiniteMDP
from torchrl_wpo.record.checkpoints import Checkpoints, Progress
from torchrl_wpo.record.curves import save_curves
from torchrl_wpo.record.export import export_policy
from torchrl_wpo.record.loggers import Destination, Loggers
from torchrl_wpo.record.metrics import Metrics
from torchrl_wpo.record.run_folder import RunFolder
from torchrl_wpo.trainers.schedule import Schedule

_log = logging.getLogger(__name__)
Watch = Callable[[int, dict[str, float], Agent], bool]


class Best:
    """Saves ``agent`` whenever its evaluation is at least the highest so far.

    Args:
        checkpoints: the run's.
        agent: the policy that is evaluated.
        progress: the run's counters.
        evaluate: gives an agent's returns.
        episodes: plain values that say which episodes those are. If a resumed run plays others,
            the saved policy plays them too, so that the two returns can be compared.

    Attributes:
        has_played: whether it did.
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
        self._spaces = agent.observations.spaces
        self._parts = {"agent": agent, "progress": progress}
        notes = checkpoints.best_notes()
        self._highest = notes["eval_return"] if notes else -math.inf
        self.has_played = bool(notes) and notes["episodes"] != episodes
        if self.has_played:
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


@dataclass(frozen=True)
class RunPlan:
    """How long a run is, and what it reports and saves.

    Attributes:
        task: the environment's name.
        algorithm: the algorithm's name.
        unit: ``"frame"``, or ``"iteration"`` for an exact run.
        schedule: the run's length, in that unit, and when it evaluates.
        seed: the run's seed.
        action_repeat: the frames in a step.
        settings: the plain values to save as the run's config.
        save_interval: the frames between two checkpoints.
        keep: the number of checkpoints to keep.
        log_interval: the frames between two rows of metrics.
        show_progress: whether to draw the progress bar.
        destination: where the metrics go.
        evaluate: gives an agent's returns.
        shares_env: whether an evaluation ends the collector's episodes.
        awaits_episodes: whether it then waits until every copy has completed one since the last.
        mdp: the task's table, if it has one.
        episodes: plain values that say which episodes ``evaluate`` plays.
        choices: gives the value that each ``auto`` has come to.
        goal: the run ends once an evaluation reaches this return.
        watch: is given the frames, each row of metrics before it is logged, and the agent. It may
            add to the row, and returns whether the run should end.
    """

    task: str
    algorithm: str
    unit: str
    schedule: Schedule
    seed: int
    action_repeat: int
    settings: dict[str, Any]
    save_interval: int
    keep: int
    log_interval: int
    show_progress: bool
    destination: Destination
    evaluate: Callable[[Agent], Tensor]
    shares_env: bool
    awaits_episodes: bool
    mdp: FiniteMDP | None
    episodes: list[Any]
    choices: Callable[[], dict[str, Any]] = dict
    goal: float | None = None
    watch: Watch | None = None


class Reporter:
    """Evaluates ``agent`` and logs its metrics as a run goes.

    Attributes:
        best: keeps the best policy.
        ended: whether the run has reached its goal, or a watcher has ended it.
    """

    def __init__(self, plan: RunPlan, folder: RunFolder, progress: Progress, agent: Agent) -> None:
        self.metrics, self.ended = Metrics(), False
        self.best = Best(folder.checkpoints, agent, progress, plan.evaluate, plan.episodes)
        self._plan, self._folder, self._progress = plan, folder, progress
        self._agent, self._mdp = agent, plan.mdp
        self._loggers = Loggers(plan.destination, folder, progress.run_id, progress.frames)
        self._bar = tqdm(
            total=plan.schedule.total,
            initial=progress.frames,
            unit=plan.unit,
            disable=not plan.show_progress,
        )
        self._last_row = (progress.frames, progress.tick())
        self._evaluation: dict[str, float] = {}
        self._result: dict[str, Any] | None = None
        plan.schedule.note_evaluation(progress.frames)
        gap = "eval/optimality_gap"
        if self._mdp is not None and not progress.frames and not folder.read_metric(gap):
            self._loggers.log({gap: self._mdp.gap(policy_table(agent, self._mdp))}, 0)

    def advance(self, before: int, may_evaluate: bool) -> bool:
        """Report on a batch that began at frame ``before``, and say whether it evaluated.

        Without ``may_evaluate``, an evaluation that is due waits, unless it is the run's last.
        """
        plan, progress = self._plan, self._progress
        self._bar.total = plan.schedule.total
        self._bar.update(progress.frames - before)
        is_due = plan.schedule.is_due(before, progress.frames)
        evaluate = progress.frames >= plan.schedule.total or (is_due and may_evaluate)
        if not (evaluate or progress.crossed(plan.log_interval, before)):
            return False
        row = self.metrics.take()
        if evaluate:
            row |= self._evaluate()
        if self._mdp is not None:
            row["eval/optimality_gap"] = self._mdp.gap(policy_table(self._agent, self._mdp))
        frames, seconds = self._last_row
        self._last_row = (progress.frames, progress.tick())
        row["time/frames_per_second"] = (progress.frames - frames) / (progress.seconds - seconds)
        try:
            self.ended |= plan.watch is not None and plan.watch(progress.frames, row, self._agent)
            if self.ended and not evaluate:
                row |= self._evaluate()
        finally:
            self._loggers.log(row, progress.frames)
        shown = self._evaluation.get("eval/return", row.get("train/return"))
        if shown is not None:
            self._bar.set_postfix({"return": f"{shown:.1f}"}, refresh=False)
        return evaluate

    def _evaluate(self) -> dict[str, float]:
        returns = self._plan.evaluate(self._agent)
        self._plan.schedule.note_evaluation(self._progress.frames)
        mean, goal = float(returns.mean()), self._plan.goal
        self._evaluation = {
            "eval/return": mean,
            "eval/return_std": float(returns.std(correction=0)),
        }
        self.best.offer(mean)
        self.ended |= goal is not None and mean >= goal
        return self._evaluation

    def record_choices(self) -> None:
        choices = self._plan.choices()
        self._folder.write_choices(choices)
        self._loggers.log_choices(choices)

    def finish(self) -> dict[str, Any]:
        """Write the learning curve and ``result.json``."""
        evaluation = self._evaluation or self._evaluate()
        self._result = {
            "frames": self._progress.frames,
            "eval_return": evaluation["eval/return"],
            "eval_return_std": evaluation["eval/return_std"],
            "seconds": self._progress.tick(),
        }
        if self._mdp is not None:
            self._result["optimality_gap"] = self._mdp.gap(policy_table(self._agent, self._mdp))
        ylabel, names = "return", {"training": "train/return", "evaluation": "eval/return"}
        if self._plan.unit == "iteration":
            ylabel, names = "optimality gap", {self._plan.algorithm: "eval/optimality_gap"}
        curves = {label: self._folder.read_metric(name) for label, name in names.items()}
        groups = {label: [curve] for label, curve in curves.items() if curve}
        panels = {self._plan.task: groups}
        save_curves(self._folder.path / "learning_curve.png", panels, f"{self._plan.unit}s", ylabel)
        self._folder.write_result(self._result)
        if self._plan.destination.artifact:
            export_policy(copy.deepcopy(self._agent).cpu(), self._folder.path / "policy.pt2")
            self._loggers.log_policy(self._folder.path / "policy.pt2")
        return self._result

    def close(self) -> None:
        self._bar.close()
        self._loggers.close(self._result)
