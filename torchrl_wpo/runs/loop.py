"""A run's loop: a learner's three lines, with logging, evaluation and saving between them."""

import logging
import math
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch
from tensordict import TensorDictBase
from tqdm import tqdm

from torchrl_wpo import _signals
from torchrl_wpo._errors import RunError
from torchrl_wpo.agent.agent import MEMORY
from torchrl_wpo.collectors.collector import take_states
from torchrl_wpo.data import finite
from torchrl_wpo.envs.reports import LENGTH, RETURN, SUCCESS
from torchrl_wpo.envs.statistics import joined
from torchrl_wpo.learners.explorer import SEARCHED
from torchrl_wpo.learners.transitions import valid
from torchrl_wpo.record.curves import save_curves
from torchrl_wpo.record.export import export_policy
from torchrl_wpo.record.metrics import covariance_metrics
from torchrl_wpo.runs.loggers import Loggers
from torchrl_wpo.runs.scores import EVAL, GAP, Scores, prefixed
from torchrl_wpo.runs.start import choices

_log = logging.getLogger(__name__)
_DESCRIBED_STATES = 4


@contextmanager
def _writing() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise RunError(
            f"A file of the run was not written: {error}. Earlier ones stand."
        ) from error


class Loop:
    """Trains a ``Run`` whose folder is claimed. ``opened`` closes what it opens."""

    def __init__(self, run: Any, opened: ExitStack) -> None:
        self._run, self._cfg, self._learner = run, run.cfg, run.learner
        self._folder, self._progress, self._metrics = run.folder, run.progress, run.metrics
        self._saved_frames = run.progress.frames if run.resumes else None
        self._ahead: Future[TensorDictBase] | None = None
        self._completed = torch.tensor(False)  # which copies have, since the last evaluation
        self._has_covariance = True  # until a batch shows that it has none
        self._result: dict[str, Any] | None = None

        self._folder.worker_error.unlink(missing_ok=True)
        with torch.random.fork_rng(devices=[]):
            self._collector = run.make_collector(run.training_seed())
        opened.callback(self._collector.shutdown)
        self._batches = iter(self._collector)
        opened.enter_context(_signals.handling(self._save_if_whole))
        opened.callback(lambda: self._save_if_whole() if _signals.received() else None)
        self._scores = Scores(run)
        self._loggers = Loggers(run.cfg, run.folder, run.progress)
        opened.callback(lambda: self._loggers.close(self._result))
        unit, shown = getattr(self._collector, "unit", "frame"), run.cfg.progress
        self._bar = tqdm(
            total=run.cfg.total_frames, initial=run.progress.frames, unit=unit, disable=not shown
        )
        opened.callback(self._bar.close)

    def train(self) -> dict[str, Any]:
        """Train to the end, and return what ``result.json`` holds."""
        self._start()
        try:
            with suppress(_signals.Interrupted):
                while not (self._ended or self._progress.frames >= self._cfg.total_frames):
                    self._learn_from(self._next_batch())
        except Exception as error:
            # A signal to the whole job may end the collector's workers. The learner is whole.
            if not _signals.received() or not self._learner.is_whole:
                self._save_after(error)
                raise
        except (KeyboardInterrupt, SystemExit) as error:  # from the user's code, or a signal
            if not _signals.received():  # a second signal asks for no more waiting
                self._save_after(error)
            raise
        self._save(needed=True)
        with _writing():
            self._record_choices()  # compiling or capturing may have been given up
            self._loggers.flush()
            if _signals.received():
                raise _signals.Interrupted
            return self._finish()

    def _learn_from(self, batch: TensorDictBase) -> None:
        learner, before = self._learner, self._progress.frames
        if "next" in batch:  # a regression's rows are no steps of episodes
            batch = self._follow_episodes(batch)
        self._metrics.add(learner.learn(batch, meanwhile=self._collect_ahead))
        self._progress.frames = learner.frames
        self._collector.update_policy_weights_()
        with suppress(_signals.Interrupted):  # the next batch is then not collected
            self._report(before)
        if self._progress.crossed(self._cfg.checkpoint.interval, before):
            self._save(needed=False)

    def _next_batch(self) -> TensorDictBase:
        if (ahead := self._ahead) is not None:
            self._ahead = None
            return ahead.result()
        with _signals.interruptible():
            return next(self._batches)

    def _collect_ahead(self) -> None:
        """Collect while a GPU runs off-policy updates. An error waits until those can be saved."""
        learner, ahead = self._learner, Future[TensorDictBase]()
        overlaps = learner.is_off_policy and learner.acting.device != learner.device
        each = self._cfg.checkpoint.interval  # no checkpoint would hold that batch
        saves = learner.frames // each > self._progress.frames // each
        if overlaps and not saves and learner.frames < self._cfg.total_frames:
            try:
                ahead.set_result(self._next_batch())
            except (Exception, _signals.Interrupted) as error:
                ahead.set_exception(error)
            self._ahead = ahead

    def _follow_episodes(self, batch: TensorDictBase) -> TensorDictBase:
        """Take from a batch what is for the user and for a resume, and return the rest."""
        states = take_states(batch)
        self._learner.evaluated.statistics = joined([state.statistics for state in states])
        self._run.worker_generators = [state.generators for state in states if state.generators]
        batch = batch.reshape(-1, batch.shape[-1])
        episodes, done = batch["next", "episode"], batch["next", "done"].squeeze(-1)
        self._completed, unfinished = self._completed | done.any(1), episodes[:, -1]
        if SEARCHED in batch:  # the returns that are reported are the policy's
            done, unfinished = done & ~batch[SEARCHED], unfinished[~batch[SEARCHED][:, -1]]
        self._metrics.add_episodes(valid(batch, episodes)[valid(batch, done)], unfinished)
        longest = float(episodes[..., self._run.envs.layout.reported.index(LENGTH)].max())
        self._scores.longest_episode = max(self._scores.longest_episode, longest)
        if self._has_covariance:
            self._describe_covariance(batch[:_DESCRIBED_STATES, -1])
        return batch

    @torch.no_grad()
    def _describe_covariance(self, rows: TensorDictBase) -> None:
        agent = self._learner.acting
        read = agent.read([rows.get(key) for key in agent.observations.spaces.keys])
        flat, *images = (x.nan_to_num(0, 0, 0) for x in read.values())  # the learner names a NaN
        values = covariance_metrics(agent.distributions(flat, images, rows.get(MEMORY, None))[0][0])
        self._metrics.add(values)
        self._has_covariance = bool(values)

    def _start(self) -> None:
        cfg, progress, scores = self._cfg, self._progress, self._scores
        limit, goal = None, cfg.stop.eval_return
        if progress.frames and self._is_out_of_time():
            limit = f"stop.seconds={cfg.stop.seconds:g}"
        elif goal is not None and scores.recalled().get(RETURN, -math.inf) >= goal:
            limit = f"stop.eval_return={goal:g}"
        self._ended = limit is not None
        if self._ended and progress.frames < cfg.total_frames:
            _log.warning(f"The run has reached {limit}: raise it to go on.")
        self._last_row = (progress.frames, progress.tick())
        if not (self._run.mdp is None or progress.frames or self._folder.read_metric(EVAL + GAP)):
            self._loggers.log(prefixed(scores.gap(self._learner.evaluated)), 0)
        if scores.has_played and self._run.envs.shared:
            self._collector.restart()
        with _writing():
            self._run.write_start()
            self._record_choices()
        self._save(needed=True)

    def _is_out_of_time(self) -> bool:
        return self._progress.seconds >= (self._cfg.stop.seconds or math.inf)

    def _is_time_to_evaluate(self, before: int) -> bool:
        """By default, an evaluation does not keep the training episodes from ever ending."""
        run = self._run
        waits = (
            run.envs.shared
            and not isinstance(self._cfg.eval.interval, int)
            and self._cfg.algo.has_critic
        )
        return self._scores.is_due(before) and (not waits or bool(self._completed.all()))

    def _report(self, before: int) -> None:
        """Log and evaluate, as each is due after the batch that began at frame ``before``."""
        cfg, progress, scores, agent = (
            self._cfg,
            self._progress,
            self._scores,
            self._learner.evaluated,
        )
        self._bar.update(progress.frames - before)
        progress.tick()
        self._ended |= self._is_out_of_time()
        is_last, can_evaluate = (
            self._ended or progress.frames >= cfg.total_frames,
            bool(cfg.eval.episodes),
        )
        evaluates = can_evaluate and (is_last or self._is_time_to_evaluate(before))
        if not (evaluates or is_last or progress.crossed(cfg.log_interval, before)):
            return
        row = self._metrics.take()
        try:
            row |= prefixed(scores.evaluate(agent) if evaluates else scores.gap(agent))
            (frames, seconds), self._last_row = self._last_row, (progress.frames, progress.tick())
            row["time/frames_per_second"] = (progress.frames - frames) / (
                progress.seconds - seconds
            )
            if self._run.watch is not None:
                with suppress(_signals.Interrupted), _signals.interruptible():
                    self._ended |= self._run.watch(progress.frames, row, self._learner)
            if self._ended and can_evaluate and not evaluates:
                row |= prefixed(scores.evaluate(agent))
        finally:
            self._loggers.log(row, progress.frames)
        if evaluates or (self._ended and can_evaluate):
            scores.conclude({x.removeprefix(EVAL): row[x] for x in row if x.startswith(EVAL)})
            self._ended |= (
                cfg.stop.eval_return is not None and scores.latest[RETURN] >= cfg.stop.eval_return
            )
        metric = cfg.eval.metric
        if (
            evaluates
            and metric not in (*scores.latest, *self._run.envs.layout.reported)
            and not _signals.received()
        ):
            raise RunError(f"eval.metric={metric} is not valid: no callback adds eval/{metric}.")
        latest = {x: scores.latest.get(x, row.get(f"train/{x}")) for x in (RETURN, SUCCESS)}
        self._bar.set_postfix(
            {x: f"{y:.4g}" for x, y in latest.items() if y is not None}, refresh=False
        )
        if evaluates and self._run.envs.shared:  # the evaluation has ended the training episodes
            with _signals.interruptible():
                self._collector.restart()
            self._completed = torch.tensor(False)

    def _record_choices(self) -> None:
        chosen = choices(self._cfg, self._learner, self._run.envs)
        self._folder.write_choices(chosen)
        self._loggers.log_config({"chosen": chosen})

    def _finish(self) -> dict[str, Any]:
        """Write ``result.json`` and the learning curve."""
        cfg, folder, scores, agent = self._cfg, self._folder, self._scores, self._learner.evaluated
        if cfg.eval.episodes and not scores.latest:
            scores.conclude(scores.recalled() or scores.evaluate(agent))
            if self._progress.frames not in folder.read_metric(EVAL + RETURN):
                self._loggers.log(prefixed(scores.latest), self._progress.frames)
        evaluation = scores.latest or self._metrics.of_recent_episodes()
        self._result = {
            "frames": self._progress.frames,
            **{f"eval_{name}": x for name, x in evaluation.items() if name != GAP},
            "seconds": self._progress.tick(),
            **scores.gap(agent),
        }
        folder.write_result(self._result)
        labels, names = (
            ("frames", "return"),
            {"training": "train/return", "evaluation": "eval/return"},
        )
        if getattr(cfg.algo, "exact", False):
            labels, names = ("iterations", "optimality gap"), {cfg.algo.name: EVAL + GAP}
        curves = {label: [x] for label, name in names.items() if (x := folder.read_metric(name))}
        save_curves(folder.path / "learning_curve.png", {cfg.env.title: curves}, *labels)
        if cfg.logger.artifact:
            export_policy(agent, folder.path / "policy.pt2")
            self._loggers.log_policy(folder.path / "policy.pt2")
        return self._result

    def _save_if_whole(self) -> None:
        if self._saved_frames is not None and self._learner.is_whole:
            self._save(needed=False)

    def _save_after(self, error: BaseException) -> None:
        """Save what was learned before an error, unless the error came in mid-update."""
        with suppress(finite.NotFinite):
            self._save_if_whole()
        error.add_note(
            f"The run is saved at frame {self._saved_frames}. Go on with resume={self._folder.path}"
        )

    def _save(self, *, needed: bool) -> None:
        """Training goes on after a failed save, unless it is ``needed``."""
        frames, components = self._progress.frames, self._run.components
        if self._saved_frames == frames:
            return
        with suppress(OSError):  # a run that resumes here would lack the rows that wait
            self._loggers.flush()
        finite.check_values(components["learner"].state_dict(), "learner", frames)
        try:
            self._folder.checkpoints.save(
                components, frames, self._cfg.checkpoint.keep, self._run.envs.spaces
            )
            self._saved_frames = frames
        except OSError as error:
            message = f"The checkpoint at frame {frames} was not saved: {error}. Older ones stand."
            if needed:
                raise RunError(message) from error
            _log.warning(message)
