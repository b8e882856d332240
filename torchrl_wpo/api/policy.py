"""A trained policy as a user holds it, and loading one from a run."""

import copy
from collections.abc import Callable
from functools import cache, partial
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import torch

from torchrl_wpo._errors import RunError
from torchrl_wpo.agent.agent import Agent
from torchrl_wpo.agent.deployed import Deployed
from torchrl_wpo.cli.command import quiet_libraries
from torchrl_wpo.envs.demonstrations import checked_actions
from torchrl_wpo.envs.statistics import fix_statistics
from torchrl_wpo.learners.base import Learner
from torchrl_wpo.record.export import export_policy, signature
from torchrl_wpo.runs.config import Config, parse_config
from torchrl_wpo.runs.saved_run import (
    SavedRun,
    evaluate_agent,
    load_agent,
    load_learner,
    with_episodes,
)
from torchrl_wpo.runs.user_objects import UserObjects


class Policy(Deployed):
    """What ``fit`` and ``load`` give. It is a ``TensorDictModule`` over raw observations.

    Use :meth:`predict` in a loop of your own, or give the policy to ``env.rollout``.
    """

    def __init__(
        self, agent: Agent, cfg: Config, learner: Callable[[], Learner] | None, *, trust: bool
    ) -> None:
        super().__init__(agent)
        self._cfg, self._trust, self._learner = cfg, trust, learner and cache(learner)

    @torch.no_grad()
    def distribution(self, observation: Any) -> Any:
        """The torch distribution of the action, for observations as :meth:`predict` takes them.

        It has one batch dimension, and the policy's own units: a vector lies between −1 and 1, and
        choices count from 0. A hybrid action has a pair, for its vector and for its choices.
        """
        agent, read = self.module, self.module.observations
        arrays = self._rows_of(observation, read.fields)[0]
        parts, _ = agent.distributions(agent.unrounded(read(*arrays)), read.images(*arrays))
        return parts[0] if len(parts) == 1 else tuple(parts)

    @torch.no_grad()
    def value(self, observation: Any, action: Any = None) -> Any:
        """The critic's estimate of the discounted return, for one observation or a batch.

        Args:
            observation: as for :meth:`predict`, with any arrays that only the critic reads.
            action: for ``wpo`` and ``sac``, the first action, as :meth:`predict` gives it. The
                default is the likeliest. Their estimate includes the entropy's bonus.
        """
        if self._learner is None:
            raise RunError("The best checkpoint and a copied policy hold no critic: load the last.")
        if not (learner := self._learner()).has_values:
            raise RunError(
                "Values need a critic that has trained, has no memory, and is of our losses."
            )
        agent, kind = self.module, self._spaces.action
        arrays, batch = self._rows_of(observation, self._spaces.fields)
        taken = agent(*agent.observations.select(arrays))
        if action is not None:
            flat = [
                x.reshape(len(taken), -1).double()
                for x in checked_actions(action, len(taken), kind)
            ]
            taken = torch.cat(flat, -1).reshape(taken.shape).to(taken)
        return learner.values(arrays, taken).reshape(batch).numpy(force=True)[()]

    def __getstate__(self) -> dict[str, Any]:
        """What the run was given from Python is left out, since it may be a lambda."""
        return super().__getstate__() | {
            "_cfg": parse_config(self._cfg.model_dump()),
            "_learner": None,
        }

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


def _locate(
    folder: str | PathLike[str], checkpoint: str | PathLike[str]
) -> tuple[SavedRun, Path | None]:
    """The run, and the checkpoint's file if either argument names one."""
    run = SavedRun(folder)
    if run.path.is_file():
        above = run.path.parent
        return SavedRun(above.parent if above.name == "checkpoints" else above), run.path
    if checkpoint in ("last", "best"):
        return run, None
    named = Path(checkpoint).expanduser(), run.checkpoints.folder / checkpoint
    return run, next(filter(Path.is_file, named), None)


def load(
    folder: str | PathLike[str],
    checkpoint: str | PathLike[str] = "last",
    *,
    trust: bool = False,
    encoder: Any = None,
    actor: Any = None,
) -> Policy:
    """The policy of a run, on the CPU. The run's environment is not made.

    Args:
        folder: the run's folder, or the path of a checkpoint in it.
        checkpoint: ``"last"``, ``"best"`` for the one with the best evaluation, or such a path.

    Keyword Args:
        trust: allow the run to execute code, which it needs to if it has its own encoder, actor
            or policy family. Only set this for a run that you would trust as a program.
        encoder: the encoder that the run was trained with. Giving it needs no trust.
        actor: the same for its actor.
    """
    run, file = _locate(folder, checkpoint)
    if file is not None:
        checkpoint = "best" if file.resolve() == run.checkpoints.best.resolve() else "last"
        run.checkpoints.only = file
    run.require_checkpoint("folder", str(checkpoint))
    cfg = run.read_config()
    UserObjects(encoder=encoder, actor=actor).attach(cfg)
    agent, progress = load_agent(run, cfg, str(checkpoint), trust)
    spaces = agent.observations.spaces
    learner = partial(load_learner, run, cfg, spaces, progress.frames, trust=trust)
    return Policy(agent, cfg, learner if checkpoint == "last" else None, trust=trust)
