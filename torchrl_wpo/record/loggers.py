"""Sending metrics to the run's CSV files, and to TensorBoard or Weights & Biases."""

import logging
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from torchrl.record.loggers import TensorboardLogger, WandbLogger

from torchrl_wpo._errors import require_extra
from torchrl_wpo._files import write_whole
from torchrl_wpo.record import wandb_runs
from torchrl_wpo.record.checkpoints import Progress
from torchrl_wpo.record.run_folder import RunFolder

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Destination:
    """Where metrics go beside the CSV files.

    Attributes:
        backend: ``"csv"`` for nowhere else, ``"tensorboard"`` or ``"wandb"``.
        name: the run's name in W&B.
        offline: W&B only writes files.
        keywords: further keywords of ``wandb.init``.
        settings: the run's settings, for W&B to show.
        artifact: whether W&B is given the exported policy at the end.
    """

    backend: str
    name: str
    offline: bool
    keywords: dict[str, Any]
    settings: dict[str, Any]
    artifact: bool = False

    def check(self) -> None:
        """Refuse a backend that could not be opened."""
        if self.backend == "tensorboard":
            require_extra("tensorboard", "tensorboard", "logger=tensorboard")
        if self.backend == "wandb" and not self.offline:
            wandb_runs.check_login()

    def open_wandb(self, folder: RunFolder, run_id: str) -> WandbLogger:
        return wandb_runs.open_run(self.name, folder.path, run_id, self.offline, **self.keywords)

    def send_video(self, folder: RunFolder, progress: Progress, path: Path) -> None:
        import wandb

        run = self.open_wandb(folder, progress.run_id).experiment
        run.log({"frames": progress.frames, "eval/video": wandb.Video(str(path), format="mp4")})
        run.finish()


class Loggers:
    """The CSV files, always, and one other backend. No frame gets two rows.

    A row that cannot be written, as on a full disk, waits in memory until it can.

    Args:
        destination: the other backend.
        folder: the run's folder.
        run_id: the run's id in W&B.
        frames: where the run starts. Later rows are dropped from the CSV files. The other
            backends cannot drop rows, so they get none until the run passes their last.
    """

    def __init__(
        self, destination: Destination, folder: RunFolder, run_id: str, frames: int
    ) -> None:
        self._folder, self._backend = folder, destination.backend
        self._mark = folder.path / "metrics" / f"{destination.backend}_frames.txt"
        self._sent = int(self._mark.read_text()) if self._mark.exists() else -1
        self._waiting: deque[Callable[[], None]] = deque()
        self._other: Any = None
        if destination.backend == "wandb":  # first, since it may refuse to start
            self._other = destination.open_wandb(folder, run_id)
            wandb_runs.log_config(self._other.experiment, destination.settings)
            self._other.experiment.define_metric("*", step_metric="frames")
        folder.scalars.mkdir(parents=True, exist_ok=True)
        folder.drop_metrics_after(frames)

    def log(self, metrics: dict[str, float], frames: int) -> None:
        was_behind, append = bool(self._waiting), self._folder.append_metric
        self._waiting += [partial(append, name, frames, x) for name, x in metrics.items()]
        if self._backend != "csv" and frames > self._sent:
            send = self._send_to_wandb if self._backend == "wandb" else self._send_to_tensorboard
            self._waiting.append(partial(write_whole, self._mark, str(frames)))
            self._waiting.append(partial(send, dict(metrics), frames))
        try:
            self.flush()
        except OSError as error:
            if not was_behind:
                _log.warning(f"The metrics from frame {frames} on wait to be written: {error}.")

    def flush(self) -> None:
        """Write the rows that wait, or raise ``OSError``."""
        while self._waiting:
            self._waiting[0]()
            self._waiting.popleft()

    def _send_to_wandb(self, metrics: dict[str, float], frames: int) -> None:
        self._other.experiment.log({"frames": frames, **metrics})  # log_metrics has many axes

    def _send_to_tensorboard(self, metrics: dict[str, float], frames: int) -> None:
        # A writer that has failed once writes no more, so only one that succeeds is kept.
        logger, self._other = self._other, None
        logger = logger or TensorboardLogger("tensorboard", str(self._folder.path))
        logger.log_metrics(metrics, frames)
        logger.experiment.flush()
        self._other = logger

    def log_choices(self, choices: dict[str, Any]) -> None:
        if isinstance(self._other, WandbLogger):
            wandb_runs.log_config(self._other.experiment, {"chosen": choices})

    def log_policy(self, path: Path) -> None:
        run = self._other.experiment
        run.log_artifact(str(path), name=f"policy-{run.id}", type="model")

    def close(self, result: dict[str, Any] | None) -> None:
        """``result`` is ``None`` if the run did not finish."""
        if isinstance(self._other, WandbLogger):
            self._other.experiment.summary.update(result or {})
            self._other.experiment.finish(exit_code=int(result is None))
        elif self._other is not None:
            self._other.experiment.close()
