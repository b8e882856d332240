"""Loading a saved run's policy."""

from os import PathLike
from typing import Any

from torchrl_wpo.api.policy import Policy
from torchrl_wpo.runs.saved_policy import load_agent
from torchrl_wpo.runs.saved_run import SavedRun
from torchrl_wpo.runs.user_objects import UserObjects


def load(
    folder: str | PathLike[str],
    checkpoint: str = "last",
    *,
    trust: bool = False,
    encoder: Any = None,
) -> Policy:
    """The policy of a run, on the CPU. The run's environment is not made.

    Args:
        folder: the run's folder.
        checkpoint: ``"last"``, or ``"best"`` for the one with the highest evaluation.

    Keyword Args:
        trust: allow the run to execute code, which it needs to if it has its own encoder or
            policy family. Only set this for a run that you would trust as a program.
        encoder: the encoder that the run was trained with. Giving it needs no trust.
    """
    run = SavedRun(folder)
    run.require_checkpoint("folder")
    cfg = run.read_config()
    UserObjects(encoder=encoder).attach(cfg)
    return Policy(load_agent(run, cfg, checkpoint, trust), cfg, trust=trust)
