"""Learning from each batch once: NPG, TRPO, PPO and the log-linear algorithms."""

from functools import partial
from typing import Any

import torch
from tensordict import TensorDictBase
from tensordict.nn import TensorDictModule
from torch import nn
from torchrl.objectives import ClipPPOLoss
from torchrl.objectives.value import GAE
from torchrl.trainers import Trainer

from torchrl_wpo.modules import Normalizer
from torchrl_wpo.modules.networks import Mlp
from torchrl_wpo.objectives import NPGLoss
from torchrl_wpo.trainers import config
from torchrl_wpo.trainers.agent import Agent
from torchrl_wpo.trainers.learner import Learner, mean_of
from torchrl_wpo.trainers.line_search import LineSearchStepper
from torchrl_wpo.trainers.policies import orthogonal_init
from torchrl_wpo.trainers.update import UpdateStepper


class OnPolicyLearner(Learner):
    """Estimates advantages by GAE, in units of the returns' running standard deviation."""

    def __init__(self, cfg: config.Config, agent: Agent, device: torch.device) -> None:
        algo = self._algo = cfg.algo
        assert isinstance(algo, config.OnPolicy)
        self._value = Mlp([agent.observations.size, *algo.critic_hidden, 1], nn.Tanh)
        orthogonal_init(self._value.hidden)
        critic = TensorDictModule(self._value, ["observation"], ["state_value"]).to(device)
        self._returns = Normalizer(1).to(device)
        self._gae = GAE(
            gamma=algo.gamma,
            lmbda=algo.gae_lambda,
            value_network=None,
            vectorized=False,
            device=device,
        )
        self.update: Any
        if isinstance(algo, config.Ppo):
            self.loss = ClipPPOLoss(agent.actor(), critic, **_loss_options(algo))
            switches: dict[str, Any] = {name: value is True for name, value in cfg.update}
            self.update = UpdateStepper(
                self.loss, lr=algo.lr, max_grad_norm=algo.max_grad_norm, **switches
            )
        else:
            self.loss, self.update = _natural(algo, agent, critic)
        super().__init__(agent, device, loss=self.loss, update=self.update, returns=self._returns)

    @torch.no_grad()
    def estimate(self, rows: TensorDictBase) -> TensorDictBase:
        """Normalised transitions, with their log-probabilities, advantages and value targets."""
        log_prob = self.agent.distribution(rows.get("observation")).log_prob(rows.get("action"))
        rows = self.normalized(rows).set("action_log_prob", log_prob)
        scale = self._returns.scale
        rows["next", "reward"] = rows["next", "reward"] / scale
        for side in (rows, rows.get("next")):
            side.set("state_value", self._value(side.get("observation")))
        self._gae(rows)
        self._returns.update(rows.get("value_target") * scale)
        return rows

    def step(self, trainer: Trainer, sub_batch: TensorDictBase) -> TensorDictBase:
        raw = self.transitions(sub_batch)
        rows = self.estimate(raw).exclude("next").reshape(-1)
        if isinstance(self._algo, config.Ppo):
            size = min(self._algo.batch_size, len(rows))
            outputs = []
            for _ in range(self._algo.epochs):
                order = torch.randperm(len(rows), device=self.device)[: len(rows) // size * size]
                outputs += [self.update(rows[index]) for index in order.view(-1, size)]
            out = mean_of(outputs)
        else:
            out = self.update(rows)
        self.agent.observe(raw.get("observation"))  # only now, so that the batch was on-policy
        return out


class CriticFreeLearner(Learner):
    """Regresses on ``"rows"`` that come with their Q or advantage, exact or sampled."""

    def __init__(self, cfg: config.Config, agent: Agent, device: torch.device) -> None:
        self.loss, self.update = _natural(cfg.algo, agent, None)
        super().__init__(agent, device, loss=self.loss, update=self.update)

    def step(self, trainer: Trainer, sub_batch: TensorDictBase) -> TensorDictBase:
        rows = sub_batch.get("rows").to(self.device).copy()
        raw = rows.get("observation")
        with torch.no_grad():
            rows.set("action_log_prob", self.agent.distribution(raw).log_prob(rows.get("action")))
        out = self.update(rows.set("observation", self.agent.normalizer(raw)))
        self.agent.observe(raw)
        return out


def _loss_options(algo: Any) -> dict[str, Any]:
    options = algo.loss.model_dump()
    return {**options, "entropy_bonus": options["entropy_coeff"] > 0, "loss_critic_type": "l2"}


def _natural(algo: Any, agent: Agent, critic: Any) -> tuple[NPGLoss, LineSearchStepper]:
    options = _loss_options(algo)
    if isinstance(algo, config.LogLinear):
        options["regression"] = "q_npg" if algo.name == "q_npg" else "npg"
        search: dict[str, Any] = {"backtrack": False}
    else:
        search = algo.line_search.model_dump()
        search["backtrack"] = search.pop("enabled")
    loss = NPGLoss(agent.actor(), critic, log_explained_variance=False, **options)
    return loss, LineSearchStepper(
        loss,
        optimizer=partial(torch.optim.Adam, lr=algo.lr, fused=True),
        critic_steps=algo.critic_steps,
        step_size=algo.step_size,
        growth=1 / algo.gamma if algo.schedule == "geometric" else 1.0,
        **search,
    )
