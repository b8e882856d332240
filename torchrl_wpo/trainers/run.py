"""A run: the one place where a config becomes objects, and the hooks that join them."""

import copy
import logging
import random
import signal
from contextlib import ExitStack
from typing import Any

import filelock
import numpy as np
import torch
from tensordict import TensorDictBase
from torchrl.trainers import Trainer

from torchrl_wpo.trainers import config, finite
from torchrl_wpo.trainers.collectors import check_collector, has_own_sampler, make_collector
from torchrl_wpo.trainers.envs import check_step, make_base_env, make_env
from torchrl_wpo.trainers.errors import RunError
from torchrl_wpo.trainers.finite_mdp import FiniteMDP
from torchrl_wpo.trainers.loggers import check_logger
from torchrl_wpo.trainers.off_policy import OffPolicyLearner
from torchrl_wpo.trainers.on_policy import CriticFreeLearner, OnPolicyLearner
from torchrl_wpo.trainers.policies import make_agent
from torchrl_wpo.trainers.progress import Progress, RandomState
from torchrl_wpo.trainers.reporter import Reporter
from torchrl_wpo.trainers.run_folder import RunFolder

_log = logging.getLogger(__name__)


class Stopped(Exception):
    """A signal stopped the run, and it was saved."""

    def __init__(self, name: str) -> None:
        super().__init__(name)
        self.status = 128 + signal.Signals[name]


def find_device(cfg: config.Config) -> torch.device:
    name, count = cfg.device, torch.cuda.device_count()
    if name == "auto":
        name = "cuda" if count else "cpu"
    present = ["cpu"] + ["cuda"] * bool(count) + [f"cuda:{index}" for index in range(count)]
    if name not in present:
        raise RunError(f"device={name} is not on this machine: use auto or {', '.join(present)}.")
    if name == "cpu" and cfg.update.cuda_graph is True:
        raise RunError("update.cuda_graph=true needs a CUDA device: use update.cuda_graph=auto.")
    return torch.device(name)


class Run:
    """Everything that a config describes. Building it checks the config, and writes nothing."""

    def __init__(self, cfg: config.Config, folder: RunFolder) -> None:
        self.cfg, self.folder = cfg, folder
        self.progress = Progress()
        device = find_device(cfg)
        check_logger(cfg.logger)
        self.eval_env = make_env(cfg.env, min(cfg.eval.episodes, config.MAX_EVAL_ENVS))
        base_env = make_base_env(cfg.env)
        check_step(base_env, cfg.env)
        self._mdp = (
            FiniteMDP.from_env(base_env, cfg.algo.gamma) if cfg.env.action_repeat == 1 else None
        )
        random.seed(cfg.seed)
        np.random.seed(cfg.seed % 2**32)
        torch.manual_seed(cfg.seed)
        kind: Any = CriticFreeLearner if has_own_sampler(cfg.algo) else OnPolicyLearner
        if isinstance(cfg.algo, config.OffPolicy):
            kind = OffPolicyLearner
        try:
            # Acting is quicker on the CPU, and workers read this copy during an update.
            self.acting = make_agent(cfg, self.eval_env)
            self.agent = copy.deepcopy(self.acting).to(device)
            self.learner = kind(cfg, self.agent, device)
        except (TypeError, ValueError, RuntimeError) as error:  # options, or too large a network
            raise RunError(f"algo={cfg.algo.name} policy={cfg.policy.name}: {error}") from error
        check_collector(cfg, base_env, self._mdp)
        base_env.close()
        self._state = {
            "agent": self.agent,
            "learner": self.learner,
            "progress": self.progress,
            "rng": RandomState(),
        }
        # Adam's last steps are mostly noise, so the policy that a user gets may be an average.
        self._averaging = cfg.algo.averaging_steps if isinstance(cfg.algo, config.OffPolicy) else 0
        self.evaluated = self.acting
        if self._averaging:
            self.evaluated = copy.deepcopy(self.acting)
            # The evaluate command loads "agent".
            self._state |= {"agent": self.evaluated, "latest_agent": self.agent}
        self._learning = False
        self._saved_frames: int | None = None

    def restore(self) -> None:
        for damaged in self.folder.checkpoints.load(self._state):
            damaged.replace(damaged.with_suffix(".damaged"))  # out of the rotation, and not lost
        self._saved_frames = self.progress.frames
        self.acting.load_state_dict(self.agent.state_dict())

    def train(self, *, resume: bool) -> dict[str, Any]:
        """Train to ``total_frames``, and return what ``result.json`` holds."""
        cfg, folder, progress = self.cfg, self.folder, self.progress
        folder.path.mkdir(parents=True, exist_ok=True)
        with ExitStack() as stack:
            stack.callback(self.eval_env.close)
            try:
                stack.enter_context(filelock.FileLock(folder.path / ".lock", timeout=0))
            except filelock.Timeout:
                raise RunError(f"Another process is training in {folder.path}.") from None
            if resume:
                self.restore()
            self._trainer = self._make_trainer()
            stack.callback(self._trainer.shutdown)
            stop = stack.enter_context(self._trainer.stop_on_signal())
            self._reporter = Reporter(
                cfg, folder, progress, self.evaluated, self.eval_env, self._mdp
            )
            stack.callback(self._reporter.close)
            folder.write_config(cfg)
            self._save(needed=True)
            try:
                if progress.frames < cfg.total_frames:
                    self._trainer.train()
            except Exception as error:
                if isinstance(error, finite.NotFinite) and error.frame is None:
                    error.frame = self._trainer.collected_frames
                # A signal to the whole job may end the collector's workers. The learner is whole.
                if not stop.requested or self._learning:
                    raise
            self._save(needed=True)
            if progress.frames < cfg.total_frames:
                raise Stopped(stop.signal_name)
            return self._reporter.finish()

    def _make_trainer(self) -> Trainer:
        # Episodes are not saved, so a resumed run starts new ones, from another seed.
        entropy = np.random.SeedSequence([self.cfg.seed, self.progress.frames])
        seed = int(entropy.generate_state(1)[0] >> 1)
        with torch.random.fork_rng(devices=[]):
            collector = make_collector(self.cfg, self.acting, self._mdp, seed)
        trainer = Trainer(
            collector=collector,
            total_frames=self.cfg.total_frames,
            frame_skip=self.cfg.env.action_repeat,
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
        return trainer

    def _on_batch(self, batch: TensorDictBase) -> TensorDictBase:
        self._learning = True
        if has_own_sampler(self.cfg.algo):
            finite.check_values(batch["rows", "observation"], "An observation")
            finite.check_values(batch["rows", "value_target"], "A reward")
            return batch
        batch = batch.reshape(-1, batch.shape[-1]).cpu()
        keys = self.agent.observations.keys
        finite.check_batch(batch, keys, self.progress.frames, self.cfg.env.action_repeat)
        self._reporter.metrics.add_episodes(batch)
        return batch

    def _on_losses(self, count: int, losses: TensorDictBase) -> None:
        values = dict(sorted(losses.items(), key=lambda item: not item[0].startswith("loss")))
        finite.check_values(values)
        self._reporter.metrics.add(values)

    def _after_batch(self) -> None:
        self.acting.load_state_dict(self.agent.state_dict())
        finite.check_values(self.acting.network.state_dict(), "policy")
        self._trainer.collector.update_policy_weights_()
        before, self.progress.frames = self.progress.frames, self._trainer.collected_frames
        if self._averaging:
            steps = (self.progress.frames - before) / self.cfg.env.action_repeat
            self.evaluated.approach(self.acting, min(steps / self._averaging, 1))
        self._reporter.advance(before)
        if self.progress.crossed(self.cfg.checkpoint.interval, before):
            self._save(needed=False)
        self._learning = False

    def _save(self, *, needed: bool) -> None:
        """Training goes on after a failed save, unless it is ``needed``."""
        frames = self.progress.frames
        if self._saved_frames == frames:
            return
        finite.check_values(self.learner.state_dict(), "learner")
        try:
            self.folder.checkpoints.save(self._state, frames, self.cfg.checkpoint.keep)
            self._saved_frames = frames
        except OSError as error:
            message = f"The checkpoint at frame {frames} was not saved: {error}. Older ones stand."
            if needed:
                raise RunError(message) from error
            _log.warning(message)
