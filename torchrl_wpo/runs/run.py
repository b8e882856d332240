"""From a composed config to a run that trains. ``train`` and ``fit`` both come here."""

import logging
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from tqdm import tqdm

from torchrl_wpo import _signals
from torchrl_wpo._errors import RunError
from torchrl_wpo._torch.ranks import across_ranks
from torchrl_wpo.agent.actions import ActionWriter
from torchrl_wpo.envs.adapters import has_own_batch
from torchrl_wpo.envs.finite_mdp import FiniteMDP
from torchrl_wpo.envs.inference import ObservationOptions, infer_spaces
from torchrl_wpo.envs.mdp_reader import NoTable, UntrustedTable, read_mdp
from torchrl_wpo.envs.pixels import PIXELS
from torchrl_wpo.envs.randomness import own_randomness, seed_everything
from torchrl_wpo.envs.spaces import Spaces
from torchrl_wpo.learners.base import Attribute
from torchrl_wpo.learners.log_linear import learner_of
from torchrl_wpo.learners.networks import LEAST_SIDES, check_actions
from torchrl_wpo.learners.plan import Plan, current, find_device
from torchrl_wpo.learners.recipes import LogLinearRecipe
from torchrl_wpo.learners.settings import PARTS
from torchrl_wpo.migrations import UpgradedLearner
from torchrl_wpo.record.checkpoints import Progress, RandomState
from torchrl_wpo.record.metrics import Metrics
from torchrl_wpo.runs import collection
from torchrl_wpo.runs.config import STEPS_WITH_NO_LIMIT, Config, parse_config
from torchrl_wpo.runs.environments import FindSpaces, RunEnvs, saved_spaces
from torchrl_wpo.runs.loggers import check_logger
from torchrl_wpo.runs.loop import Loop
from torchrl_wpo.runs.requeue import Job
from torchrl_wpo.runs.resume import check_sizes, resumed_config
from torchrl_wpo.runs.saved_run import SavedRun
from torchrl_wpo.runs.start import check_info, check_keywords, check_metric_names, summary
from torchrl_wpo.runs.unused import refuse_unused
from torchrl_wpo.runs.user_objects import UserObjects, name_of
from torchrl_wpo.runs.video import record_video
from torchrl_wpo.runs.warm_start import WarmStart

_log = logging.getLogger(__name__)
# A larger table is too slow to solve for every row of metrics.
_MAX_TABLE_ENTRIES = 10**8


def _new_spaces(cfg: Config, made: Any) -> Spaces:
    """The spaces of a new run in the environment ``made``."""
    env, is_linear = cfg.env, isinstance(cfg.algo, LogLinearRecipe)
    options = ObservationOptions(
        normalize=cfg.algo.normalize_observations,
        actor=env.observations or ([PIXELS] if env.pixels else None),
        critic=env.critic_observations,
        stack=env.frame_stack,
        least_side=None if is_linear else LEAST_SIDES.get(cfg.network.name),
        given_masks=not getattr(cfg.algo, "exact", False),  # it learns from the whole table
    )
    with own_randomness(cfg.eval.seed):
        return infer_spaces(made, options, cfg.eval.seed)


class Run:
    """Everything that a config describes. Building it makes every check, and writes nothing.

    Args:
        cfg: the config.
        folder: the run's folder. If it has a checkpoint, the run goes on from that.
        watch: is given the frames, each row of metrics before it is logged, and the learner. It may
            add to the row, and returns whether the run should end.
        job: the command that a scheduler may start again.
        repeated_sizes: sizes such as ``8*envs``, which must come to the saved ones.

    Attributes:
        mdp: the task's table, if it has one.
        components: what a checkpoint holds, by name.
        worker_generators: the random state of each of the collector's workers.
    """

    def __init__(
        self,
        cfg: Config,
        folder: SavedRun,
        watch: Callable[..., bool] | None = None,
        job: Job | None = None,
        repeated_sizes: dict[str, str] | None = None,
    ) -> None:
        self.cfg, self.folder, self.watch, self._job = cfg, folder, watch, job or Job({})
        self.resumes, device = bool(folder.checkpoints.paths()), find_device(cfg.device)
        check_logger(cfg.logger)
        collection.check_collector(cfg)
        start = WarmStart(cfg) if cfg.init_from is not None and not self.resumes else None
        find: FindSpaces = saved_spaces(cfg, folder) if self.resumes else partial(_new_spaces, cfg)
        seed_everything(cfg.seed)
        with current(device), ExitStack() as on_failure:
            spaces = (lambda env: start.spaces(find(env), env)) if start else find
            on_device = cfg.collector.name == "local" and not isinstance(cfg.algo, LogLinearRecipe)
            self.envs = envs = on_failure.enter_context(RunEnvs(cfg, spaces, on_device=on_device))
            check_sizes(cfg, repeated_sizes or {}, collection.count_envs(cfg, envs))
            if cfg.device == "auto" and envs.layout.device.type == "cuda":
                device = envs.layout.device
            if cfg.env.from_python and not self.resumes:
                cfg.env.name = name_of(envs.first)
            with current(device):
                self._make_learner(device, start)
                self._restore()
                check_info(cfg, envs, self.learner.evaluated, self.metrics.given)
                if cfg.eval.video and envs.evaluator is not None:
                    record_video(self.learner.evaluated, cfg.evaluated_env, envs.evaluator, None)
            on_failure.pop_all()

    def _make_learner(self, device: torch.device, start: WarmStart | None) -> None:
        cfg, envs, steps = self.cfg, self.envs, None
        check_actions(cfg, ActionWriter(envs.spaces.action), cfg.env.title)
        if has_own_batch(envs.first):  # a longer limit is seldom met
            steps = limit if (limit := envs.own_task.time_limit or 0) <= STEPS_WITH_NO_LIMIT else 0
        copies, is_stale = collection.count_envs(cfg, envs), cfg.collector.name == "async"
        plan = Plan(cfg, envs.layout, device, copies, cfg.env.action_repeat, steps, task=envs.first)
        plan = replace(plan, is_stale=is_stale, load_policy=start.load_policy if start else None)
        seed_everything(cfg.seed)
        self.learner = learner = learner_of(cfg)(replace(plan, resumes=self.resumes))
        cfg.resolve_intervals(copies)
        if start:
            start.load_critic(learner)
        check_keywords(cfg, envs, learner.acting)
        self.mdp = self._read_mdp(needed=getattr(cfg.algo, "exact", False))
        check_metric_names(
            cfg, has_table=self.mdp is not None, has_callbacks=self.watch is not None
        )
        self._regression = None
        if not cfg.algo.has_critic:
            self._regression = collection.regression_collector(cfg, envs, learner, self.mdp)

    def _restore(self) -> None:
        """Gather what a checkpoint holds, and read any newest one that is whole."""
        learner, self.progress, self.metrics = (
            self.learner,
            Progress(),
            Metrics(self.envs.layout.reported),
        )
        self.worker_generators: list[dict[str, Any]] = []
        self.components = learner.components | {
            "learner": UpgradedLearner(learner),
            "statistics": Attribute(learner.evaluated, "statistics"),
            "progress": self.progress,
            "metrics": self.metrics,
            "rng": RandomState(),
            "worker_rng": Attribute(self, "worker_generators"),
        }
        self._damaged = self.folder.checkpoints.load(self.components) if self.resumes else []
        learner.frames = self.progress.frames
        learner.publish()

    def _read_mdp(self, *, needed: bool) -> FiniteMDP | None:
        cfg = self.cfg
        try:
            if cfg.env.action_repeat > 1 or cfg.algo.gamma == 1:
                raise NoTable("it is solved only for env.action_repeat=1 and algo.gamma below 1")
            if self.learner.agent.has_past:
                raise NoTable("the policy depends on the past as well as on the state")
            with own_randomness(0):
                limit = float("inf") if needed else _MAX_TABLE_ENTRIES
                return read_mdp(self.envs.first, cfg.algo.gamma, limit, self.envs.spaces.mask)
        except NoTable as reason:
            problem = f"needs a table of transitions, and that of {cfg.env.title} cannot be used"
            if needed:
                raise RunError(f"algo.exact=true {problem}: {reason}.") from None
            if isinstance(reason, UntrustedTable):
                _log.warning(f"The optimality gap {problem}: {reason}.")
            return None

    def training_seed(self) -> int:
        """The seed of the episodes that start now, on resuming or after an evaluation."""
        entropy = np.random.SeedSequence([self.cfg.seed, self.progress.frames])
        return int(entropy.generate_state(1)[0] >> 1)

    def make_collector(self, seed: int) -> Any:
        if self._regression is not None:
            self._regression.set_seed(seed)
            return self._regression
        saved = collection.SavedCollector(self.learner.evaluated.statistics, self.worker_generators)
        return collection.make_collector(
            self.cfg, self.envs, self.learner, seed, self.folder.worker_error, saved
        )

    def write_start(self) -> None:
        """Write what a run's folder holds from its start. Every check has passed by now."""
        self.folder.remove_leftovers()
        for damaged in self._damaged:
            damaged.replace(damaged.with_suffix(".damaged"))  # out of the rotation, and not lost
        self.folder.write_values(
            self.cfg.model_dump(exclude_unset=True) | {"stored_as": self.cfg.stored_as}
        )
        self.folder.write_modules(self.cfg)
        self._job.mark(self.folder)

    def train(self) -> dict[str, Any]:
        """Train to the end, and return what ``result.json`` holds."""
        learner = self.learner
        with self.envs, current(learner.device), across_ranks(False), self.folder.claimed():
            if self.cfg.summary:
                tqdm.write(summary(self.cfg, learner, self.folder.path))
                learner.announce = learner.update.announce = tqdm.write
            with ExitStack() as opened:
                opened.callback(getattr(learner.update, "release", lambda: None))
                with suppress(_signals.Interrupted):
                    result = Loop(self, opened).train()
                if (name := _signals.received()) is None:
                    return result
            stop = _signals.Stopped(name, self.folder.path)
            self._job.mark(self.folder, warned=stop.by_scheduler)
        stop.pass_on()  # the folder is free by now, for a job that starts again
        raise stop


def open_run(
    values: dict[str, Any],
    overridden: list[list[str]],
    new_folder: str | Path,
    given: UserObjects | None = None,
    watcher: Callable[[Config], Callable[..., bool] | None] = lambda cfg: None,
    *,
    in_sweep: bool = False,
) -> Run:
    """A new run, or the one that ``values["resume"]`` names.

    Args:
        values: the composed config.
        overridden: the path to each value that the user set.
        new_folder: the folder of a new run.
        given: the objects that came from Python.
        watcher: makes the run's ``watch`` from its config.
        in_sweep: whether it is a job of a sweep, which resumes if the sweep is started again.
    """
    given, resume = given or UserObjects(), values.pop("resume", None)
    folder = SavedRun(new_folder if resume is None else str(resume))
    job = Job(values, in_sweep=in_sweep)
    # The objects from Python are not in the config, so a like run elsewhere may be another's.
    search = not given.has_objects()
    if resume is None and (earlier := job.earlier_run(folder.path, search=search)):
        with suppress(OSError):
            folder.path.rmdir()  # if Hydra has just made it
        folder, resume, overridden = SavedRun(earlier), earlier, [["device"]]
    folder.refuse_if_locked()
    sizes: dict[str, str] = {}
    if resume is None:
        folder.refuse_if_taken()
        given.record(values)
        cfg = parse_config(values)
        given.attach(cfg)
        refuse_unused(cfg)
    else:
        folder.require_checkpoint("resume")
        cfg, sizes = resumed_config(folder.read_config(), values, overridden)
        given.attach(cfg)
        given.warn_if_named_otherwise(cfg)
        folder.read_modules(cfg, PARTS)
    return Run(cfg, folder, watcher(cfg), job, sizes)
