"""A run's loop: TorchRL's ``Trainer``, and the hooks that report on it and save it."""

import copy
import logging
import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch
from tensordict import TensorDictBase
from torchrl.trainers import Trainer

from torchrl_wpo import _signals
from torchrl_wpo._errors import RunError
from torchrl_wpo.agent.agent import MEMORY, Agent
from torchrl_wpo.collectors.batches import Batches
from torchrl_wpo.collectors.collector import take_states, transitions_in
from torchrl_wpo.collectors.explorer import SEARCHED
from torchrl_wpo.data import finite
from torchrl_wpo.envs.reports import LENGTH
from torchrl_wpo.envs.statistics import joined
from torchrl_wpo.record.checkpoints import Attribute, Progress, RandomState, policy_components
from torchrl_wpo.record.metrics import Metrics, covariance_metrics
from torchrl_wpo.record.run_folder import RunFolder
from torchrl_wpo.trainers.learners.base import Learner
from torchrl_wpo.trainers.plan import RunPlan
from torchrl_wpo.trainers.reporter import Reporter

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
    """Collects, learns, reports and saves. It writes nothing until :meth:`train`.

    Args:
        learner: learns from each batch, with its own copy of the agent.
        acting: the copy of the agent that collects.
        collect: makes a collector for ``acting``, from a seed.
        folder: the run's folder.
        plan: the run's length, and what it reports and saves.

    Attributes:
        evaluated: the copy of the agent that is evaluated, and that users get.
        worker_generators: the random state of each of the collector's workers.
    """

    def __init__(
        self,
        learner: Learner,
        acting: Agent,
        collect: Callable[[int], Any],
        folder: RunFolder,
        plan: RunPlan,
    ) -> None:
        self.learner, self.agent, self.acting = learner, learner.agent, acting
        self.folder, self.progress = folder, Progress()
        self._collect, self._plan = collect, plan
        self.metrics = Metrics(plan.reported)
        self.worker_generators: list[dict[str, Any]] = []
        # Adam's last steps are mostly noise, so the policy that a user gets may be an average.
        self._averaging = learner.averaging_steps
        self.evaluated = copy.deepcopy(self.acting) if self._averaging else self.acting
        self._state = {
            **policy_components(self.evaluated),
            **learner.components,
            "latest_agent" if self._averaging else "agent": self.agent,
            "learner": self.learner,
            "progress": self.progress,
            "metrics": self.metrics,
            "rng": RandomState(),
            "worker_rng": Attribute(self, "worker_generators"),
        }
        self._damaged: list[Path] = []
        self._learning, self._has_covariance = False, True  # until a batch shows that it has none
        # Off-policy updates on a GPU run while the host collects.
        self._overlaps = learner.is_off_policy and acting.device != learner.device
        self._saved_frames: int | None = None
        self._has_grown = False
        self._lr: dict[str, float] = {}
        self._completed = torch.tensor(False)  # which copies have, since the last evaluation

    def restore(self) -> None:
        """Read the newest whole checkpoint."""
        self._damaged = self.folder.checkpoints.load(self._state)
        self._saved_frames = self.progress.frames
        self.acting.load_state_dict(self.agent.state_dict())

    def write_start(self) -> None:
        """Write what a run's folder holds from its start. Every check has passed by now."""
        self.folder.remove_leftovers()
        for damaged in self._damaged:
            damaged.replace(damaged.with_suffix(".damaged"))  # out of the rotation, and not lost
        self.folder.write_values(self._plan.settings)
        self._reporter.record_choices()

    def train(self) -> dict[str, Any]:
        """Train to the end in a folder that is claimed, and return what ``result.json`` holds."""
        with ExitStack() as stack:
            self.folder.worker_error.unlink(missing_ok=True)
            self._trainer = self._make_trainer()
            stack.callback(self._trainer.shutdown)
            stack.callback(self.learner.release)
            stack.enter_context(_signals.handling(self._save_if_whole))
            with suppress(_signals.Interrupted):
                result = self._train(stack)
            if name := _signals.received():
                raise _signals.Stopped(name, self.folder.path)
            return result

    def _train(self, stack: ExitStack) -> dict[str, Any]:
        plan, progress = self._plan, self.progress
        self._reporter = Reporter(plan, self.folder, progress, self.evaluated, self.metrics)
        stack.callback(self._reporter.close)
        best = self._reporter.best
        if best is not None and best.has_played and plan.shares_env:
            self._trainer.collector.restart()
        with _writing():
            self.write_start()
        self._save(needed=True)
        try:
            if progress.frames < plan.schedule.total and not self._reporter.ended:
                self._trainer.train()
        except Exception as error:
            if isinstance(error, finite.NotFinite) and error.frame is None:
                error.frame = self._trainer.collected_frames
            # A signal to the whole job may end the collector's workers. The learner is whole.
            if not _signals.received() or self._learning:
                self._save_after(error)
                raise
        except (KeyboardInterrupt, SystemExit) as error:  # from the user's code, or a signal
            if not _signals.received():  # a second signal asks for no more waiting
                self._save_after(error)
            raise
        self._save(needed=True)
        with _writing():
            self._reporter.record_choices()  # compiling or capturing may have been given up
            self._reporter.loggers.flush()
            if _signals.received():
                raise _signals.Interrupted
            return self._reporter.finish()

    def _save_if_whole(self) -> None:
        if self._saved_frames is not None and not self._learning:
            self._save(needed=False)

    def _on_shutdown(self) -> None:
        if _signals.received():  # stopping the workers may take longer than the run has left
            self._save_if_whole()

    def _save_after(self, error: BaseException) -> None:
        """Save what was learned before an error, unless the error came in mid-update."""
        if not self._learning:
            with suppress(finite.NotFinite):
                self._save(needed=False)
        error.add_note(
            f"The run is saved at frame {self._saved_frames}. Go on with resume={self.folder.path}"
        )

    def training_seed(self) -> int:
        """The seed of the episodes that start now, on resuming or after an evaluation."""
        entropy = np.random.SeedSequence([self._plan.seed, self.progress.frames])
        return int(entropy.generate_state(1)[0] >> 1)

    def _follow_search(self) -> None:
        if self.learner.search is not None:
            self.learner.search.follow(self.learner.searched_frames)

    def _make_trainer(self) -> Trainer:
        self._follow_search()
        with torch.random.fork_rng(devices=[]):
            collector = self._collect(self.training_seed())
        trainer = Trainer(
            collector=Batches(collector),
            total_frames=self._plan.schedule.total,
            frame_skip=self._plan.action_repeat,
            optim_steps_per_batch=1,
            loss_module=self.learner.loss,
            optimization_stepper=self.learner,
            progress_bar=False,
            auto_log_optim_steps=False,
        )
        trainer.collected_frames = self.progress.frames
        # No hook returns a value to log, since Trainer would keep each one for ever.
        trainer.register_op("batch_process", self._on_batch)
        trainer.register_op("post_optim_complete_log", self._on_losses)
        trainer.register_op("post_steps", self._after_batch)
        trainer.register_op("shutdown", self._on_shutdown)
        return trainer

    def _on_batch(self, batch: TensorDictBase) -> TensorDictBase:
        self._follow_lr()
        if "rows" in batch:  # from a RegressionCollector
            finite.check_values(batch["rows", "observation"], "An observation")
            finite.check_values(batch["rows", "value_target"], "A reward")
            self._learning = True
            return batch
        states = take_states(batch)
        batch = batch.reshape(-1, batch.shape[-1])
        for view in self.acting.views:
            finite.check_batch(
                batch, view.observations.by_name, self.progress.frames, self._plan.action_repeat
            )
        self.evaluated.statistics = joined([state.statistics for state in states])
        self.worker_generators = [state.generators for state in states if state.generators]
        self._follow_episodes(batch)
        if self._plan.awaits_episodes:
            self._completed = self._completed | batch["next", "done"].any(1)
        if self._has_covariance:
            self._describe_covariance(batch[:_DESCRIBED_STATES, -1])
        self._learning = True
        return batch

    def _follow_lr(self) -> None:
        """A batch learns at the rate of the frame at which it began."""
        if self._plan.lr is not None:
            self._lr = {"lr": self._plan.lr(self.progress.frames / self._plan.schedule.total)}
            self.learner.set_lr(self._lr["lr"])

    def _follow_episodes(self, batch: TensorDictBase) -> None:
        """Episodes that turn out long may lengthen the run, whose config then says so."""
        plan, episodes = self._plan, batch["next", "episode"]
        done, unfinished = batch["next", "done"].squeeze(-1), episodes[:, -1]
        if SEARCHED in batch:  # the returns that are reported are the policy's
            done, unfinished = done & ~batch[SEARCHED], unfinished[~batch[SEARCHED][:, -1]]
        self.metrics.add_episodes(
            transitions_in(batch, episodes)[transitions_in(batch, done)], unfinished
        )
        longest = float(episodes[..., plan.reported.index(LENGTH)].max())
        plan.schedule.note_episode(math.ceil(longest / plan.action_repeat))
        if self._trainer.total_frames != plan.schedule.total:
            self._trainer.total_frames = plan.settings["total_frames"] = plan.schedule.total
            self._has_grown = True

    @torch.no_grad()
    def _describe_covariance(self, rows: TensorDictBase) -> None:
        read = self.acting.observations
        arrays = read.arrays(rows)
        memory = rows.get(MEMORY, None)
        parts, _ = self.acting.distributions(read(*arrays), read.images(*arrays), memory)
        values = covariance_metrics(parts[0])
        self.metrics.add(values)
        self._has_covariance = bool(values)

    def _on_losses(self, count: int, losses: TensorDictBase) -> None:
        if self._overlaps and self._trainer.collected_frames < self._trainer.total_frames:
            self._trainer.collector.prefetch()  # before anything waits for the updates
        values = dict(sorted(losses.items(), key=lambda item: not item[0].startswith("loss")))
        finite.check_values(values)
        self.metrics.add(values | self._lr if values else {})

    def _after_batch(self) -> None:
        self.acting.load_state_dict(self.agent.state_dict())
        for network in filter(None, (self.acting.encoder, self.acting.network)):
            finite.check_values(network.state_dict(), "policy")
        before, self.progress.frames = self.progress.frames, self._trainer.collected_frames
        if self._averaging:
            steps = (self.progress.frames - before) / self._plan.action_repeat
            self.evaluated.approach(self.acting, min(steps / self._averaging, 1))
        self._learning = False
        self._follow_search()
        self._trainer.collector.update_policy_weights_()
        may_evaluate = not self._plan.awaits_episodes or bool(self._completed.all())
        with suppress(_signals.Interrupted):  # the next batch is then not collected
            if self._reporter.advance(before, may_evaluate) and self._plan.shares_env:
                with _signals.interruptible():
                    self._trainer.collector.restart()
                self._completed = torch.tensor(False)
        if self._reporter.ended:
            self._trainer.request_stop()
        if self.progress.crossed(self._plan.save_interval, before):
            self._save(needed=False)

    def _save(self, *, needed: bool) -> None:
        """Training goes on after a failed save, unless it is ``needed``."""
        frames = self.progress.frames
        if self._saved_frames == frames:
            return
        with suppress(OSError):  # a run that resumes here would lack the rows that wait
            self._reporter.loggers.flush()
        finite.check_values(self.learner.state_dict(), "learner")
        spaces = self.agent.observations.spaces
        try:
            if self._has_grown:
                self.folder.write_values(self._plan.settings)
            self.folder.checkpoints.save(self._state, frames, self._plan.keep, spaces)
            self._saved_frames, self._has_grown = frames, False
        except OSError as error:
            message = f"The checkpoint at frame {frames} was not saved: {error}. Older ones stand."
            if needed:
                raise RunError(message) from error
            _log.warning(message)
