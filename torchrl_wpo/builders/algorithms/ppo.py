"""``algo=ppo``: TorchRL's own loss, as a baseline."""

from typing import Any

import torch
from torchrl.modules.distributions.utils import has_analytic_entropy
from torchrl.objectives import ClipPPOLoss

from torchrl_wpo.agent.agent import Agent
from torchrl_wpo.builders.algorithms.on_policy import (
    OnPolicy,
    loss_options,
    make_critic,
    make_learner,
)
from torchrl_wpo.builders.algorithms.record import Algorithm
from torchrl_wpo.config.schema import (
    Config,
    Count,
    NonNegative,
    Positive,
    Schema,
)
from torchrl_wpo.trainers.learners.base import Learner
from torchrl_wpo.trainers.steppers.update import UpdateStepper


class PpoLoss(Schema):
    clip_epsilon: Positive
    entropy_coeff: NonNegative
    normalize_advantage: bool


class Ppo(OnPolicy):
    loss: PpoLoss
    actor_hidden: list[Count]
    epochs: Count
    batch_size: Count
    max_grad_norm: Positive | None


class _GraphLoss(ClipPPOLoss):
    """TorchRL checks on the host that the entropy is finite, which no graph can hold."""

    def _get_entropy(self, dist: Any, adv_shape: torch.Size) -> torch.Tensor:
        if has_analytic_entropy(dist):
            return dist.entropy().reshape(*adv_shape, -1).sum(-1, keepdim=True)
        return super()._get_entropy(dist, adv_shape)


def _make_learner(cfg: Config, agent: Agent, device: torch.device) -> Learner:
    algo, critic = cfg.algo, make_critic(cfg, agent, device)
    assert isinstance(algo, Ppo)
    switches: dict[str, Any] = {name: value is True for name, value in cfg.update}
    kind = _GraphLoss if switches["compile"] or switches["cuda_graph"] else ClipPPOLoss
    loss = kind(agent.actor(whole=True), critic, **loss_options(algo.loss))
    update = UpdateStepper(loss, lr=algo.lr, max_grad_norm=algo.max_grad_norm, **switches)
    return make_learner(cfg, agent, update, critic, epochs=algo.epochs, batch_size=algo.batch_size)


PPO = Algorithm(Ppo, _make_learner)
