"""Learning from each batch once: NPG, TRPO, PPO and the log-linear algorithms."""

from collections.abc import Iterable
from typing import Any

import torch
from tensordict import TensorDictBase
from tensordict.nn import TensorDictModule
from torch import Tensor, nn
from torchrl.objectives.value import GAE
from torchrl.trainers import Trainer

from torchrl_wpo.agent.agent import MEMORY, RESTART, Agent
from torchrl_wpo.collectors.collector import transitions_in
from torchrl_wpo.data.sequences import episode_numbers, windows
from torchrl_wpo.modules import Normalizer
from torchrl_wpo.trainers.learners.base import Learner, mean_of
from torchrl_wpo.trainers.learners.recent_states import RecentStates

CRITIC_MEMORY = "critic_memory"
_REMEMBERED_BATCHES = 3  # the returns move as the policy learns, and their moments must keep up


class OnPolicyLearner(Learner):
    """Estimates advantages by GAE, in units of the returns' running standard deviation.

    Args:
        agent: the policy.
        update: the stepper.
        critic: the network of state values that the stepper's loss trains.

    Keyword Args:
        gamma: the discount.
        gae_lambda: GAE's λ.
        value_head: the critic's last layer, if its values are measured from the returns' mean. It
            is adjusted as that mean and the unit change, so that the values stay (PopArt, van
            Hasselt et al.). A critic that must itself reach a far mean saturates on its way there.
        recent_share: the loss also gets this many rows of earlier batches for each new one. They
            have no advantage, and the critic's own values. See :class:`RecentStates`.
        epochs: the passes over each batch.
        batch_size: the rows of each update. Any that are left over wait for another pass.
        minibatches: with no ``batch_size``, a pass splits all the rows among this many updates.
        sequence_length: the most steps through which a gradient flows, if there is memory.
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
        value_head: nn.Linear | None = None,
        recent_share: float = 0,
        epochs: int = 1,
        batch_size: int | None = None,
        minibatches: int = 1,
        sequence_length: int = 1,
    ) -> None:
        self._returns = Normalizer(1)
        super().__init__(agent, update, returns=self._returns)
        self._returns.to(self.device)
        self._value, self._epochs, self._batch_size = critic.module, epochs, batch_size
        self._minibatches = minibatches
        self._sequence_length, self._value_head = sequence_length, value_head
        # The unfinished episodes, and their memories.
        self._carried: tuple[Tensor, Tensor] | None = None
        self._gamma, self._recent = gamma, None
        if recent_share:
            self._recent = self.parts["recent_states"] = RecentStates(recent_share)
        self._gae = GAE(
            gamma=gamma, lmbda=gae_lambda, value_network=None, vectorized=False, device=self.device
        )

    @torch.no_grad()
    def estimate(self, rows: TensorDictBase) -> TensorDictBase:
        """Normalised transitions, with their log-probabilities, advantages and value targets."""
        (flat, *images), rows = self.agent.pick(rows), self.normalized(rows)
        if self.agent.log_prob_keys[0] not in rows:  # then the policy has not moved since it acted
            distributions, _ = self.agent.distributions(flat, images, rows.get(MEMORY, None))
            rows.update(self.agent.log_probs(distributions, rows.get("action")))
        origin, unit = self._origin_and_unit()
        # With these rewards, every value is lower by the origin, and every advantage is the same.
        kept = self._gamma * ~rows["next", "terminated"]
        rows["next", "reward"] = (rows["next", "reward"] - (1 - kept) * origin) / unit
        if self.agent.memory_size:
            self._recall_values(rows)
        else:
            for side in (rows, rows.get("next")):
                side.set("state_value", self._value(*self.agent.critic_view.pick(side)))
        self._gae(rows)
        return rows

    def _origin_and_unit(self) -> tuple[Tensor, Tensor]:
        mean = self._returns.mean.float()
        return torch.zeros_like(mean) if self._value_head is None else mean, self._returns.scale

    @torch.no_grad()
    def _follow_returns(self, rows: TensorDictBase, targets: Tensor) -> None:
        """Add ``targets`` to the returns' moments, and centre the critic and the rows on those."""
        (old_origin, old_unit), is_first = self._origin_and_unit(), self._returns.count == 0
        if (head := self._value_head) is None:
            self._returns.update(old_unit * targets, outliers=True)
            return
        self._returns.count.clamp_(max=_REMEMBERED_BATCHES * len(targets))
        self._returns.update(old_origin + old_unit * targets, outliers=True)
        origin, unit = self._origin_and_unit()
        gain, shift = old_unit / unit, (old_origin - origin) / unit
        rows.set("value_target", gain * rows.get("value_target") + shift)
        rows.set("advantage", gain * rows.get("advantage"))
        # The first values had no meaningful unit, so they start again from the mean.
        head.weight.mul_(gain).masked_fill_(is_first, 0)
        head.bias.mul_(gain).add_(shift).masked_fill_(is_first, 0)

    @torch.no_grad()
    def _with_earlier(self, rows: TensorDictBase, earlier: TensorDictBase | None) -> TensorDictBase:
        """``rows``, and raw rows that only hold the policy and the critic near where they are."""
        if earlier is None:
            return rows
        earlier = earlier.to(self.device).copy()
        flat, *images = self.agent.pick(earlier)
        distributions, _ = self.agent.distributions(flat, images)
        earlier.set("action", self.agent.sample(distributions))
        earlier.update(self.agent.log_probs(distributions, earlier.get("action")))
        earlier.update(self.agent.inputs(earlier))
        value = self._value(*self.agent.critic_view.pick(earlier))
        advantage = torch.zeros_like(value)
        if self.loss.normalize_advantage:
            advantage += rows.get("advantage").mean()
        earlier.update({"value_target": value, "advantage": advantage})
        return torch.cat([rows.select(*earlier.keys()), earlier])  # type: ignore[list-item]

    def _recall_values(self, rows: TensorDictBase) -> None:
        """Run a critic that has memory along each environment, from where it left that episode."""
        encoder, network = self._value.encoder, self._value.network
        pick = self.agent.critic_view.pick
        episodes, stored = rows.pop("episode"), torch.zeros_like(rows.get(MEMORY))
        waiting, kept = self._carried or (episodes[:0, 0], stored[:0, 0])
        goes_on = torch.isin(waiting, episodes[:, 0])
        stored[waiting[goes_on] % len(rows), 0] = kept[goes_on]
        embedded = encoder.embed(*pick(rows))
        memories = encoder.unroll(embedded, stored, rows.get(RESTART))
        stored[:, 1:] = memories[:, :-1].masked_fill(rows.get(RESTART)[:, 1:], 0)
        rows.set(CRITIC_MEMORY, stored)
        rows.set("state_value", network(encoder.features(embedded, memories)))
        after, _ = encoder.step(encoder.embed(*pick(rows.get("next"))), memories)
        rows.set(("next", "state_value"), network(after))
        unfinished = ~rows["next", "done"][:, -1, 0]
        self._carried = (
            torch.cat([waiting[~goes_on], episodes[unfinished, -1]]),
            torch.cat([kept[~goes_on], memories[unfinished, -1]]),
        )

    def step(self, trainer: Trainer, sub_batch: TensorDictBase) -> TensorDictBase:
        raw = self.transitions(sub_batch)
        if self.agent.memory_size:
            raw.set("episode", episode_numbers(sub_batch["collector", "traj_ids"]).to(self.device))
        rows = self.estimate(raw).exclude("next")
        self._follow_returns(rows, transitions_in(sub_batch, rows.get("value_target")))
        if self.agent.memory_size:
            rows.update(sub_batch.select(("collector", "mask"), strict=False).to(self.device))
            rows = windows(rows, self._sequence_length)
        else:
            rows = transitions_in(sub_batch, rows)
        new = transitions_in(sub_batch, raw)
        if self._recent is not None:
            rows = self._with_earlier(rows, self._recent.rows)
            keys = [key for view in self.agent.views for key in view.keys]
            self._recent.add(new.select("action", *keys), sub_batch.shape[-1])
        outputs = mean_of(self.update(x) for _ in range(self._epochs) for x in self._split(rows))
        self.observe(new)  # only now, so that the batch was on-policy
        return outputs

    def _split(self, rows: TensorDictBase) -> Iterable[TensorDictBase]:
        if self._batch_size is None:
            if self._minibatches == 1:
                return [rows]
            order = torch.randperm(len(rows), device=self.device)
            return (rows[index] for index in order.tensor_split(min(self._minibatches, len(rows))))
        size = min(max(self._batch_size // rows[0].numel(), 1), len(rows))
        order = torch.randperm(len(rows), device=self.device)[: len(rows) // size * size]
        return (rows[index] for index in order.view(-1, size))


class CriticFreeLearner(Learner):
    """Regresses on ``"rows"`` that come with their Q or advantage, exact or sampled."""

    def step(self, trainer: Trainer, sub_batch: TensorDictBase) -> TensorDictBase:
        rows = sub_batch.get("rows").to(self.device).copy()
        raw = {"observation": rows.get("observation")}
        with torch.no_grad():
            distribution = self.agent.distribution(raw["observation"])
            rows.set("action_log_prob", distribution.log_prob(rows.get("action")))
        out = self.update(rows.update(self.agent.inputs(raw)))
        self.agent.observe(raw)
        return out
