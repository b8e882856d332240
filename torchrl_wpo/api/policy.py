"""A trained policy as a user holds it, and loading one from a run."""

import copy
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from torchrl_wpo.agent.agent import Agent
from torchrl_wpo.agent.deployed import Deployed
from torchrl_wpo.cli.command import quiet_libraries
from torchrl_wpo.envs.statistics import fix_statistics
from torchrl_wpo.record.export import export_policy, signature
from torchrl_wpo.runs.config import Config, parse_config
from torchrl_wpo.runs.saved_run import SavedRun, evaluate_agent, load_agent, with_episodes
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
        """The task's own return in each of some deterministic episodes.

        Args:
            env: as for ``fit``. The default is the task on which the run is evaluated. That task's
                wrappers and ``env.action_repeat`` apply to it.

        Keyword Args:
            episodes: how many. The default is the run's ``eval.episodes``.
            seed: the seed of the first one's reset. The default is the run's ``eval.seed``.
        """
        cfg = with_episodes(self._cfg, episodes, seed)
        agent = copy.deepcopy(self.module).cpu()
        return evaluate_agent(agent, cfg, env, self._trust)[:episodes].numpy()

    def set_statistics(self, env: Any) -> None:
        """Give the normalising wrappers of ``env`` the statistics of training, and freeze them.

        Call it before you play in a loop of your own. :meth:`evaluate` needs no such call.
        """
        fix_statistics(env, self.module.statistics)

    def export(self, path: str | PathLike[str], *, float32: bool = False) -> list[str]:
        """Write a ``.pt2`` file, which needs only torch, or an ``.onnx`` file.

        Keyword Args:
            float32: the ONNX file takes, holds and gives no float64, even if the task does.

        Returns:
            The names of the file's inputs, in the order in which it takes them.
        """
        with quiet_libraries():
            export_policy(self.module, Path(path).expanduser(), float32)
        return list(signature(self.module))


def load(
    folder: str | PathLike[str],
    checkpoint: str = "last",
    *,
    trust: bool = False,
    encoder: Any = None,
    actor: Any = None,
) -> Policy:
    """The policy of a run, on the CPU. The run's environment is not made.

    Args:
        folder: the run's folder.
        checkpoint: ``"last"``, or ``"best"`` for the one with the best evaluation.

    Keyword Args:
        trust: allow the run to execute code, which it needs to if it has its own encoder, actor
            or policy family. Only set this for a run that you would trust as a program.
        encoder: the encoder that the run was trained with. Giving it needs no trust.
        actor: the same for its actor.
    """
    run = SavedRun(folder)
    run.require_checkpoint("folder", checkpoint)
    cfg = run.read_config()
    UserObjects(encoder=encoder, actor=actor).attach(cfg)
    return Policy(load_agent(run, cfg, checkpoint, trust)[0], cfg, trust=trust)
