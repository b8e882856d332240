"""A run: the one place where a config becomes objects, and the hooks that join them."""

import copy
import logging
import random
import signal
import time
from contextlib import ExitStack
from typing import Any

import filelock
import numpy as np
import torch
from tensordict import TensorDictBase
from torchrl.trainers import Trainer
from tqdm import tqdm

from torchrl_wpo.trainers import config, finite
from torchrl_wpo.trainers.collectors import check_collector, has_own_sampler, make_collector
from torchrl_wpo.trainers.curves import save_curves
from torchrl_wpo.trainers.envs import make_base_env, make_env
from torchrl_wpo.trainers.errors import RunError
from torchrl_wpo.trainers.evaluation import episode_returns
from torchrl_wpo.trainers.finite_mdp import FiniteMDP
from torchrl_wpo.trainers.loggers import Loggers, check_logger
from torchrl_wpo.trainers.metrics import Metrics
from torchrl_wpo.trainers.off_policy import OffPolicyLearner
from torchrl_wpo.trainers.on_policy import CriticFreeLearner, OnPolicyLearner
from torchrl_wpo.trainers.policies import make_agent
from torchrl_wpo.trainers.progress import Progress, RandomState
from torchrl_wpo.trainers.run_folder import RunFolder
from torchrl_wpo.trainers.samplers import policy_table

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
        self._clock = time.perf_counter()
        device = find_device(cfg)
        check_logger(cfg.logger)
        self._eval_env = make_env(cfg.env, min(cfg.eval.episodes, config.MAX_EVAL_ENVS))
        base_env = make_base_env(cfg.env)
        self._mdp = (
            FiniteMDP.from_env(base_env, cfg.algo.gamma) if cfg.env.action_repeat == 1 else None
        )
        random.seed(cfg.seed)
        np.random.seed(cfg.seed % 2**32)
        torch.manual_seed(cfg.seed)
        # Acting is quicker on the CPU, and workers read this copy while the learner moves its own.
        self.acting = make_agent(cfg, self._eval_env)
        check_collector(cfg, base_env, self._mdp)
        base_env.close()
        self.agent = copy.deepcopy(self.acting).to(device)
        kind: Any = CriticFreeLearner if has_own_sampler(cfg.algo) else OnPolicyLearner
        if isinstance(cfg.algo, config.OffPolicy):
            kind = OffPolicyLearner
        try:
            self.learner = kind(cfg, self.agent, device)
        except (TypeError, ValueError) as error:  # the losses check their own options
            raise RunError(f"algo={cfg.algo.name}: {error}") from error
        self._state = {
            "agent": self.agent,
            "learner": self.learner,
            "progress": self.progress,
            "rng": RandomState(),
        }
        self._metrics = Metrics()
        self._learning = False
        self._saved_frames: int | None = None
        self._evaluation: dict[str, float] = {}

    def restore(self) -> None:
        for damaged in self.folder.checkpoints.load(self._state):
            damaged.replace(damaged.with_suffix(".damaged"))  # out of the rotation, and not lost
        self._saved_frames = self.progress.frames
        self.acting.load_state_dict(self.agent.state_dict())

    def train(self, *, resume: bool) -> dict[str, Any]:
        """Train to ``total_frames``, and return what ``result.json`` holds."""
        cfg, progress = self.cfg, self.progress
        self.folder.path.mkdir(parents=True, exist_ok=True)
        with ExitStack() as stack:
            stack.callback(self._eval_env.close)
            try:
                stack.enter_context(filelock.FileLock(self.folder.path / ".lock", timeout=0))
            except filelock.Timeout:
                raise RunError(f"Another process is training in {self.folder.path}.") from None
            if resume:
                self.restore()
            self._trainer = self._make_trainer()
            stack.callback(self._trainer.shutdown)
            stop = stack.enter_context(self._trainer.stop_on_signal())
            self._loggers = Loggers(cfg, self.folder, progress.run_id, progress.frames)
            result = None
            stack.callback(lambda: self._loggers.close(result))
            self.folder.write_config(cfg)
            self._save(needed=True)
            self._logged = (progress.frames, progress.seconds)
            self._bar = stack.enter_context(
                tqdm(
                    total=cfg.total_frames,
                    initial=progress.frames,
                    unit=self._unit,
                    disable=not cfg.progress,
                )
            )
            try:
                if progress.frames < cfg.total_frames:
                    self._trainer.train()
            except Exception as error:
                if isinstance(error, finite.NotFinite) and error.frame is None:
                    error.frame = self._trainer.collected_frames
                # A signal to the whole process group also ends the collector's workers.
                if not stop.requested or self._learning:
                    raise
            self._save(needed=True)
            if progress.frames < cfg.total_frames:
                raise Stopped(stop.signal_name)
            result = self._finish()
            return result

    @property
    def _unit(self) -> str:
        return "iteration" if getattr(self.cfg.algo, "exact", False) else "frame"

    def _make_trainer(self) -> Trainer:
        # Episodes are not saved, so a resumed run starts new ones, from another seed.
        seed = int(
            np.random.SeedSequence([self.cfg.seed, self.progress.frames]).generate_state(1)[0] >> 1
        )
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
        trainer.register_op("batch_process", self._on_batch)
        trainer.register_op("post_optim_complete_log", self._on_losses)
        trainer.register_op("post_steps", self._after_batch)
        return trainer

    def _on_batch(self, batch: TensorDictBase) -> TensorDictBase:
        self._learning = True
        if has_own_sampler(self.cfg.algo):
            finite.check_values(
                {
                    "An observation": batch["rows", "observation"],
                    "A reward": batch["rows", "value_target"],
                }
            )
            return batch
        batch = batch.reshape(-1, batch.shape[-1]).cpu()
        finite.check_batch(
            batch, self.agent.observations.keys, self.progress.frames, self.cfg.env.action_repeat
        )
        self._metrics.add_episodes(batch)
        return batch

    def _on_losses(self, count: int, losses: TensorDictBase) -> None:
        values = dict(sorted(losses.items(), key=lambda item: not item[0].startswith("loss")))
        finite.check_values(values)
        self._metrics.add(values)

    def _after_batch(self) -> None:
        cfg, progress = self.cfg, self.progress
        self.acting.load_state_dict(self.agent.state_dict())
        finite.check_values(dict(self.acting.network.state_dict()), "The policy's weight")
        self._trainer.collector.update_policy_weights_()
        before, progress.frames = progress.frames, self._trainer.collected_frames
        self._bar.update(progress.frames - before)
        last = progress.frames >= cfg.total_frames

        def due(interval: int) -> bool:
            return last or progress.frames // interval > before // interval

        evaluate = due(cfg.eval.interval or max(cfg.total_frames // 10, 1))
        if evaluate or due(cfg.log_interval):
            self._write_row(evaluate)
        if due(cfg.checkpoint.interval) and not last:
            self._save(needed=False)
        self._learning = False

    def _tick(self) -> None:
        now = time.perf_counter()
        self.progress.seconds += now - self._clock
        self._clock = now

    def _evaluate(self) -> dict[str, float]:
        returns = episode_returns(self.acting, self._eval_env, self.cfg.eval)
        self._evaluation = {
            "eval/return": float(returns.mean()),
            "eval/return_std": float(returns.std(correction=0)),
        }
        return self._evaluation

    def _write_row(self, evaluate: bool) -> None:
        row, progress = self._metrics.take(), self.progress
        if evaluate:
            row |= self._evaluate()
        if self._mdp is not None:
            row["eval/optimality_gap"] = self._mdp.gap(policy_table(self.acting))
        self._tick()
        frames, seconds = self._logged
        row["time/frames_per_second"] = (progress.frames - frames) / (progress.seconds - seconds)
        self._logged = (progress.frames, progress.seconds)
        self._loggers.log(row, progress.frames)
        shown = {**self._evaluation, **row}
        if (value := shown.get("eval/return", shown.get("train/return"))) is not None:
            self._bar.set_postfix({"return": f"{value:.1f}"}, refresh=False)

    def _save(self, *, needed: bool) -> None:
        if self._saved_frames == self.progress.frames:
            return
        self._tick()
        finite.check_values(self.learner.state_dict(), "The learner's state")
        try:
            self.folder.checkpoints.save(
                self._state, self.progress.frames, self.cfg.checkpoint.keep
            )
            self._saved_frames = self.progress.frames
        except OSError as error:
            message = f"The checkpoint at frame {self.progress.frames} was not saved: {error}. Older ones are intact."
            if needed:
                raise RunError(message) from error
            _log.warning(message)

    def _finish(self) -> dict[str, Any]:
        evaluation = self._evaluation or self._evaluate()
        self._tick()
        result = {
            "frames": self.progress.frames,
            "eval_return": evaluation["eval/return"],
            "eval_return_std": evaluation["eval/return_std"],
            "seconds": self.progress.seconds,
        }
        names = {"training": "train/return", "evaluation": "eval/return"}
        if self._mdp is not None:
            result["optimality_gap"] = self._mdp.gap(policy_table(self.acting))
            if self._unit == "iteration":
                names = {self.cfg.algo.name: "eval/optimality_gap"}
        groups = {
            label: [curve]
            for label, name in names.items()
            if (curve := self.folder.read_metric(name))
        }
        ylabel = "optimality gap" if self._unit == "iteration" else "return"
        save_curves(
            self.folder.path / "learning_curve.png",
            {self.cfg.env.name: groups},
            f"{self._unit}s",
            ylabel,
        )
        self.folder.write_result(result)
        return result
