"""``algo=ppo``: TorchRL's own loss, as a baseline."""

from typing import Any

import torch
from torchrl.objectives import ClipPPOLoss

from torchrl_wpo._errors import RunError
from torchrl_wpo.builders.algorithms.on_policy import (
    OnPolicy,
    loss_options,
    make_critic,
    make_learner,
)
from torchrl_wpo.builders.algorithms.record import Algorithm
from torchrl_wpo.builders.schema import (
    Config,
    Count,
    NonNegative,
    Positive,
    Schema,
)
from torchrl_wpo.envs.agent import Agent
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


def _make_learner(cfg: Config, agent: Agent, device: torch.device) -> Learner:
    algo, critic = cfg.algo, make_critic(cfg, agent, device)
    assert isinstance(algo, Ppo)
    loss = ClipPPOLoss(agent.actor(), critic, **loss_options(algo.loss))
    switches: dict[str, Any] = {name: value is True for name, value in cfg.update}
    if switches["cuda_graph"] and loss.entropy_bonus and not switches["compile"]:
        raise RunError(
            "update.cuda_graph=true cannot capture PPO's entropy bonus, which TorchRL checks on "
            "the host: add update.compile=true or algo.loss.entropy_coeff=0."
        )
    update = UpdateStepper(loss, lr=algo.lr, max_grad_norm=algo.max_grad_norm, **switches)
    return make_learner(cfg, agent, update, critic, epochs=algo.epochs, batch_size=algo.batch_size)


PPO = Algorithm(Ppo, _make_learner)
