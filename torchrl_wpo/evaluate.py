"""Evaluate: ``python -m torchrl_wpo.evaluate run=RUN_DIR [video=true] [export=true] ...``."""

from omegaconf import DictConfig

from torchrl_wpo.cli import command
from torchrl_wpo.runs.evaluation import evaluate_run


def _evaluate(composed: DictConfig) -> None:
    command.show_warnings()
    with command.quiet_libraries():
        for line in evaluate_run(command.plain(composed)):
            print(line)


def main() -> None:
    command.run_command(_evaluate, "evaluate")


if __name__ == "__main__":
    main()
