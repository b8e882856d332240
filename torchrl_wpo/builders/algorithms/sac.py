"""``algo=sac``: the baseline that differs from WPO only in the actor's term."""

import torch

from torchrl_wpo._errors import RunError
from torchrl_wpo.agent.agent import Agent
from torchrl_wpo.builders.algorithms import off_policy
from torchrl_wpo.builders.algorithms.record import Algorithm
from torchrl_wpo.builders.families import FAMILIES
from torchrl_wpo.config.schema import Config
from torchrl_wpo.objectives.soft_critic import SoftCriticLoss
from torchrl_wpo.trainers.learners.base import Learner


def _make_learner(cfg: Config, agent: Agent, device: torch.device) -> Learner:
    if not FAMILIES[cfg.policy.name].gaussian:
        raise RunError(
            f"algo=sac needs a Gaussian, and policy={cfg.policy.name} is none: use algo=wpo."
        )
    return off_policy.make_learner(cfg, agent, device, SoftCriticLoss)


SAC = Algorithm(off_policy.OffPolicy, _make_learner, ("continuous",), off_policy=True)
