"""Sending metrics to the run's CSV files, and to TensorBoard or Weights & Biases."""

import os
from pathlib import Path
from typing import Any

from torchrl.record.loggers import CSVLogger, TensorboardLogger, WandbLogger

from torchrl_wpo.trainers import config
from torchrl_wpo.trainers.errors import RunError, require_extra
from torchrl_wpo.trainers.progress import Progress
from torchrl_wpo.trainers.run_folder import RunFolder, write_whole


def check_logger(cfg: config.Logger) -> None:
    if cfg.backend == "tensorboard":
        require_extra("tensorboard", "tensorboard", "logger=tensorboard")
    if cfg.backend == "wandb" and not _offline(cfg):
        from wandb.sdk.lib import wbauth

        host = os.environ.get("WANDB_BASE_URL", "https://api.wandb.ai")
        named = any(os.environ.get(name) for name in ("WANDB_API_KEY", "WANDB_IDENTITY_TOKEN_FILE"))
        if not (named or wbauth.read_netrc_auth(host=host)):
            raise RunError("W&B has no login: run `wandb login`, or set WANDB_MODE=offline.")


def _offline(cfg: config.Logger) -> bool:
    return cfg.offline or os.environ.get("WANDB_MODE") in ("offline", "dryrun", "disabled")


def open_wandb(cfg: config.Config, folder: RunFolder, run_id: str) -> WandbLogger:
    import wandb

    logger = cfg.logger
    try:
        return WandbLogger(
            logger.name or f"{cfg.algo.name}-{cfg.env.title}-{cfg.seed}",
            save_dir=folder.path,
            id=run_id,
            log_env_packages=False,
            # offline=True would set WANDB_MODE for every later run of a sweep.
            **({"mode": "offline"} if logger.offline else {}),
            **logger.model_dump(include={"project", "entity", "group", "tags"}),
        )
    except wandb.Error as error:
        raise RunError(f"W&B could not start: {error}") from error


def send_video(cfg: config.Config, folder: RunFolder, progress: Progress, path: Path) -> None:
    import wandb

    run = open_wandb(cfg, folder, progress.run_id).experiment
    run.log({"frames": progress.frames, "eval/video": wandb.Video(str(path), format="mp4")})
    run.finish()


class Loggers:
    """The CSV files, always, and the config's other backend. No frame gets two rows.

    Args:
        cfg: the config.
        folder: the run's folder.
        run_id: the run's id in W&B.
        frames: where the run starts. Later rows are dropped from the CSV files. The other
            backends cannot drop rows, so they get none until the run passes their last.
    """

    def __init__(self, cfg: config.Config, folder: RunFolder, run_id: str, frames: int) -> None:
        folder.drop_metrics_after(frames)
        self._csv = CSVLogger("metrics", str(folder.path))
        self._mark = folder.path / "metrics" / f"{cfg.logger.backend}_frames.txt"
        self._sent = int(self._mark.read_text()) if self._mark.exists() else -1
        self._other: Any = None
        if cfg.logger.backend == "tensorboard":
            self._other = TensorboardLogger("tensorboard", str(folder.path))
        elif cfg.logger.backend == "wandb":
            self._other = open_wandb(cfg, folder, run_id)
            self._other.log_hparams(cfg.model_dump(exclude_unset=True))
            self._other.experiment.define_metric("*", step_metric="frames")

    def log(self, metrics: dict[str, float], frames: int) -> None:
        self._csv.log_metrics(metrics, frames)
        self._csv.experiment.scalars.clear()  # it would keep every row in memory
        if self._other is None or frames <= self._sent:
            return
        write_whole(self._mark, str(frames))
        if isinstance(self._other, WandbLogger):  # its log_metrics has an axis for each prefix
            self._other.experiment.log({"frames": frames, **metrics})
        else:
            self._other.log_metrics(metrics, frames)
            self._other.experiment.flush()

    def close(self, result: dict[str, Any] | None) -> None:
        """``result`` is ``None`` if the run did not finish."""
        for file in self._csv.experiment.files.values():
            file.close()
        if isinstance(self._other, WandbLogger):
            self._other.experiment.summary.update(result or {})
            self._other.experiment.finish(exit_code=int(result is None))
        elif self._other is not None:
            self._other.experiment.close()
