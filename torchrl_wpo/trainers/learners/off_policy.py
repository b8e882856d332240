"""Learning from replay: WPO and SAC."""

import math
from collections.abc import Iterable, Iterator
from contextlib import nullcontext
from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor, nn
from torchrl.data import MultiStep
from torchrl.trainers import Trainer

from torchrl_wpo import _signals
from torchrl_wpo.agent.actions import squash_slope
from torchrl_wpo.agent.agent import Agent
from torchrl_wpo.collectors.collector import transitions_in
from torchrl_wpo.collectors.explorer import CHOICE, SEARCHED
from torchrl_wpo.collectors.search import Search
from torchrl_wpo.data.images import ReplayImages
from torchrl_wpo.data.replay import Replay
from torchrl_wpo.data.sequences import SequenceSampler
from torchrl_wpo.migrations import pieces_in_learner, upgrade_loss_state, upgrade_update_state
from torchrl_wpo.objectives.value_range import ScalarRange, move_range
from torchrl_wpo.record.checkpoints import Attribute
from torchrl_wpo.trainers.learners.base import Learner, mean_of
from torchrl_wpo.trainers.learners.rewards import Rewards, measure_rewards, shows_no_goal
from torchrl_wpo.trainers.learners.temperature import TemperatureSchedule

_UPDATES_PER_DRAW = 25


class OffPolicyLearner(Learner):
    """Stores n-step transitions with raw observations, and normalises them as they are drawn.

    Args:
        agent: the policy.
        update: the stepper. If ``actor_interval`` is above 1, it also has ``critics``.
        replay: the buffer.

    Keyword Args:
        gamma: the discount.
        rescale_alpha: α follows a :class:`TemperatureSchedule`.
        n_steps: the steps of each return.
        batch_size: the rows of each update.
        updates_per_step: updates for each step of one environment. It may be a fraction.
        warmup_frames: the frames before the first update.
        actor_interval: the actor moves in one of this many updates.
        action_repeat: the frames in a step.
        averaging_steps: the policy that users get is an average over about this many steps.
        images: holds the buffer's images, if it has any.
        search: looks for a sparse reward.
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
        *,
        gamma: float,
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
        if critic_encoder is not None:
            self.parts["critic_encoder"] = critic_encoder
        apart = {
            "replay": replay,
            "images": images,
            "searched_frames": Attribute(self, "searched_frames"),
            "sequence_ends": self._sequences and Attribute(self._sequences, "ends"),
            "ensemble": Attribute(self.loss, "ensemble") if chooses_ensemble else None,
        }
        self.components = {name: part for name, part in apart.items() if part is not None}
        self.replay, self._gamma = replay, gamma
        self._has_range = isinstance(self.loss.critic_objective, ScalarRange)
        self.n_steps, self.averaging_steps = n_steps, averaging_steps
        self._batch_size, self._chooses_ensemble = batch_size, chooses_ensemble
        self._updates_per_step, self._warmup_frames = updates_per_step, warmup_frames
        self._actor_interval, self._repeat = actor_interval, action_repeat
        self._n_step = MultiStep(gamma, n_steps)
        self._n_step.done_keys = ("done",)  # or "terminated" would stay that of the first step
        self.loss.multi_step_rows.marked = True
        self._target_entropy = self.loss.target_entropy.view(-1)[0].clone()
        self._temperature = None
        if rescale_alpha:
            self._temperature = TemperatureSchedule(
                self.loss, agent.actions.dimensions, bool(agent.actions.classes)
            )
            self.parts["rewards"] = self._temperature

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        update = upgrade_update_state(state_dict["update"], self.update.state_dict())
        loss = upgrade_loss_state(state_dict["loss"], self.loss)
        super().load_state_dict(state_dict | {"update": update, "loss": loss})
        for name, pieces in pieces_in_learner(state_dict).items():
            self.components[name].load_pieces(pieces)

    def store(self, batch: TensorDictBase) -> None:
        rows = self.transitions(batch)
        mask = batch.get(("collector", "mask"), None)
        mask = None if mask is None else mask.to(self.device)
        self.observe(transitions_in(batch, rows))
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

    def _follow_rewards(self) -> Rewards:
        rewards = measure_rewards(self.replay, self._gamma)
        if self._temperature:
            self._temperature.follow(rewards.spread)
        objective = self.loss.critic_objective
        # A range this narrow is new, or has known only one constant reward.
        if self._has_range and objective.radius <= 1e-4 * rewards.deviation:
            # Critics that start high draw the policy to the actions that it has not yet tried.
            radius = (10 * rewards.horizon * rewards.deviation).maximum(rewards.least_radius)
            objective.start(rewards.horizon * rewards.high, radius)
        return rewards

    def _suggest_a_search(self) -> None:
        if shows_no_goal(self.replay, self.agent.actions):
            self.announce(
                "Nearly all rewards so far are alike. If the task's reward is sparse, and random "
                "actions at their bounds can do no harm, algo.search_frames=auto looks for it."
            )

    def _choose_ensemble(self, terminated: Tensor) -> None:
        if self._chooses_ensemble and self.loss.ensemble == "mean" and terminated.any():
            self.loss.ensemble = "min"
            self.release()

    def step(self, trainer: Trainer, sub_batch: TensorDictBase) -> TensorDictBase:
        rows = transitions_in(sub_batch, sub_batch)
        if self.search is not None and self.search.active:
            self.searched_frames += len(rows) * self._repeat
        self._choose_ensemble(rows["next", "terminated"])
        self.store(sub_batch)
        if (stretched := self.agent.actions.stretched) is not None:
            self._follow_stretch(stretched, rows.get(CHOICE))
        steps = (trainer.collected_frames - self._warmup_frames) / self._repeat
        before, after = (
            int(max(n, 0) * self._updates_per_step) for n in (steps - len(rows), steps)
        )
        if before == 0 and after > 0 and self.search is None:
            self._suggest_a_search()
        rewards = self._follow_rewards() if after > before else None
        with self._temperature.amplifying_discrete_steps() if self._temperature else nullcontext():
            outputs = mean_of(self._updates(range(before, after), rewards) if rewards else ())
        if steps > 0:
            outputs.set("random_actions", rows.get(SEARCHED, torch.zeros(1)).float().mean())
        return outputs

    def _updates(self, numbers: range, rewards: Rewards) -> Iterator[TensorDictBase]:
        """Take the updates that have these numbers, and give the outputs of the actor's."""
        # A move of the range makes the host wait, which on a GPU it does only once in a round.
        between_moves = _UPDATES_PER_DRAW if self.device.type == "cpu" else len(numbers)
        for start in numbers[::_UPDATES_PER_DRAW]:  # one large draw is cheaper
            count, entropies = min(_UPDATES_PER_DRAW, numbers.stop - start), []
            if self._has_range and start in numbers[::between_moves]:
                passes = min(between_moves, len(numbers)) * self._batch_size / len(self.replay)
                move_range(self.loss, self.update.optimizer, rewards.least_radius, passes)
            for number, batch in enumerate(self.batches(count), start):
                if number % self._actor_interval:
                    self.update.critics(batch)
                    _signals.check()
                else:
                    yield (output := self.update(batch))
                    entropies += output.select("entropy", strict=False).values()
            if self._temperature and entropies:
                self._temperature.prevent_collapse(torch.stack(entropies).mean(), count)
