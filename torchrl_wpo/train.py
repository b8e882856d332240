"""Train: ``python -m torchrl_wpo.train [algo=wpo] [env.name=Pendulum-v1] [resume=RUN_DIR] ...``."""

import contextlib
import sys

from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig

from torchrl_wpo._errors import RunError
from torchrl_wpo.builders.config import parse_config
from torchrl_wpo.builders.resume import resumed_config
from torchrl_wpo.builders.run import Run
from torchrl_wpo.builders.saved_run import SavedRun
from torchrl_wpo.cli import command
from torchrl_wpo.cli.overrides import overridden_paths, resumed_groups
from torchrl_wpo.trainers.loop import Stopped


def _train(composed: DictConfig) -> float:
    command.register_resolvers()  # a launcher may call this in a new process
    command.show_warnings()
    values = command.plain(composed)
    resume = values.pop("resume", None)
    folder = SavedRun(HydraConfig.get().runtime.output_dir if resume is None else str(resume))
    try:
        if resume is not None:
            folder.require_checkpoint("resume")
            cfg = resumed_config(
                folder, values, overridden_paths(list(HydraConfig.get().overrides.task))
            )
        elif folder.holds_run():
            raise RunError(
                f"{folder.path} already holds a run: go on with resume={folder.path}, "
                "or choose another hydra.run.dir."
            )
        else:
            cfg = parse_config(values)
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
    arguments = sys.argv[1:]
    if groups := resumed_groups(arguments):  # argparse needs the overrides side by side
        at = 1 + next(i for i, argument in enumerate(arguments) if argument.startswith("resume="))
        sys.argv[at:at] = groups
    command.run_command(_train, "config")


if __name__ == "__main__":
    main()
