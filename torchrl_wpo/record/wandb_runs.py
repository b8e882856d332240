"""Opening a run in Weights & Biases, as W&B's own settings and sweeps ask."""

import os
from pathlib import Path
from typing import Any

from torchrl.record.loggers import WandbLogger

from torchrl_wpo._errors import RunError
from torchrl_wpo.record.run_folder import leaves


def wandb_settings() -> Any:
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


def check_login() -> None:
    from wandb.sdk.lib import wbauth

    settings = wandb_settings()
    if settings.mode in ("offline", "dryrun", "disabled"):
        return
    if settings.api_key or settings.identity_token_file:
        return
    host = settings.base_url
    if not (wbauth.session_credentials(host=host) or wbauth.read_netrc_auth(host=host)):
        raise RunError("W&B has no login: run `wandb login`, or set WANDB_MODE=offline.")


def open_run(name: str, folder: Path, run_id: str, offline: bool, **keywords: Any) -> WandbLogger:
    """``keywords`` are those of ``wandb.init``."""
    import wandb

    settings = wandb_settings()
    if offline and settings.mode != "disabled":
        keywords["mode"] = "offline"  # TorchRL's own keyword would set it for every later run
    try:
        return WandbLogger(
            name,
            save_dir=os.environ.get("WANDB_DIR") or folder,
            id=run_id,
            resume=settings.resume or "allow",
            log_env_packages=False,
            **keywords,
        )
    except wandb.Error as error:
        raise RunError(f"W&B could not start: {error}") from error


def log_config(run: Any, values: dict[str, Any]) -> None:
    """A sweep over ``algo`` holds that key, so the section below it goes under dotted keys."""
    run.config.update(values, allow_val_change=True)
    for key, value in values.items():
        if isinstance(value, dict) and run.config.get(key) != value:
            dotted = {".".join(path): inner for path, inner in leaves([key], value)}
            run.config.update(dotted, allow_val_change=True)
