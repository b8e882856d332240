"""A trained policy as a user holds it, and loading one from a run."""

import copy
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from torchrl_wpo.agent.agent import Agent
from torchrl_wpo.agent.deployed import Deployed
from torchrl_wpo.cli.command import quiet_libraries
from torchrl_wpo.config.parsing import parse_config
from torchrl_wpo.config.schema import Config
from torchrl_wpo.record.export import export_policy, signature
from torchrl_wpo.runs.saved_run import SavedRun, evaluate_agent, load_agent
from torchrl_wpo.runs.user_objects import UserObjects


class Policy(Deployed):
    """What ``fit`` and ``load`` give. It is a ``TensorDictModule`` over raw observations.

    Use :meth:`predict` in a loop of your own, or give the policy to ``env.rollout``.
    """

    def __init__(self, agent: Agent, cfg: Config, *, trust: bool) -> None:
        super().__init__(agent)
        self._cfg, self._trust = cfg, trust

    def __getstate__(self) -> dict[str, Any]:
        """What the run was given from Python is left out, since it may be a lambda."""
        return super().__getstate__() | {"_cfg": parse_config(self._cfg.model_dump())}

    def evaluate(
        self, env: Any = None, *, episodes: int | None = None, seed: int | None = None
    ) -> np.ndarray:
        """The return of each of some deterministic episodes.

        Args:
            env: as for ``fit``. The default is the run's own. The run's ``env.wrappers`` and
                ``env.action_repeat`` apply to it.

        Keyword Args:
            episodes: how many. The default is the run's ``eval.episodes``.
            seed: the first one's seed. The default is the run's ``eval.seed``.
        """
        options = {"episodes": episodes, "seed": seed}
        returns = evaluate_agent(self._on_the_cpu(), self._cfg, env, options, self._trust)
        return returns.numpy()

    def export(self, path: str | PathLike[str]) -> list[str]:
        """Write a ``.pt2`` file, which needs only torch, or an ``.onnx`` file.

        Returns:
            The names of the file's inputs, in the order in which it takes them.
        """
        with quiet_libraries():
            export_policy(self._on_the_cpu(), Path(path).expanduser())
        return list(signature(self.module))

    def _on_the_cpu(self) -> Agent:
        return copy.deepcopy(self.module).cpu()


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
