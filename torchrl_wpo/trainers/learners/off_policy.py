"""Learning from replay: WPO and SAC."""

import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor, nn
from torchrl.data import MultiStep
from torchrl.trainers import Trainer

from torchrl_wpo.agent.actions import squash_slope
from torchrl_wpo.agent.agent import Agent
from torchrl_wpo.collectors.collector import transitions_in
from torchrl_wpo.collectors.explorer import CHOICE
from torchrl_wpo.collectors.search import Search, SparseRewardSearch
from torchrl_wpo.data.images import ReplayImages
from torchrl_wpo.data.replay import Replay
from torchrl_wpo.data.sequences import SequenceSampler
from torchrl_wpo.migrations import pieces_in_learner, upgrade_update_state
from torchrl_wpo.modules import RewardScaler
from torchrl_wpo.modules.return_range import ReturnRange
from torchrl_wpo.record.checkpoints import Attribute
from torchrl_wpo.trainers.learners.base import Learner, mean_of

_UPDATES_PER_DRAW = 25
_LEAST_ALPHA_SHARE = 1e-5
_DISCRETE_ALPHA_GAIN = 10


class TemperatureSchedule:
    """What ``alpha_init=auto`` does to α, beside Adam's steps.

    Args:
        log_alpha: the loss's parameter. If the action has discrete parts, their entry is the last.
        returns: holds the scale of the returns.
        discrete: whether the action has such parts.
    """

    def __init__(self, log_alpha: Tensor, returns: RewardScaler, discrete: bool) -> None:
        self._log_alpha, self._returns, self._discrete = log_alpha, returns, discrete

    @contextmanager
    def following_the_returns(self) -> Iterator[None]:
        """α keeps its share of the returns' scale, as that changes within the block.

        The share has a floor, or α would sink while a sparse task pays nothing.
        """
        log_alpha = self._log_alpha.detach()
        log_share = (log_alpha - self._returns.scale.log()).clamp_min(math.log(_LEAST_ALPHA_SHARE))
        yield
        log_alpha.copy_(log_share + self._returns.scale.log())

    @contextmanager
    def amplifying_discrete_steps(self) -> Iterator[None]:
        """The discrete parts' log α moves several times as far as the block's updates move it.

        Logits are drawn to Q/α, and cannot fit it while α is far below the gaps between the
        choices' values. Those gaps differ a hundredfold between tasks.
        """
        log_alpha = self._log_alpha.detach().view(-1)
        before = log_alpha[-1].clone()
        yield
        if self._discrete:
            log_alpha[-1] += ((_DISCRETE_ALPHA_GAIN - 1) * (log_alpha[-1] - before)).clamp(-1, 1)


class OffPolicyLearner(Learner):
    """Stores n-step transitions with raw observations, and normalises them as they are drawn.

    Args:
        agent: the policy.
        update: the stepper. If ``actor_interval`` is above 1, it also has ``critics``.
        replay: the buffer.
        reward_scaler: follows the largest discounted return.

    Keyword Args:
        rescale_alpha: α follows a :class:`TemperatureSchedule`.
        n_steps: the steps of each return.
        batch_size: the rows of each update.
        updates_per_step: updates for each step of one environment. It may be a fraction.
        warmup_frames: the frames before the first update.
        actor_interval: the actor moves in one of this many updates.
        action_repeat: the frames in a step.
        averaging_steps: the policy that users get is an average over about this many steps.
        images: holds the buffer's images, if it has any.
        search: decides when to search for a sparse reward.
        chooses_ensemble: the loss takes its critics' minimum from the first termination on. Until
            then no mistake ends an episode, and the minimum's caution only slows learning.
        critic_encoder: the encoder that only the critics have, if there is one.
    """

    is_off_policy = True

    def __init__(
        self,
        agent: Agent,
        update: Any,
        replay: Replay,
        reward_scaler: RewardScaler,
        *,
        rescale_alpha: bool,
        n_steps: int,
        batch_size: int,
        updates_per_step: float,
        warmup_frames: int,
        actor_interval: int,
        action_repeat: int,
        averaging_steps: int,
        images: ReplayImages | None = None,
        search: Search | None = None,
        chooses_ensemble: bool = False,
        critic_encoder: nn.Module | None = None,
    ) -> None:
        super().__init__(agent, update)
        self.images = images
        self._sequences = replay.sampler if isinstance(replay.sampler, SequenceSampler) else None
        self.search = search
        optional = {"critic_encoder": critic_encoder, "search": self.search}
        self.parts |= {name: part for name, part in optional.items() if part is not None}
        apart = {
            "replay": replay,
            "images": images,
            "running_returns": Attribute(reward_scaler, "running"),
            "sequence_ends": self._sequences and Attribute(self._sequences, "ends"),
            "recent_rewards": self.search and Attribute(self.search, "recent"),
            "ensemble": Attribute(self.loss, "ensemble") if chooses_ensemble else None,
        }
        self.components = {name: part for name, part in apart.items() if part is not None}
        self.replay, self.reward_scaler = replay, reward_scaler
        self.n_steps, self.averaging_steps = n_steps, averaging_steps
        self._batch_size, self._chooses_ensemble = batch_size, chooses_ensemble
        self._updates_per_step, self._warmup_frames = updates_per_step, warmup_frames
        self._actor_interval, self._repeat = actor_interval, action_repeat
        self._n_step = MultiStep(reward_scaler.gamma, n_steps)
        self._n_step.done_keys = ("done",)  # or "terminated" would stay that of the first step
        self.loss.multi_step_rows.marked = True
        self._target_entropy = self.loss.target_entropy.view(-1)[0].clone()
        self._temperature = None
        if rescale_alpha:
            discrete = bool(agent.actions.classes)
            self._temperature = TemperatureSchedule(self.loss.log_alpha, reward_scaler, discrete)
            self.parts["rewards"] = reward_scaler  # else only a categorical loss needs and saves it

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        update = upgrade_update_state(state_dict["update"], self.update.state_dict())
        super().load_state_dict(state_dict | {"update": update})
        for name, pieces in pieces_in_learner(state_dict).items():
            self.components[name].load_pieces(pieces)

    def store(self, batch: TensorDictBase) -> None:
        rows = self.transitions(batch)
        mask = batch.get(("collector", "mask"), None)
        mask = None if mask is None else mask.to(self.device)
        self.observe(transitions_in(batch, rows))
        with self._temperature.following_the_returns() if self._temperature else nullcontext():
            self.reward_scaler.update(rows["next", "reward"], rows["next", "terminated"], mask)
        if self.images is not None:
            self.images.pack(rows)
        if self._sequences is not None:
            self._sequences.link(rows, batch["collector", "traj_ids"], mask)
        keys = [*rows.keys(True, True), "steps_to_next_obs"]
        self.replay.extend(transitions_in(batch, self._n_step(rows).select(*keys)))

    def _follow_stretch(self, stretched: Tensor, actions: Tensor) -> None:
        """Let an unbounded element's target entropy hold before its tanh, and not after.

        A large action lies near the tanh's edge, where a fixed target would leave it no room.
        """
        vector = self.agent.actions.split(actions.to(self.device))[0]
        log_slope = (squash_slope(vector).log() * stretched).sum(-1).mean()
        self.loss.target_entropy.view(-1)[0] = self._target_entropy + log_slope

    def batches(self, count: int) -> Iterable[TensorDictBase]:
        """Standardised rows, or sequences of them, for ``count`` updates."""
        if self._sequences is None:
            rows = self.replay.sample(count * self._batch_size)
        else:
            trained = self._sequences.trained
            each = math.ceil(self._batch_size / (trained.stop - trained.start))
            rows, info = self.replay.sample(count * each, return_info=True)
            self._sequences.restart_at_repeats(rows, info["index"])
        shape = (count, -1, *rows.shape[1:])
        if self.images is None:
            return self.normalized(rows).reshape(shape).unbind(0)
        return map(self.normalized, map(self.images.unpack, rows.reshape(shape).unbind(0)))

    def _follow_search(self, search: Search, rows: TensorDictBase, frames: int) -> None:
        actions, was_active = self.agent.actions, bool(search.active)
        vectors = [rows[CHOICE].reshape(len(rows), -1)[:, : actions.dimensions]]
        if actions.dimensions:
            vectors.append(actions(rows[CHOICE].to(self.device)).flatten(1).to(vectors[0].device))
        collected = range(frames - len(rows) * self._repeat, frames)
        search.update(rows["next", "reward"], vectors, rows["next", "terminated"], collected)
        if search.active and not was_active:
            self.announce(f"Rewards are rare, so from frame {frames:,} random actions search.")
        elif was_active and not search.active:
            self.announce(f"The search is over, and from frame {frames:,} the policy acts again.")

    def _choose_ensemble(self, terminated: Tensor) -> None:
        if self._chooses_ensemble and self.loss.ensemble == "mean" and terminated.any():
            self.loss.ensemble = "min"
            self.release()

    def step(self, trainer: Trainer, sub_batch: TensorDictBase) -> TensorDictBase:
        rows, search = transitions_in(sub_batch, sub_batch), self.search
        searched = search is not None and bool(search.active)
        if search is not None and not search.is_over and len(rows):
            self._follow_search(search, rows, trainer.collected_frames)
        if isinstance(search, SparseRewardSearch) and isinstance(self.reward_scaler, ReturnRange):
            self.reward_scaler.counts_outliers = search.has_seen_few_payments
        self._choose_ensemble(rows["next", "terminated"])
        self.store(sub_batch)
        if (stretched := self.agent.actions.stretched) is not None:
            self._follow_stretch(stretched, rows.get(CHOICE))
        steps = (trainer.collected_frames - self._warmup_frames) / self._repeat
        before, after = (
            int(max(n, 0) * self._updates_per_step) for n in (steps - len(rows), steps)
        )
        with self._temperature.amplifying_discrete_steps() if self._temperature else nullcontext():
            outputs = self._learn(range(before, after))
        if steps > 0:
            outputs.set("random_actions", torch.tensor(float(searched)))
        return outputs

    def _learn(self, numbers: range) -> TensorDictBase:
        """Take the updates that have these numbers, and return the means of their outputs."""
        outputs = []
        for start in numbers[::_UPDATES_PER_DRAW]:  # one large draw is cheaper
            count = min(_UPDATES_PER_DRAW, numbers.stop - start)
            for number, batch in enumerate(self.batches(count), start):
                if number % self._actor_interval:
                    self.update.critics(batch)
                else:
                    outputs.append(self.update(batch))
        return mean_of(outputs)
