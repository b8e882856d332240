"""From a composed config to a run that trains. ``train`` and ``fit`` both come here."""

import copy
import logging
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from tqdm import tqdm

from torchrl_wpo._errors import RunError, raised_by_user
from torchrl_wpo._signals import Stopped
from torchrl_wpo._torch.contexts import in_float32
from torchrl_wpo._torch.ranks import across_ranks
from torchrl_wpo.agent.agent import Agent
from torchrl_wpo.builders.agents import make_agent, new_spaces
from torchrl_wpo.builders.algorithms import ALGORITHMS
from torchrl_wpo.builders.collectors import (
    SavedCollector,
    check_collector,
    count_envs,
    make_collector,
)
from torchrl_wpo.builders.loggers import make_destination
from torchrl_wpo.config.parsing import parse_config, resolve_sizes
from torchrl_wpo.config.resume import check_sizes, resumed_config
from torchrl_wpo.config.schema import Config, maximizes
from torchrl_wpo.config.sizes import STEPS_WITH_NO_LIMIT, share_of_growth
from torchrl_wpo.config.unused import has_adam, refuse_unused
from torchrl_wpo.envs.adapters import has_own_batch
from torchrl_wpo.envs.finite_mdp import FiniteMDP
from torchrl_wpo.envs.mdp_reader import NoTable, UntrustedTable, read_mdp
from torchrl_wpo.envs.randomness import own_randomness, seed_everything
from torchrl_wpo.runs.devices import current, find_device
from torchrl_wpo.runs.environments import FindSpaces, RunEnvs, saved_spaces
from torchrl_wpo.runs.first_steps import check_info, check_keywords, check_metric_names
from torchrl_wpo.runs.requeue import Job
from torchrl_wpo.runs.saved_run import SavedRun
from torchrl_wpo.runs.summary import choices, summary
from torchrl_wpo.runs.user_objects import ROLES, UserObjects, name_of
from torchrl_wpo.runs.warm_start import WarmStart
from torchrl_wpo.trainers.best import Criterion
from torchrl_wpo.trainers.learners.base import Learner
from torchrl_wpo.trainers.loop import Loop
from torchrl_wpo.trainers.plan import RunPlan, Watch
from torchrl_wpo.trainers.schedule import LR_SCHEDULES, Schedule

_log = logging.getLogger(__name__)
# A larger table is too slow to solve for every row of metrics.
_MAX_TABLE_ENTRIES = 10**8
_TRAINING_PER_EVALUATION = 10  # frames


def _resolve_sizes(cfg: Config, envs: RunEnvs) -> Schedule:
    """Give the config its sizes for these environments, and plan the run's evaluations."""
    count, is_default = count_envs(cfg, envs), cfg.per_env.get("total_frames") == "auto"
    resolve_sizes(cfg, count, has_own_batch(envs.first), envs.spaces.action)
    if cfg.eval.interval != "auto":
        return Schedule(cfg.total_frames, cfg.eval.interval)
    if envs.judge is None:
        return Schedule(cfg.total_frames, None)
    # With a few separate copies, an off-policy run's updates cost far more than its evaluations.
    is_cheap = ALGORITHMS[cfg.algo.name].off_policy and not share_of_growth(count)
    plan, repeat = envs.judge.episodes(), cfg.env.action_repeat
    if not has_own_batch(envs.first) and (is_cheap or not is_default):
        if plan.warn and plan.max_steps:  # nobody has limited the episodes, so they may be endless
            price = plan.episodes * repeat / 2
            return Schedule(cfg.total_frames, None, price=price, max_steps=plan.max_steps)
        cfg.eval.interval = None
        return Schedule(cfg.total_frames, None)
    limit = envs.judge.time_limit or 0
    schedule = Schedule(
        cfg.total_frames,
        None,
        price=_TRAINING_PER_EVALUATION * plan.episodes * repeat,
        time_limit=limit // repeat if limit <= STEPS_WITH_NO_LIMIT else 0,  # else it is seldom met
        max_steps=plan.max_steps or STEPS_WITH_NO_LIMIT,
        growth=share_of_growth(count) if is_default else 0,
    )
    cfg.total_frames = schedule.total
    return schedule


class Run(Loop):
    """Everything that a config describes. Building it makes every check, and writes nothing.

    Args:
        cfg: the config.
        folder: the run's folder. If it has a checkpoint, the run goes on from that.
        watch: is given each row of metrics, and may end the run. See ``RunPlan``.
        job: the command that a scheduler may start again.
        repeated_sizes: sizes such as ``8*envs``, which must come to the saved ones.
    """

    folder: SavedRun

    def __init__(
        self,
        cfg: Config,
        folder: SavedRun,
        watch: Watch | None = None,
        job: Job | None = None,
        repeated_sizes: dict[str, str] | None = None,
    ) -> None:
        self.cfg, self._watch, self._job = cfg, watch, job or Job({})
        resumes = bool(folder.checkpoints.paths())
        device = find_device(cfg)
        make_destination(cfg)  # so that it is refused before an environment is made
        check_collector(cfg)
        start = WarmStart(cfg) if cfg.init_from is not None and not resumes else None
        find: FindSpaces = saved_spaces(cfg, folder) if resumes else partial(new_spaces, cfg)
        seed_everything(cfg.seed)
        with current(device), ExitStack() as on_failure:
            spaces = (lambda env: start.spaces(find(env), env)) if start else find
            on_device = cfg.collector.name == "local" and ALGORITHMS[cfg.algo.name].neural
            self.envs = on_failure.enter_context(RunEnvs(cfg, spaces, on_device=on_device))
            check_sizes(cfg, repeated_sizes or {}, count_envs(cfg, self.envs))
            schedule = _resolve_sizes(cfg, self.envs)
            if cfg.device == "auto" and self.envs.layout.device.type == "cuda":
                device = self.envs.layout.device
            if cfg.env.from_python and not resumes:
                cfg.env.name = name_of(self.envs.first)
            with current(device):
                self._build(cfg, folder, device, start, schedule)
                if resumes:
                    self.restore()
                check_info(cfg, self.envs, self.evaluated, self.metrics.given)
            on_failure.pop_all()

    def _build(
        self,
        cfg: Config,
        folder: SavedRun,
        device: torch.device,
        start: WarmStart | None,
        schedule: Schedule,
    ) -> None:
        algorithm, envs = ALGORITHMS[cfg.algo.name], self.envs
        seed_everything(cfg.seed)
        try:
            # This copy acts where the observations are. Workers read it during an update.
            acting = make_agent(cfg, envs.spaces)
            if start:
                start.load_policy(acting)
            with in_float32():
                learner = algorithm.make_learner(cfg, copy.deepcopy(acting).to(device))
        except (TypeError, ValueError, RuntimeError) as error:  # options, or too large a network
            if raised_by_user(error):
                raise
            raise RunError(f"algo={cfg.algo.name} policy={cfg.policy.name}: {error}") from error
        if start:
            start.load_critic(learner)
        check_keywords(cfg, envs, acting.to(envs.layout.device))
        mdp = self._read_mdp(bool(acting.memory_size), needed=algorithm.needs_table(cfg))
        check_metric_names(cfg, has_table=mdp is not None, has_callbacks=self._watch is not None)
        self._own_collector = algorithm.make_collector(cfg, acting, envs, mdp)
        if self._own_collector is not None and envs.judge is None:
            raise RunError(
                "eval.episodes=0 takes the result from the training episodes, and algo.exact=true "
                "and algo.sampler=paper play none."
            )
        plan = self._make_plan(learner, schedule, mdp)
        super().__init__(learner, acting, self.make_collector, folder, plan)

    def _make_plan(self, learner: Learner, schedule: Schedule, mdp: FiniteMDP | None) -> RunPlan:
        cfg, envs, falls = self.cfg, self.envs, LR_SCHEDULES[self.cfg.algo.lr_schedule]
        # By default, an evaluation does not keep the training episodes from ever ending.
        waits = envs.shared and cfg.eval.interval in (None, "auto") and self._own_collector is None
        episodes = f"{envs.judge and envs.judge.episodes()[:4]} in {cfg.eval.env.model_dump()}"
        return RunPlan(
            task=cfg.env.title,
            algorithm=cfg.algo.name,
            unit=self._own_collector.unit if self._own_collector else "frame",
            schedule=schedule,
            seed=cfg.seed,
            action_repeat=cfg.env.action_repeat,
            settings=cfg.model_dump(exclude_unset=True),
            save_interval=cfg.checkpoint.interval,
            keep=cfg.checkpoint.keep,
            log_interval=cfg.log_interval,
            show_progress=cfg.progress,
            destination=make_destination(cfg),
            reported=envs.layout.reported,
            evaluate=self._evaluate if envs.judge else None,
            criterion=Criterion(cfg.eval.metric, maximizes(cfg.eval.metric, cfg.eval.direction)),
            lr=(lambda passed: cfg.algo.lr * falls(passed)) if has_adam(cfg) else None,
            shares_env=envs.shared,
            awaits_episodes=waits,
            mdp=mdp,
            episodes=None if cfg.eval.env.from_python else episodes,
            choices=lambda: choices(cfg, learner, envs),
            goal=cfg.stop.eval_return,
            seconds=cfg.stop.seconds,
            watch=self._watch,
        )

    def _evaluate(self, agent: Agent) -> dict[str, Tensor]:
        assert self.envs.judge is not None
        episodes = self.envs.judge.play(agent)
        self.envs.judge.reseed(self.training_seed())
        return episodes

    def _read_mdp(self, remembers: bool, *, needed: bool) -> FiniteMDP | None:
        cfg = self.cfg
        try:
            if cfg.env.action_repeat > 1 or cfg.algo.gamma == 1:
                raise NoTable("it is solved only for env.action_repeat=1 and algo.gamma below 1")
            if remembers or cfg.env.frame_stack > 1:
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

    def make_collector(self, seed: int) -> Any:
        if self._own_collector is not None:
            self._own_collector.set_seed(seed)
            return self._own_collector
        saved = SavedCollector(self.evaluated.statistics, self.worker_generators)
        report = self.folder.worker_error
        return make_collector(self.cfg, self.acting, self.envs, self.learner, seed, report, saved)

    def write_start(self) -> None:
        super().write_start()
        self.folder.write_modules(self.cfg)
        self._job.mark(self.folder)

    def train(self) -> dict[str, Any]:
        # A run is one learner. Any other rank is a collector's worker, or another run.
        with self.envs, current(self.learner.device), across_ranks(False), ExitStack() as claim:
            claim.enter_context(self.folder.claimed())
            if self.cfg.summary:
                tqdm.write(summary(self.cfg, self.learner, self.folder.path))
                self.learner.announce = self.learner.update.announce = tqdm.write
            try:
                return super().train()
            except Stopped as stop:
                self._job.mark(self.folder, warned=stop.by_scheduler)
                claim.close()  # before the job is started again
                stop.pass_on()
                raise


def open_run(
    values: dict[str, Any],
    overridden: list[list[str]],
    new_folder: str | Path,
    given: UserObjects | None = None,
    watch: Callable[..., bool] | None = None,
) -> Run:
    """A new run, or the one that ``values["resume"]`` names.

    Args:
        values: the composed config.
        overridden: the path to each value that the user set.
        new_folder: the folder of a new run.
        given: the objects that came from Python.
        watch: is called as ``RunPlan.watch`` is, with the config first.
    """
    given, resume = given or UserObjects(), values.pop("resume", None)
    folder = SavedRun(new_folder if resume is None else str(resume))
    job = Job(values)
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
        folder.read_modules(cfg, ROLES)
    return Run(cfg, folder, partial(watch, cfg) if watch else None, job, sizes)
