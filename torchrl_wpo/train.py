"""Train: ``python -m torchrl_wpo.train [algo=wpo] [env.name=Pendulum-v1] [resume=RUN_DIR] ...``."""

import contextlib
import math
import os
import sys
from functools import partial

from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig

from torchrl_wpo._errors import RunError
from torchrl_wpo._signals import Stopped
from torchrl_wpo.api.training import watcher
from torchrl_wpo.cli import command
from torchrl_wpo.cli.overrides import name_experiment, overridden_paths, resumed_groups
from torchrl_wpo.runs.run import open_run
from torchrl_wpo.runs.scores import metrics_in


def _train(composed: DictConfig) -> float:
    command.register_resolvers()  # a launcher may call this in a new process
    command.show_warnings()
    job = HydraConfig.get()
    overridden, folder = overridden_paths(list(job.overrides.task)), job.runtime.output_dir
    try:
        with command.quiet_libraries():
            values = command.without_helpers(command.plain(composed), composed, job)
            name_experiment(values, job.runtime.choices, list(job.overrides.task))
            run = open_run(values, overridden, folder, watcher=partial(watcher, []))
            result = run.train()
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
    return metrics_in(result).get(f"eval/{run.cfg.eval.metric}", math.nan)  # for Hydra's sweepers


def main() -> None:
    arguments = sys.argv[1:]
    if groups := resumed_groups(arguments):  # argparse needs the overrides side by side
        at = 1 + next(i for i, argument in enumerate(arguments) if argument.startswith("resume="))
        sys.argv[at:at] = groups
    command.run_command(_train, "config")


if __name__ == "__main__":
    main()
