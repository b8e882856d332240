"""Train: ``python -m torchrl_wpo.train [algo=wpo] [env.name=Pendulum-v1] [resume=RUN_DIR] ...``."""

import contextlib
import sys

from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig

from torchrl_wpo import _command, _resume
from torchrl_wpo.trainers import config
from torchrl_wpo.trainers.errors import RunError
from torchrl_wpo.trainers.run import Run, Stopped
from torchrl_wpo.trainers.run_folder import RunFolder


def _train(composed: DictConfig) -> float:
    _command.register_resolvers()  # a launcher may call this in a new process
    _command.show_warnings()
    values = _command.plain(composed)
    resume = values.pop("resume", None)
    folder = RunFolder(HydraConfig.get().runtime.output_dir if resume is None else str(resume))
    try:
        if resume is not None:
            folder.require_checkpoint("resume")
            cfg = _resume.resumed_config(folder, values, list(HydraConfig.get().overrides.task))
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
    arguments = sys.argv[1:]
    if groups := _resume.saved_groups(arguments):  # argparse needs the overrides side by side
        at = 1 + next(i for i, argument in enumerate(arguments) if argument.startswith("resume="))
        sys.argv[at:at] = groups
    _command.run_command(_train, "config")


if __name__ == "__main__":
    main()
