"""Learning from each batch once: NPG, TRPO, PPO and the log-linear algorithms."""

from typing import Any

import torch
from tensordict import TensorDictBase
from tensordict.nn import TensorDictModule
from torchrl.objectives.value import GAE
from torchrl.trainers import Trainer

from torchrl_wpo.envs.agent import Agent
from torchrl_wpo.modules import Normalizer
from torchrl_wpo.trainers.learners.base import Learner, mean_of


class OnPolicyLearner(Learner):
    """Estimates advantages by GAE, in units of the returns' running standard deviation.

    Args:
        agent: the policy.
        update: the stepper.
        critic: the network of state values that the stepper's loss trains.

    Keyword Args:
        gamma: the discount.
        gae_lambda: GAE's λ.
        epochs: the passes over each batch, if it is split.
        batch_size: the rows of each update. With ``None``, one update takes the whole batch.
    """

    reads_log_prob = True

    def __init__(
        self,
        agent: Agent,
        update: Any,
        critic: TensorDictModule,
        *,
        gamma: float,
        gae_lambda: float,
        epochs: int = 1,
        batch_size: int | None = None,
    ) -> None:
        self._returns = Normalizer(1)
        super().__init__(agent, update, returns=self._returns)
        self._returns.to(self.device)
        self._value, self._epochs, self._batch_size = critic.module, epochs, batch_size
        self._gae = GAE(
            gamma=gamma, lmbda=gae_lambda, value_network=None, vectorized=False, device=self.device
        )

    @torch.no_grad()
    def estimate(self, rows: TensorDictBase) -> TensorDictBase:
        """Normalised transitions, with their log-probabilities, advantages and value targets."""
        raw, rows = rows.get("observation"), self.normalized(rows)
        if "action_log_prob" not in rows:  # then the policy has not moved since it acted
            rows.set("action_log_prob", self.agent.distribution(raw).log_prob(rows.get("action")))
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
        if self._batch_size is not None:
            size = min(self._batch_size, len(rows))
            outputs = []
            for _ in range(self._epochs):
                order = torch.randperm(len(rows), device=self.device)[: len(rows) // size * size]
                outputs += [self.update(rows[index]) for index in order.view(-1, size)]
            out = mean_of(outputs)
        else:
            out = self.update(rows)
        self.agent.observe(raw.get("observation"))  # only now, so that the batch was on-policy
        return out


class CriticFreeLearner(Learner):
    """Regresses on ``"rows"`` that come with their Q or advantage, exact or sampled."""

    def step(self, trainer: Trainer, sub_batch: TensorDictBase) -> TensorDictBase:
        rows = sub_batch.get("rows").to(self.device).copy()
        raw = rows.get("observation")
        with torch.no_grad():
            rows.set("action_log_prob", self.agent.distribution(raw).log_prob(rows.get("action")))
        out = self.update(rows.update(self.agent.inputs(raw)))
        self.agent.observe(raw)
        return out
