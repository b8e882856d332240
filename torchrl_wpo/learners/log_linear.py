"""``algo=log_linear_npg`` and ``algo=q_npg``: a log-linear policy, moved by regression."""

from typing import Any, ClassVar

import torch
from tensordict import TensorDictBase
from torch import Tensor, nn

from torchrl_wpo._errors import RunError, locate
from torchrl_wpo.agent.actions import ActionWriter
from torchrl_wpo.agent.agent import Agent
from torchrl_wpo.agent.observations import ObservationReader
from torchrl_wpo.data import finite
from torchrl_wpo.envs.spaces import Spaces
from torchrl_wpo.learners.base import Learner
from torchrl_wpo.learners.networks import has_encoder
from torchrl_wpo.learners.off_policy import OffPolicyLearner
from torchrl_wpo.learners.on_policy import OnPolicyLearner
from torchrl_wpo.learners.on_policy_parts import natural_stepper
from torchrl_wpo.learners.recipes import Features
from torchrl_wpo.learners.settings import Settings
from torchrl_wpo.modules import FourierFeatures, LogLinearPolicy
from torchrl_wpo.modules.log_linear import TableFeatures


def _log_linear(cfg: Features, observations: ObservationReader, actions: int) -> nn.Module:
    name, table = cfg.name, observations.spaces.features
    if name == "auto" and table is not None:
        if observations.size != len(table):
            raise RunError("An MDP's features need its state alone, with env.frame_stack=1.")
        return LogLinearPolicy(TableFeatures(table), table.shape[-1])
    if name == "auto":
        name = "one_hot" if observations.discrete else "fourier"
    if name == "one_hot":
        if not observations.discrete:
            raise RunError(
                "One-hot features need discrete observations: use algo.features.name=fourier."
            )
        return LogLinearPolicy(nn.Identity(), observations.size, num_actions=actions)
    if name == "fourier":
        features = FourierFeatures(observations.size, cfg.size, bandwidth=cfg.bandwidth)
        return LogLinearPolicy(features, cfg.size, num_actions=actions)
    features = locate("algo.features.name", name)(observations.size, actions)
    shape = features(torch.zeros(1, observations.size)).shape
    return LogLinearPolicy(features, shape[-1], num_actions=actions if len(shape) == 2 else None)


class _HasLogLinearPolicy(Learner):
    algorithms: ClassVar[tuple[str, ...]] = ("log_linear_npg", "q_npg")

    @classmethod
    def make_agent(cls, settings: Settings, spaces: Spaces, prefix: str = "") -> Agent:
        recipe: Any = settings.algo
        if (
            has_encoder(settings, spaces, critic=False)
            or settings.has("actor")
            or settings.network.random_shift
        ):
            raise RunError(
                f"algo={recipe.name} has a log-linear policy, with no encoder and no memory: use "
                "network=auto, and choose algo.features."
            )
        if spaces.is_asymmetric and not recipe.has_critic:
            raise RunError("env.critic_observations needs a critic: use algo.sampler=visited.")
        observations, actions = ObservationReader(spaces), ActionWriter(spaces.action)
        network = _log_linear(recipe.features, observations, actions.size)
        return Agent(observations, actions, recipe.normalize_observations, network)


class LogLinearLearner(_HasLogLinearPolicy, OnPolicyLearner):
    """Fits every step that it is given, with advantages from a critic."""


class RegressionLearner(_HasLogLinearPolicy):
    """Fits rows that come with their Q or advantage, exact or sampled. It has no critic.

    A batch holds those ``"rows"``, and the ``"steps"`` that they count for.
    """

    def _build(self) -> None:
        self.update = natural_stepper(self.plan, self.agent, None)

    def _read(self, batch: TensorDictBase) -> tuple[TensorDictBase, TensorDictBase, int]:
        rows, steps = batch.get("rows"), int(batch["steps"])
        finite.check_values(rows["observation"], "An observation", self.frames + steps)
        finite.check_values(rows["value_target"], "A reward", self.frames + steps)
        return batch, rows.to(self.device).copy(), steps

    def _learn(self, batch: TensorDictBase, rows: TensorDictBase, steps: int) -> dict[str, Tensor]:
        raw = {"observation": rows.get("observation")}
        with torch.no_grad():
            distribution = self.agent.distribution(raw["observation"])
            rows.set("action_log_prob", distribution.log_prob(rows.get("action")))
        outputs = self.update(rows.update(self.agent.inputs(raw)))
        self.agent.observe(raw)
        return dict(outputs.items())


def learner_of(settings: Settings) -> type[Learner]:
    """The class that serves ``algo.name``."""
    kinds = (
        OffPolicyLearner,
        OnPolicyLearner,
        LogLinearLearner if settings.algo.has_critic else RegressionLearner,
    )
    return next(kind for kind in kinds if settings.algo.name in kind.algorithms)
