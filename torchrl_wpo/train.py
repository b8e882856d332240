"""Train: ``python -m torchrl_wpo.train [algo=wpo] [env.name=Pendulum-v1] [resume=RUN_DIR] ...``."""

import contextlib
import sys
from typing import Any

from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.overrides_parser import OverridesParser
from omegaconf import DictConfig

from torchrl_wpo import _command
from torchrl_wpo.trainers import config
from torchrl_wpo.trainers.errors import RunError
from torchrl_wpo.trainers.run import Run, Stopped
from torchrl_wpo.trainers.run_folder import RunFolder

_MAY_CHANGE_ON_RESUME = (
    "total_frames",
    "device",
    "progress",
    "log_interval",
    "checkpoint",
    "collector",
    "eval",
    "logger",
    "update",
)


def _resumed_config(folder: RunFolder, composed: dict[str, Any]) -> config.Config:
    """The run's own config, with those of the command's overrides that may change."""
    values = folder.read_config().model_dump(exclude_unset=True)
    for override in OverridesParser.create().parse_overrides(
        list(HydraConfig.get().overrides.task)
    ):
        key = override.key_or_group
        *parents, leaf = key.split(".")
        if key == "resume" or key.split(".")[0] not in values:  # such as an experiment's name
            continue
        given, saved = composed, values
        for parent in parents:
            given, saved = given[parent], saved.setdefault(parent, {})
        if key.split(".")[0] in _MAY_CHANGE_ON_RESUME:
            saved[leaf] = given.get(leaf)
            continue
        # A pre-empted job repeats its whole command line, so what stays equal is accepted.
        new, old = given.get(leaf), saved.get(leaf)
        if key in ("algo", "policy"):
            new, old = given[leaf]["name"], saved[leaf]["name"]
        if new != old:
            raise RunError(
                f"{key} is {old} in this run, and cannot change on resume. "
                f"These can: {', '.join(_MAY_CHANGE_ON_RESUME)}."
            )
    return config.parse(config.Config, values)


def _train(composed: DictConfig) -> float:
    _command.register_resolvers()  # a launcher may call this in a new process
    _command.show_warnings()
    values = _command.plain(composed)
    resume = values.pop("resume", None)
    folder = RunFolder(HydraConfig.get().runtime.output_dir if resume is None else str(resume))
    try:
        if resume is not None:
            folder.require_checkpoint("resume")
            cfg = _resumed_config(folder, values)
        elif folder.holds_run():
            raise RunError(
                f"{folder.path} already holds a run: go on with resume={folder.path}, "
                "or choose another hydra.run.dir."
            )
        else:
            cfg = config.parse(config.Config, values)
        result = Run(cfg, folder).train(resume=resume is not None)
    except Stopped as stop:
        print(
            f"{stop} stopped the run, and it is saved. Go on with resume={folder.path}",
            file=sys.stderr,
        )
        sys.exit(stop.status)
    except RunError:
        if resume is None:
            with contextlib.suppress(OSError):
                folder.path.rmdir()  # Hydra made it, and it is still empty
        raise
    print(", ".join(f"{name} {value:.7g}" for name, value in result.items()) + f"\n{folder.path}")
    return float(result["eval_return"])  # for Hydra's sweepers


def main() -> None:
    _command.run_command(_train, "config")


if __name__ == "__main__":
    main()
