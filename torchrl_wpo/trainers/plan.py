"""What the loop of a run is told: how long it is, and what it reports and saves."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from torchrl_wpo.agent.agent import Agent
from torchrl_wpo.envs.finite_mdp import FiniteMDP
from torchrl_wpo.record.loggers import Destination
from torchrl_wpo.trainers.best import Criterion
from torchrl_wpo.trainers.schedule import Schedule

Watch = Callable[[int, dict[str, float], Agent], bool]


@dataclass(frozen=True)
class RunPlan:
    """The plain settings of a run, and the functions through which it reaches the rest.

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
        reported: the names of an episode's reports.
        evaluate: gives those of each of an agent's episodes, or is ``None`` for no evaluation.
        criterion: ranks the evaluations.
        lr: gives Adam's rate from the share of the run that has passed, if there is an Adam.
        shares_env: whether an evaluation ends the collector's episodes.
        awaits_episodes: whether it then waits until every copy has completed one since the last.
        mdp: the task's table, if it has one.
        episodes: says which episodes ``evaluate`` plays.
        choices: gives the value that each ``auto`` has come to.
        goal: the run ends once an evaluation reaches this return.
        seconds: it also ends after this much training.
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
    reported: Sequence[str]
    evaluate: Callable[[Agent], dict[str, Tensor]] | None
    criterion: Criterion
    lr: Callable[[float], float] | None
    shares_env: bool
    awaits_episodes: bool
    mdp: FiniteMDP | None
    episodes: str | None
    choices: Callable[[], dict[str, Any]] = dict
    goal: float | None = None
    seconds: float | None = None
    watch: Watch | None = None
