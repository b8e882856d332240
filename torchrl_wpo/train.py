"""Train: ``python -m torchrl_wpo.train [algo=wpo] [env.name=Pendulum-v1] [resume=RUN_DIR] ...``."""

import contextlib
import math
import os
import sys
from functools import partial
from pathlib import Path
from typing import Any

from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode
from omegaconf import DictConfig

from torchrl_wpo._errors import RunError
from torchrl_wpo._signals import Stopped
from torchrl_wpo.api.training import watcher
from torchrl_wpo.cli import command
from torchrl_wpo.cli.overrides import (
    from_an_agent,
    name_experiment,
    overridden_paths,
    resumed_groups,
)
from torchrl_wpo.runs.requeue import Job
from torchrl_wpo.runs.run import open_run
from torchrl_wpo.runs.scores import metrics_in


def _from_the_shell(values: dict[str, Any], shell: str) -> None:
    """Under ``hydra.job.chdir``, a relative path still means what it did where it was typed."""
    if shell == os.getcwd():
        return
    places = [(values, key) for key in ("resume", "init_from", "demonstrations")]
    for section, key in [*places, (values["env"], "name"), (values["eval"]["env"], "name")]:
        path = Path(shell, name := str(section[key]))
        if section[key] and path.exists() and (key != "name" or name.endswith(".npz")):
            section[key] = str(path)


def _remove_if_empty(folder: Path) -> None:
    """Hydra makes a job's folder before we know whether it is needed."""
    with contextlib.suppress(OSError):
        folder.rmdir()


def _train(composed: DictConfig) -> float:
    command.register_resolvers()  # a launcher may call this in a new process
    command.show_warnings()
    job = HydraConfig.get()
    overridden, folder = overridden_paths(list(job.overrides.task)), Path(job.runtime.output_dir)
    try:
        with command.quiet_libraries():
            values = command.without_helpers(command.plain(composed), composed, job)
            name_experiment(values, job.runtime.choices, list(job.overrides.task))
            _from_the_shell(values, job.runtime.cwd)
            in_sweep, metric = job.mode == RunMode.MULTIRUN, str(values["eval"]["metric"])
            if in_sweep and job.job.num:  # only the first job may take the id of a W&B trial
                os.environ.pop("WANDB_RUN_ID", None)
            this = Job(values, in_sweep=in_sweep)
            if in_sweep and (own := this.folder_in_sweep(folder)) != folder:
                _remove_if_empty(folder)
                folder = own
            if (result := this.result(folder)) is None:
                watch = partial(watcher, [])
                run = open_run(values, overridden, folder, watcher=watch, in_sweep=in_sweep)
                result, folder, metric = run.train(), run.folder.path, run.cfg.eval.metric
    except Stopped as stop:
        print(stop, file=sys.stderr)
        sys.exit(stop.status)
    except RunError:
        if composed.get("resume") is None:
            _remove_if_empty(folder)
        raise
    print(", ".join(f"{name} {value:.7g}" for name, value in result.items()))
    print(folder)
    return metrics_in(result).get(f"eval/{metric.removeprefix('eval/')}", math.nan)  # for a sweeper


def main() -> None:
    try:
        arguments = sys.argv[1:] = [x for given in sys.argv[1:] for x in from_an_agent(given)]
    except RunError as error:
        command.fail(error)
    if groups := resumed_groups(arguments):  # argparse needs the overrides side by side
        at = 1 + next(i for i, argument in enumerate(arguments) if argument.startswith("resume="))
        sys.argv[at:at] = groups
    command.run_command(_train, "config")


if __name__ == "__main__":
    main()
