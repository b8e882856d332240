"""Learning from replay: WPO and SAC."""

import math
from collections.abc import Iterator
from contextlib import nullcontext
from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor

from torchrl_wpo import _signals
from torchrl_wpo._errors import RunError
from torchrl_wpo.agent.actions import squash_slope
from torchrl_wpo.envs.demonstrations import read_demonstrations
from torchrl_wpo.learners import off_policy_parts as building
from torchrl_wpo.learners.base import Attribute, Learner, mean_of
from torchrl_wpo.learners.encoding import Encoding
from torchrl_wpo.learners.experience import Experience, OwnExperience, WithDemonstrations
from torchrl_wpo.learners.hindsight import Hindsight
from torchrl_wpo.learners.networks import has_encoder, make_encoder
from torchrl_wpo.learners.own_parts import LossMaker
from torchrl_wpo.learners.recipes import Task
from torchrl_wpo.learners.scales import Rewards, TemperatureSchedule, measure_rewards, shows_no_goal
from torchrl_wpo.learners.transitions import valid
from torchrl_wpo.objectives import WPOLoss
from torchrl_wpo.objectives.actor import Actor
from torchrl_wpo.objectives.adapters.deterministic import deterministic_mode
from torchrl_wpo.objectives.critics import Critics
from torchrl_wpo.objectives.soft_critic import SoftCriticLoss
from torchrl_wpo.objectives.value_range import ScalarRange, move_range

_UPDATES_PER_BLOCK = 25  # between two looks at the range and the entropy
_NUMBERS_PER_DRAW = 2**18  # on a CPU, a larger array gets fresh pages of memory, which is slow


class OffPolicyLearner(Learner):
    """The recipe of ``algo=wpo``, for a loop of your own. ``name="sac"`` gives ``algo=sac``.

    It stores each batch, and then takes the updates that those frames have earned. The arguments
    and the methods are those of :class:`~torchrl_wpo.learners.base.Learner`.

    Attributes:
        replay: the buffer.
        hindsight: what relabels goals, or ``None``.

    Examples:
        >>> from torchrl.collectors import Collector
        >>> from torchrl.envs import GymEnv
        >>> env = GymEnv("Pendulum-v1")
        >>> learner = OffPolicyLearner(env, total_frames=20, warmup_frames=10, actor_hidden=[8])
        >>> for batch in Collector(env, learner.policy, frames_per_batch=10, total_frames=20):
        ...     metrics = learner.learn(batch)
        >>> sorted(name for name in metrics if name.startswith("loss"))
        ['loss_actor', 'loss_alpha', 'loss_qvalue']
    """

    algorithms, is_off_policy = ("wpo", "sac"), True

    def _task(self) -> Task:
        settings = self.plan.settings
        # Behind an encoder, the gradient would have to pass through the next observations too.
        is_plain = not has_encoder(settings, self.plan.layout.spaces, critic=True)
        return (
            super()
            ._task()
            ._replace(joint_batch=is_plain and "joint_batch" in self._loss_maker().accepted)
        )

    def _loss_maker(self) -> LossMaker:
        settings = self.plan.settings
        return LossMaker(settings, WPOLoss if settings.algo.name == "wpo" else SoftCriticLoss)

    def _build(self) -> None:
        plan, agent, make = self.plan, self.agent, self._loss_maker()
        keywords = make.keywords
        building.import_velocity(keywords)
        building.check_combination(plan, agent, keywords)
        is_automatic = {name: keywords[name] == "auto" for name in ("alpha_init", "ensemble")}
        encoder = agent.encoder
        if agent.privileged and (
            encoder := make_encoder(plan.settings, agent.privileged.observations)
        ):
            self.parts["critic_encoder"] = encoder.to(self.device)
        encodes = bool(self.transitions.views) and (agent.encoder or encoder) is not None
        self.hindsight = Hindsight.if_wanted(plan, agent, self.transitions)
        if self.hindsight is not None:
            self.components["hindsight"] = self.hindsight
        self.experience: Any = (
            OwnExperience(plan, agent, self.transitions)
            if plan.settings.has("replay")
            else Experience(plan, agent, self.transitions, self.hindsight)
        )
        self.replay = self.experience.replay

        switches = building.update_switches(plan, make, encodes)
        loss = building.make_loss(make, plan, agent, encoder, switches)
        encode = None
        if encodes:
            shift, joint_batch = (
                plan.settings.network.random_shift,
                getattr(loss, "joint_batch", False),
            )
            encode = Encoding(agent, encoder, shift, self.experience.trained_steps, joint_batch)
        self._encode = encode
        self.update = building.make_stepper(plan, loss, encode, switches)
        self.update.writes_priority = plan.settings.has("replay")

        self.searched_frames = 0
        self.components |= self.experience.components
        self.components["searched_frames"] = Attribute(self, "searched_frames")
        self._chooses_ensemble = is_automatic["ensemble"] and hasattr(loss, "ensemble")
        if self._chooses_ensemble:
            self.components["ensemble"] = Attribute(loss, "ensemble")
        self._temperature = None
        if is_automatic["alpha_init"] and building.has_first_alpha(plan, loss):
            kinds = agent.actions.dimensions, bool(agent.actions.classes)
            self._temperature = self.parts["rewards"] = TemperatureSchedule(loss, *kinds)
        self._range = getattr(loss, "critic_objective", None)
        self._range = self._range if isinstance(self._range, ScalarRange) else None
        self._target_entropy = None
        if agent.actions.stretched is not None and hasattr(loss, "log_alpha"):
            self._target_entropy = loss.target_entropy.view(-1)[0].clone()
        if isinstance(loss, SoftCriticLoss):
            loss.multi_step_rows.marked = True

    def _add_demonstrations(self, source: str) -> None:
        """A checkpoint holds them, so a resumed run does not read their file."""
        plan, agent = self.plan, self.agent
        if plan.settings.has("replay"):
            raise RunError("With a replay of your own, put the demonstrations into that.")
        if agent.memory_size or plan.action_repeat > 1 or plan.layout.team.shape:
            raise RunError("demonstrations need env.action_repeat=1, and one agent with no memory.")
        steps = None if plan.resumes else read_demonstrations(source, plan.layout.spaces)
        count = 0 if steps is None else len(steps.done)
        shown = Experience(plan, agent, self.transitions, self.hindsight, recorded=count)
        self.experience = WithDemonstrations(self.experience, shown)
        self.components |= {f"demonstrated_{name}": x for name, x in shown.components.items()}
        if steps is not None:
            shown.store(*self.transitions.read_recorded(steps))
            self._choose_ensemble(steps.terminated)
            self.publish()

    def _choose_ensemble(self, terminated: Tensor) -> None:
        """Until an episode terminates no mistake ends one, and the minimum only slows learning."""
        if self._chooses_ensemble and self.loss.ensemble == "mean" and terminated.any():
            self.loss.ensemble = "min"

    def _learn(self, batch: TensorDictBase, rows: TensorDictBase, steps: int) -> dict[str, Tensor]:
        self._observe(batch, rows, steps)
        recipe = self.recipe
        trained = (self.frames - recipe.warmup_frames) / self.plan.action_repeat
        before, after = (
            int(max(n, 0) * recipe.updates_per_step) for n in (trained - steps, trained)
        )
        outputs = self._round(range(before, after)) if after > before else {}
        if trained > 0:
            outputs["random_actions"] = self.transitions.searched(batch).float().mean()
        return outputs

    def _observe(self, batch: TensorDictBase, rows: TensorDictBase, steps: int) -> None:
        """Store a batch, and adapt to what it shows of the task."""
        new = valid(batch, rows)
        self.experience.store(batch, rows)
        if self.search is not None and self.search.active:
            self.searched_frames += steps * self.plan.action_repeat
        self._choose_ensemble(new["next", "terminated"])
        if self._target_entropy is not None:
            # An unbounded element's target holds before its tanh. A large action lies near the
            # tanh's edge, where a fixed target would leave it no room.
            actions: Any = self.agent.actions
            slopes = squash_slope(actions.split(new[self.agent.action_key])[0])
            log_slope = (slopes.log() * actions.stretched).sum(-1).mean()
            self.loss.target_entropy.view(-1)[0] = self._target_entropy + log_slope

    def _round(self, numbers: range) -> dict[str, Tensor]:
        """Take the updates that have these numbers, and return the mean outputs of the actor's."""
        stored = self.experience.outcomes()
        may_suggest = numbers.start == 0 and self.search is None
        if may_suggest and self.announce and shows_no_goal(stored, self.agent.actions):
            self.announce(
                "Nearly all rewards so far are alike. If the task's reward is sparse, and random "
                "actions at their bounds can do no harm, algo.search_frames=auto looks for it."
            )
        rewards = measure_rewards(stored, self.recipe.gamma)
        if self._temperature:
            self._temperature.follow(rewards.spread)
        # A range this narrow is new, or has known only one constant reward.
        if self._range is not None and self._range.radius <= 1e-4 * rewards.deviation:
            # Critics that start high draw the policy to the actions that it has not yet tried.
            radius = (10 * rewards.horizon * rewards.deviation).maximum(rewards.least_radius)
            self._range.start(rewards.horizon * rewards.high, radius)
        with self._temperature.amplifying_discrete_steps() if self._temperature else nullcontext():
            return mean_of(self._updates(numbers, rewards))

    def _updates(self, numbers: range, rewards: Rewards) -> Iterator[TensorDictBase]:
        recipe = self.recipe
        interval = 1 if recipe.has_line_search else recipe.actor_interval
        # A move of the range makes the host wait, which on a GPU it does only once in a round.
        between_moves = _UPDATES_PER_BLOCK if self.device.type == "cpu" else len(numbers)
        for start in numbers[::_UPDATES_PER_BLOCK]:
            count, entropies = min(_UPDATES_PER_BLOCK, numbers.stop - start), []
            if self._range is not None and start in numbers[::between_moves]:
                passes = min(between_moves, len(numbers)) * recipe.batch_size / len(self.replay)
                move_range(self.loss, self.update.optimizer, rewards.least_radius, passes)
            for number, batch in enumerate(self._batches(count), start):
                if number % interval:
                    self.update.critics(batch)
                    _signals.check()
                else:
                    yield (output := self.update(batch))
                    entropies += output.select("entropy", strict=False).values()
            if self._temperature and entropies:
                self._temperature.prevent_collapse(torch.stack(entropies).mean(), count)

    def _batches(self, count: int) -> Iterator[TensorDictBase]:
        """They are drawn several at a time, which is cheaper."""
        size, most = self.recipe.batch_size, count
        if self.device.type == "cpu":
            most = math.ceil(_NUMBERS_PER_DRAW / (size * max(self.agent.observations.size, 1)))
        for start in range(0, count, most):
            yield from self.experience.batches(min(most, count - start), size)

    @property
    def has_values(self) -> bool:
        has_started = self._range is None or bool(self._range.radius > 0)
        return super().has_values and isinstance(self.loss, SoftCriticLoss) and has_started

    def _values_of(self, rows: TensorDictBase) -> Tensor:
        rows = rows if self._encode is None else self._encode.as_they_are(rows)
        actor = Actor(self.loss, rows.copy())
        with deterministic_mode(self.loss.actor_network), actor.active():
            critics = Critics(self.loss, policy := actor.policy(), rows)
        return critics.value({key: rows.get(key).unsqueeze(0) for key in policy.parts})

    def publish(self, steps: int = 0) -> None:
        super().publish(steps)
        if self.search is not None:
            self.search.follow(self.searched_frames)
