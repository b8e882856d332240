"""Train: ``python -m torchrl_wpo.train [algo=wpo] [env.name=Pendulum-v1] [resume=RUN_DIR] ...``."""

import contextlib
import logging
import os
import sys
from pathlib import Path
from typing import Any

from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig

from torchrl_wpo._errors import RunError
from torchrl_wpo.cli import command
from torchrl_wpo.cli.overrides import overridden_paths, resumed_groups
from torchrl_wpo.runs.start import open_run
from torchrl_wpo.trainers.signals import Stopped

_log = logging.getLogger("torchrl_wpo")


def _warn_if_shadowed(job: Any) -> None:
    """Hydra looks in ``--config-dir`` last, and would take our file of the same name in silence."""
    name = job.job.config_name.removesuffix(".yaml") + ".yaml"
    sources = {source.provider: Path(source.path) for source in job.runtime.config_sources}
    own = sources.get("command-line")
    if (
        own
        and own != sources["main"] == command.CONF
        and name == "config.yaml"
        and (own / name).exists()
    ):
        _log.warning(
            f"{own / name} is not read, since our config has that name too. To use it, give "
            "its folder as --config-path in place of --config-dir."
        )


def _train(composed: DictConfig) -> float:
    command.register_resolvers()  # a launcher may call this in a new process
    command.show_warnings()
    job = HydraConfig.get()
    overridden, folder = overridden_paths(list(job.overrides.task)), job.runtime.output_dir
    try:
        with command.quiet_libraries():
            _warn_if_shadowed(job)
            values = command.without_helpers(command.plain(composed), composed, job)
            run = open_run(values, overridden, folder)
            result = run.train(resume=run.resumes)
    except Stopped as stop:
        print(stop, file=sys.stderr)
        sys.exit(stop.status)
    except RunError:
        if composed.get("resume") is None:
            with contextlib.suppress(OSError):
                os.rmdir(folder)  # Hydra made it, and it is still empty
        raise
    print(", ".join(f"{name} {value:.7g}" for name, value in result.items()))
    print(run.folder.path)
    return float(result["eval_return"])  # for Hydra's sweepers


def main() -> None:
    arguments = sys.argv[1:]
    if groups := resumed_groups(arguments):  # argparse needs the overrides side by side
        at = 1 + next(i for i, argument in enumerate(arguments) if argument.startswith("resume="))
        sys.argv[at:at] = groups
    command.run_command(_train, "config")


if __name__ == "__main__":
    main()
