"""Sending metrics to the run's CSV files, and to TensorBoard or Weights & Biases."""

import itertools
import logging
import os
import threading
from collections import deque
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from torchrl.record.loggers import TensorboardLogger, WandbLogger

from torchrl_wpo import _signals
from torchrl_wpo._errors import RunError, require_extra
from torchrl_wpo._files import write_whole
from torchrl_wpo._schema import leaves
from torchrl_wpo.record.checkpoints import Progress
from torchrl_wpo.record.run_folder import RunFolder
from torchrl_wpo.runs.config import Config, LoggerConfig

_log = logging.getLogger(__name__)
_PATIENCE = 20  # seconds for W&B to send its last rows, once a signal has come
_GIF_FRAMES = 100
_used_ids: set[str] = set()


def _wandb_settings() -> Any:
    """What W&B's settings files and variables say now. It starts nothing."""
    import wandb

    folder = Path(os.environ.get("WANDB_CONFIG_DIR") or "~/.config/wandb").expanduser()
    settings = wandb.Settings(settings_system=str(folder / "settings"))
    try:
        settings.update_from_system_settings()
        settings.update_from_env_vars(dict(os.environ))
    except (ValueError, wandb.Error) as error:
        raise RunError(f"A setting of W&B is not valid: {error}") from error
    return settings


def check_logger(logger: LoggerConfig) -> None:
    """Refuse one that could not be opened.

    What W&B's variables say goes into the config, so that any shell can resume the same run.
    """
    if logger.backend == "tensorboard":
        require_extra("tensorboard", "tensorboard", "logger=tensorboard")
    if logger.backend != "wandb":
        return
    from wandb.sdk.lib import wbauth

    settings = _wandb_settings()
    for key in ("project", "entity"):
        # W&B keeps a sweep's runs in the sweep's project, whatever they ask for.
        if (value := getattr(settings, key)) and (settings.sweep_id or not getattr(logger, key)):
            setattr(logger, key, value)
    logger.name = logger.name or settings.run_name
    logger.group = logger.group or settings.run_group
    logger.tags = logger.tags or list(settings.run_tags or ())
    is_offline = logger.offline or settings.mode in ("offline", "dryrun", "disabled")
    if is_offline or settings.api_key or settings.identity_token_file:
        return
    host = settings.base_url
    if not (wbauth.session_credentials(host=host) or wbauth.read_netrc_auth(host=host)):
        raise RunError("W&B has no login: run `wandb login`, or set WANDB_MODE=offline.")


def _open_wandb(cfg: Config, folder: RunFolder, progress: Progress) -> tuple[Any, bool]:
    """The W&B run, and whether it is ours to finish. Its id goes into ``progress``."""
    import wandb

    is_ours = wandb.run is None
    given = os.environ.get("WANDB_RUN_ID")  # a sweep's agent sets one for its whole trial
    if given and given not in _used_ids and not progress.frames:
        progress.run_id = given
    if is_ours and given and given != progress.run_id:  # in a sweep, W&B would insist on that one
        wandb.teardown()
        wandb.setup(wandb.Settings(run_id=progress.run_id))
    run = wandb.run or _start_wandb(cfg, folder, progress.run_id)
    progress.run_id = run.id
    _used_ids.add(run.id)
    return run, is_ours


def _start_wandb(cfg: Config, folder: RunFolder, run_id: str) -> Any:
    import wandb

    logger, settings = cfg.logger, _wandb_settings()
    keywords = logger.model_dump(include={"project", "entity", "tags"})
    if logger.offline and settings.mode != "disabled":
        keywords["mode"] = "offline"  # TorchRL's own keyword would set it for every later run
    parts = (cfg.experiment, cfg.algo.name, cfg.env.title, str(cfg.seed))
    try:
        return WandbLogger(
            logger.name or "-".join(filter(None, parts)),
            save_dir=os.environ.get("WANDB_DIR") or folder.path,
            id=run_id,
            resume=settings.resume or "allow",
            group=logger.group or cfg.experiment,
            log_env_packages=False,
            **keywords,
        ).experiment
    except wandb.Error as error:
        raise RunError(f"W&B could not start: {error}") from error


def send_video(cfg: Config, folder: RunFolder, progress: Progress, path: Path) -> None:
    import wandb

    run, is_ours = _open_wandb(cfg, folder, progress)
    run.log({"frames": progress.frames, "eval/video": wandb.Video(str(path), format="mp4")})
    if is_ours:
        run.finish()


def _add_gif(writer: Any, path: Path, frames: int) -> None:
    """TensorBoard shows a video as a GIF. Its writer's own method needs an old MoviePy."""
    import imageio
    from tensorboard.compat.proto.summary_pb2 import Summary

    reader: Any
    with imageio.get_reader(path) as reader:
        stride = -(-reader.count_frames() // _GIF_FRAMES)
        images = list(itertools.islice(reader.iter_data(), 0, None, stride))
    gif = imageio.mimwrite("<bytes>", images, "gif", duration=33 * stride, loop=0)
    value = Summary.Value(tag="eval/video", image=Summary.Image(encoded_image_string=gif))
    writer.file_writer.add_summary(Summary(value=[value]), frames)


def is_media(value: Any) -> bool:
    return any(kind.__module__.startswith("wandb.") for kind in type(value).__mro__)


def _finish(run: Any, exit_code: int) -> None:
    """With no network it would wait for ever, and a scheduler's warning would go unanswered."""
    finishing = threading.Thread(target=run.finish, args=(exit_code,), daemon=True)
    finishing.start()
    while finishing.is_alive() and not _signals.received():
        finishing.join(0.1)
    finishing.join(_PATIENCE)
    if finishing.is_alive():
        _log.warning("W&B has not sent all of the run. `wandb sync` can send the rest.")


class Loggers:
    """The CSV files, always, and the config's other backend. No frame gets two rows.

    Rows after the frame of ``progress`` are dropped from the CSV files. The other backends cannot
    drop rows, so they get none until the run passes their last. A row that cannot be written, as on
    a full disk, waits in memory until it can.
    """

    def __init__(self, cfg: Config, folder: RunFolder, progress: Progress) -> None:
        self._folder, self._backend = folder, cfg.logger.backend
        self._mark = folder.path / "metrics" / f"{self._backend}_frames.txt"
        self._sent = int(self._mark.read_text()) if self._mark.exists() else -1
        self._waiting: deque[Callable[[], None]] = deque()
        self._tensorboard: Any = None
        self._wandb: Any = None
        if self._backend == "wandb":  # first, since it may refuse to start
            self._wandb, self._finishes = _open_wandb(cfg, folder, progress)
            env = cfg.env.model_dump() | {"name": cfg.env.title}
            self.log_config(cfg.model_dump(exclude_unset=True) | {"env": env})
            self._wandb.define_metric("*", step_metric="frames")
        folder.scalars.mkdir(parents=True, exist_ok=True)
        folder.drop_metrics_after(progress.frames)

    def log(self, metrics: dict[str, Any], frames: int) -> None:
        """Any of W&B's media are taken out of ``metrics``. Only W&B gets them."""
        media = {name: metrics.pop(name) for name, x in list(metrics.items()) if is_media(x)}
        was_behind, append = bool(self._waiting), self._folder.append_metric
        self._waiting += [partial(append, name, frames, x) for name, x in metrics.items()]
        if self._backend != "csv" and frames > self._sent:
            self._waiting.append(partial(write_whole, self._mark, str(frames)))
            self._waiting.append(partial(self._send, dict(metrics), media, frames))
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

    def _send(self, metrics: dict[str, float], media: dict[str, Any], frames: int) -> None:
        is_filmed = (video := self._folder.video(frames)).exists()
        if self._wandb is not None:
            import wandb

            if is_filmed:
                media["eval/video"] = wandb.Video(str(video), format="mp4")
            self._wandb.log({"frames": frames} | metrics | media)  # TorchRL's has many axes
            return
        # A writer that has failed once writes no more, so only one that succeeds is kept.
        logger, self._tensorboard = self._tensorboard, None
        logger = logger or TensorboardLogger("tensorboard", str(self._folder.path))
        logger.log_metrics(metrics, frames)
        if is_filmed:
            _add_gif(logger.experiment, video, frames)
        logger.experiment.flush()
        self._tensorboard = logger

    def log_config(self, values: dict[str, Any]) -> None:
        """A sweep over ``algo`` holds that key, so the section below it goes under dotted keys."""
        if self._wandb is None:
            return
        config = self._wandb.config
        config.update(values, allow_val_change=True)
        for key, value in values.items():
            if isinstance(value, dict) and config.get(key) != value:
                dotted = {".".join(path): inner for path, inner in leaves([key], value)}
                config.update(dotted, allow_val_change=True)

    def log_policy(self, path: Path) -> None:
        self._wandb.log_artifact(str(path), name=f"policy-{self._wandb.id}", type="model")

    def close(self, result: dict[str, Any] | None) -> None:
        """``result`` is ``None`` if the run did not finish."""
        if self._wandb is not None:
            self._wandb.summary.update(result or {})
            if self._finishes:
                _finish(self._wandb, int(result is None))
        elif self._tensorboard is not None:
            self._tensorboard.experiment.close()
