"""The critic's side of WPO."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar, Literal, TypeVar, cast

import torch
from tensordict import NestedKey, TensorDict, TensorDictBase
from torch import Tensor, nn
from torchrl.envs import ExplorationType
from torchrl.objectives import SACLoss, distance_loss
from torchrl.objectives.value import TD0Estimator

from torchrl_wpo import _private
from torchrl_wpo._checks import check_count
from torchrl_wpo.geometry.shapes import align, total
from torchrl_wpo.objectives import chunks, loading
from torchrl_wpo.objectives.actor import Actor
from torchrl_wpo.objectives.choices import Choices
from torchrl_wpo.objectives.contexts import (
    bound,
    may_meet_half,
    one_at_a_time,
    widened,
    without_autocast,
)
from torchrl_wpo.objectives.critic_objective import CategoricalObjective, CriticObjective
from torchrl_wpo.objectives.critics import Actions, ChoiceCritics, Critics, Way
from torchrl_wpo.objectives.families.categorical import CategoricalFamily
from torchrl_wpo.objectives.families.general import Estimation
from torchrl_wpo.objectives.multi_step import MultiStepRows
from torchrl_wpo.objectives.policy import NO_DRAWS, Draws, Policy
from torchrl_wpo.objectives.settings import Check, Settings, one_of
from torchrl_wpo.objectives.states import States
from torchrl_wpo.objectives.steady import Steady
from torchrl_wpo.objectives.temperature import OptionalEntropyLoss
from torchrl_wpo.objectives.transitions import next_states
from torchrl_wpo.objectives.utils import overlap, require_keys, require_shape

T = TypeVar("T")
A = TypeVar("A", bound=Actor)
_WAYS = {Way.VMAP: "vmap", Way.LOOP: "a loop", Way.AUTOGRAD: "plain autograd"}


def _normalises_the_batch(layer: nn.Module) -> bool:
    """torch's layers, TorchRL's ``BatchRenorm1d`` and most people's own use this name."""
    is_per_sample = isinstance(layer, nn.InstanceNorm1d | nn.InstanceNorm2d | nn.InstanceNorm3d)
    return hasattr(layer, "running_mean") and not is_per_sample


class SoftCriticLoss(Settings, OptionalEntropyLoss):
    """``SACLoss`` with the critic options that :class:`WPOLoss` documents.

    Its actor's term is SAC's, so it is also the baseline that differs from WPO in that alone.
    """

    @dataclass
    class _AcceptedKeys(SACLoss.default_keys):
        """``SACLoss``'s keys, and that of a critic which gives every choice's value."""

        action_value: NestedKey = "action_value"

    default_keys = _AcceptedKeys
    tensor_keys: _AcceptedKeys

    CHECKS: ClassVar[dict[str, Check]] = {
        "ensemble": one_of("min", "mean"),
        "bootstrap": one_of("mean", "max"),
        "bootstrap_samples": check_count,
        "joint_batch": one_of("auto", True, False),
        "reduction": one_of("mean", "sum", "none"),
    }
    chunk_size: int | None = None
    """The most rows that a network sees at once. ``LineSearchStepper`` sets it."""

    def __init__(
        self,
        actor_network: Any,
        qvalue_network: Any,
        *,
        entropy_bonus: bool = True,
        ensemble: str = "min",
        bootstrap: str = "mean",
        bootstrap_samples: int = 1,
        joint_batch: bool | Literal["auto"] = "auto",
        critic_objective: CriticObjective | None = None,
        **sac: Any,
    ) -> None:
        super().__init__(actor_network, qvalue_network, entropy_bonus=entropy_bonus, **sac)
        self._way: Way | None = None
        self._has_memory = chunks.has_memory(self.qvalue_network)
        self.ensemble = ensemble
        self.bootstrap = bootstrap
        self.bootstrap_samples = bootstrap_samples
        self.joint_batch: Any = joint_batch
        if joint_batch == "auto" and self.joint_batch and not self._has_value_network:
            _private.await_updater(self)  # a CrossQ script has none, and needs no targets
        self.multi_step_rows = MultiStepRows(self._reader.fallbacks)
        self.critic_objective: Any = critic_objective
        if self._makes_room and self.entropy_bonus and not self._lacks_target:
            cast(Any, critic_objective).make_room(self._alpha, self.target_entropy)
        # A weight that is shared with the actor is stored as plain data, and is no statistic.
        own = TensorDict.from_module(self.qvalue_network).items(True, True)
        self._statistics = [key for key, value in own if not isinstance(value, nn.Parameter)]
        self.make_value_estimator()  # SACLoss waits for the first call, which may be compiled
        self.register_load_state_dict_pre_hook(loading.accept_sac_state)

    def __setattr__(self, name: str, value: Any) -> None:
        built = "_has_memory" in vars(self)  # and not while SACLoss is still being built
        if name == "joint_batch" and value == "auto":
            value = any(map(_normalises_the_batch, self.qvalue_network.modules()))
        if name == "critic_objective":
            if value is not None and self._has_value_network:
                raise ValueError("A critic_objective needs the target from Q: drop value_network.")
            self._plain_objective = value is None
            value = CriticObjective(self.loss_function) if value is None else value
        if name == "loss_function" and built and self._plain_objective:
            super().__setattr__("critic_objective", CriticObjective(value))
        super().__setattr__(name, value)

    @property
    def _has_value_network(self) -> bool:
        return "value_network" in vars(self)

    def make_value_estimator(self, value_type: Any = None, **hyperparams: Any) -> Any:
        made = super().make_value_estimator(value_type, **hyperparams)
        # Otherwise its discount moves to the device at the first call, perhaps inside a graph.
        self.value_estimator.to(self.log_alpha.device)
        return made

    def _estimation(self) -> Estimation:
        return Estimation(1, 0.0)

    def _actor(self, kind: type[A], batch: TensorDictBase, *, target: bool = False) -> A:
        return kind(
            self._reader,
            self.target_actor_network_params if target else self.actor_network_params,
            batch,
            key=self._action_keys[0],
            estimation=self._estimation(),
            exploration=ExplorationType.RANDOM,
            chunk_size=self.chunk_size,
        )

    def _draw(self, policy: Policy, count: int, antithetic: bool = False) -> Draws:
        with without_autocast(self.log_alpha.device):
            return policy.draw(count, antithetic)

    def _gives_every_choice(self, policy: Policy) -> bool:
        """Whether the critics are ``DiscreteSACLoss``'s, which read no action."""
        if not any(family.discrete for family in policy.families):
            return False
        if overlap([part.key for part in policy.parts], self.qvalue_network.in_keys):
            return False
        if len(policy.parts) > 1 or not isinstance(policy.families[0], CategoricalFamily):
            raise ValueError(
                "A critic that reads no action serves only one categorical choice, whose class "
                "overrides neither sample nor log_prob. Add "
                f"{[part.key for part in policy.parts]} to its in_keys."
            )
        return True

    def _choices(self, policy: Policy, draws: Draws, batch: TensorDictBase) -> list[Choices]:
        """The policy's categorical parts."""
        apart = self._gives_every_choice(policy)  # then each agent has its own values
        return [
            Choices(policy, draws, index, family.probs.ndim - 1 if apart else batch.ndim, apart)
            for index, family in enumerate(policy.families)
            if isinstance(family, CategoricalFamily)
        ]

    @property
    def _prefers_loop(self) -> bool:
        """On a CPU, an eager loop over two critics beats ``vmap``. It would draw other dropout."""
        is_eager_on_cpu = self.log_alpha.is_cpu and not torch.compiler.is_compiling()
        is_quicker = is_eager_on_cpu and self.num_qvalue_nets <= 2
        return self.deactivate_vmap or (is_quicker and self.vmap_randomness == "error")

    def _with_critics(self, policy: Policy, use: Callable[[Critics], T]) -> T:
        """``use(critics)``, in the quickest way that their layers allow, which is remembered."""
        first = max(self._way or Way.VMAP, Way.LOOP if self._prefers_loop else Way.VMAP)
        network, key = self.qvalue_network, self.tensor_keys.state_action_value
        make: Callable[..., Critics] = Critics
        if self._gives_every_choice(policy):
            make = partial(ChoiceCritics, policy.families[0])
            key = key if key in network.out_keys else self.tensor_keys.action_value

        def attempt(way: Way) -> T:
            options = self.vmap_randomness, self.chunk_size
            result = use(make(network, self._has_memory, key, way, *options))
            if way is not first:
                self._way = way
            return result

        ways = {name: partial(attempt, way) for way, name in _WAYS.items() if way >= first}
        return self._reader.fallbacks.first_that_works("The ensemble of critics", ways)

    def _as_stored(self, policy: Policy, actions: Actions, batch: TensorDictBase) -> Actions:
        """Drawn choices in the type and the shape in which the critics meet the stored ones."""
        for key, family in policy.parts:
            if family.discrete and actions and (stored := batch.get(key, None)) is not None:
                action = actions[key].to(stored.dtype)
                fits = (*action.shape[1:], 1) == stored.shape
                actions = actions | {key: action.unsqueeze(-1) if fits else action}
        return actions

    def _ensemble_value(self, prediction: Tensor) -> Tensor:
        value = self.critic_objective.value(prediction)
        return value.amin(0) if self.ensemble == "min" else value.mean(0)

    def _frozen_value(
        self, critics: Critics, states: TensorDictBase, actions: Actions, params: Any = None
    ) -> Tensor:
        """Q, ``[samples, *states]``, under ``params`` or the critics' own weights, detached."""
        params = _private.detached_qvalue_params(self) if params is None else params
        prediction = critics.predict(critics.pair(states, actions), params, states.shape)
        return self._ensemble_value(critics.pick(prediction, actions))

    def _value(self, policy: Policy, batch: TensorDictBase, actions: Actions) -> Tensor:
        """The same, for any of the policy's actions."""
        actions = self._as_stored(policy, actions, batch)
        with Steady(self.qvalue_network):
            return self._with_critics(
                policy, partial(self._frozen_value, states=batch, actions=actions)
            )

    def _value_gradient(
        self, policy: Policy, batch: TensorDictBase, actions: Actions
    ) -> tuple[Actions, Tensor]:
        """``∇ₐQ`` in the continuous parts, and Q, for each sample.

        An action may also move the Q of a later step or of another agent. That counts, in
        proportion to the weight of that state, so a masked state has no say.
        """
        _private.detached_qvalue_params(self)  # it is cached, so torch.func must not make it
        actions = self._as_stored(policy, actions, batch)
        movable = {key: actions[key] for key, family in policy.parts if not family.discrete}
        if not movable:
            return {}, self._value(policy, batch, actions)

        def summed(critics: Critics, moved: Actions) -> tuple[Tensor, Tensor]:
            with widened(is_half and may_meet_half(self.qvalue_network, batch)):
                value = self._frozen_value(critics, batch, actions | moved)
            states = States(self, batch, value[0])
            counted = value * states.weights() if states.is_weighted else value
            return counted.sum(), value

        # No GradScaler protects this backward pass, and float16 would flush small gradients to 0.
        device = self.log_alpha.device
        is_half = torch.is_autocast_enabled(device.type)
        is_half = is_half and torch.get_autocast_dtype(device.type) == torch.float16
        with Steady(self.qvalue_network), without_autocast(device) if is_half else nullcontext():
            gradients, value = self._with_critics(
                policy, lambda critics: critics.action_gradient(partial(summed, critics), movable)
            )
        states = States(self, batch, value[0])
        if states.is_weighted:
            for key, gradient in gradients.items():
                weight = align(states.weights(), gradient[0])
                gradients[key] = torch.where(weight > 0, gradient / weight, 0.0)
        return gradients, value

    @one_at_a_time
    def actor_loss(self, tensordict: TensorDictBase) -> tuple[Tensor, dict[str, Tensor]]:
        actor = self._actor(Actor, tensordict)
        policy = actor.policy()
        draws = policy.follow(policy.draw(1))
        # Whatever made the critics' input is not the actor's to train.
        value = self._value(policy, actor.written.detach(), policy.actions(draws))[0]
        states = States(self, tensordict, value)
        log_prob = total(policy.over(states.shape).log_probs(draws))[0]
        return states.reduce(self._alpha * log_prob - value), {"log_prob": log_prob.detach()}

    @torch.no_grad()
    def _predict_target(self, critics: Critics, pairs: TensorDictBase, batch: torch.Size) -> Tensor:
        params = self.target_qvalue_network_params
        if self.delay_qvalue:
            for key in self._statistics:  # target updaters skip them
                params.get(key).copy_(self.qvalue_network_params.get(key))
        return critics.predict(pairs, params, batch)

    def _predict_both(
        self,
        critics: Critics,
        now: tuple[TensorDictBase, Actions],
        after: tuple[TensorDictBase, Actions],
    ) -> tuple[Tensor, Tensor]:
        """The critics' outputs for the stored actions, and their targets' for the next ones."""
        pairs, next_pairs, batch = critics.pair(*now), critics.pair(*after), now[0].shape
        has_targets = self.delay_qvalue and not _private.awaits_updater(self)

        predict_target = partial(self._predict_target, critics, batch=batch)
        if self.joint_batch:
            pairs = torch.cat([pairs, next_pairs])
            prediction = critics.predict(pairs, self.qvalue_network_params, batch)
            joint = predict_target(pairs) if has_targets else prediction
            prediction, next_prediction = prediction[:, :1], joint[:, 1:].detach()
        else:
            next_prediction = predict_target(next_pairs)
            prediction = critics.predict(pairs, self.qvalue_network_params, batch)
        return critics.pick(prediction, now[1])[:, 0], critics.pick(next_prediction, after[1])

    def _target(self, batch: TensorDictBase, next_value: Tensor) -> Tensor:
        estimator = self.value_estimator
        if type(estimator) is TD0Estimator and not estimator.average_rewards:  # it needs no copy
            return estimator.value_estimate(batch, next_value=next_value)
        transitions = batch.clone(False).set(("next", estimator.tensor_keys.value), next_value)
        return estimator.value_estimate(transitions)

    def _next_actions(
        self, policy: Policy, batch: TensorDictBase
    ) -> tuple[Draws, Choices | None, Actions]:
        """The bootstrap's draws, the one choice over which its mean is exact, and its actions."""
        if self.bootstrap == "mean" and self._gives_every_choice(policy):
            return NO_DRAWS, self._choices(policy, NO_DRAWS, batch)[0], {}
        draws = self._draw(policy, self.bootstrap_samples)
        choices = self._choices(policy, draws, batch) if self.bootstrap == "mean" else []
        summed = next((x for x in choices if x.is_single and x.is_few), None)
        actions = summed.actions() if summed else policy.actions(draws)
        return draws, summed, self._as_stored(policy, actions, batch)

    def _goes_on(self, batch: TensorDictBase, states: States) -> Tensor:
        """Whether each state counts, and its episode has not ended with its next state."""
        done = batch.get(("next", self.tensor_keys.done))
        ended = done | batch.get(("next", self.tensor_keys.terminated), done)
        return ~ended.squeeze(-1) & (states.weights() > 0)

    @property
    def _makes_room(self) -> bool:
        """Whether the critics' range is to follow the entropy bonus."""
        objective = self.critic_objective
        return isinstance(objective, CategoricalObjective) and objective.bonus is not None

    def critic_loss(self, tensordict: TensorDictBase) -> Tensor:
        """``loss_qvalue`` alone, for further steps of the critics."""
        return self.qvalue_loss(tensordict)[0]

    def qvalue_loss(self, tensordict: TensorDictBase) -> tuple[Tensor, dict[str, Tensor]]:
        """The critics' loss, whose target comes from the value network if there is one."""
        if self._has_value_network:
            batch = self._with_terminations(tensordict)
            return self.qvalue_v1_loss(batch.clone(False).set("next", next_states(self, batch)))
        return self.qvalue_v2_loss(tensordict)

    def _with_terminations(self, batch: TensorDictBase) -> TensorDictBase:
        """The batch, in which each n-step row that reaches a termination says so."""
        if self.multi_step_rows.marked or not batch.ndim:
            return batch
        steps = batch.get(self.value_estimator.tensor_keys.steps_to_next_obs, None)
        if steps is None:
            return batch
        keys = self.tensor_keys
        key = keys.done if batch.get(("next", keys.terminated), None) is None else keys.terminated
        return self.multi_step_rows.mend(batch, steps, key, self.actor_network.in_keys)

    @one_at_a_time
    def value_loss(self, tensordict: TensorDictBase) -> tuple[Tensor, dict[str, Tensor]]:
        """The value network's loss against ``E[Q − α log π]``, under the targets of both."""
        actor = self._actor(Actor, tensordict, target=True)
        with torch.no_grad(), actor.holding_weights():
            policy = actor.policy()
            draws = self._draw(policy, self.bootstrap_samples)
            actions = self._as_stored(policy, policy.actions(draws), tensordict)
            params = self.target_qvalue_network_params
            value = partial(
                self._frozen_value, states=actor.written, actions=actions, params=params
            )
            target = self._with_critics(policy, value).mean(0)
            log_probs = policy.over(target.shape).mean_log_probs(draws)
            target = target - self._tempered(self._by_kind(policy, log_probs))
        with bound(self.value_network, self.value_network_params):
            outputs = self.value_network(tensordict.select(*self.value_network.in_keys).detach())
        prediction = outputs.get(self.tensor_keys.value).squeeze(-1)
        loss = distance_loss(prediction, target, loss_function=self.loss_function)
        return States(self, tensordict, loss).reduce(loss), {}

    @one_at_a_time
    def qvalue_v2_loss(self, tensordict: TensorDictBase) -> tuple[Tensor, dict[str, Tensor]]:
        """The critics' loss against the value estimator's target, and the largest TD error."""
        keys = self.tensor_keys
        require_keys(tensordict, (*self._action_keys, ("next", keys.reward), ("next", keys.done)))
        tensordict = self._with_terminations(tensordict)
        actor = self._actor(Actor, next_states(self, tensordict))
        with torch.no_grad(), actor.holding_weights():
            policy = actor.policy()
            draws, summed, next_actions = self._next_actions(policy, tensordict)
        for key, drawn in next_actions.items():
            require_shape(key, tensordict.get(key), drawn.shape[1:])
        actions = {key: tensordict.get(key).unsqueeze(0) for key, _ in policy.parts}
        if self._way is None and torch.is_grad_enabled() and not torch.compiler.is_compiling():
            # Some layers fail only in the backward pass, when it is too late to change the way.
            with torch.no_grad():
                self._value_gradient(policy, tensordict, actions)
            self._way = self._way or Way.VMAP
        prediction, next_prediction = self._with_critics(
            policy,
            partial(
                self._predict_both, now=(tensordict, actions), after=(actor.written, next_actions)
            ),
        )

        with torch.no_grad():
            value = self._ensemble_value(next_prediction)
            states = States(self, tensordict, value[0])
            for key in (("next", keys.reward), ("next", keys.done)):
                require_shape(key, tensordict.get(key), (*states.shape, 1))
            policy, bonus = policy.over(states.shape), None
            if self.entropy_bonus:
                self._meet(policy, draws)
                log_prob = self._by_kind(policy, policy.mean_log_probs(draws))
                bonus = -self._tempered(log_prob)
                if self._makes_room and self.training:
                    kinds = log_prob.reshape(*states.shape, -1).unbind(-1)
                    entropy = torch.stack([states.mean(x) for x in kinds])
                    self.critic_objective.make_room(self._alpha, entropy)
                    value = self._ensemble_value(next_prediction)
            value = summed.expectation(value) if summed else value
            value = value.mean(0) if self.bootstrap == "mean" else value.amax(0)
            value = value if bonus is None else value + bonus
            fault = policy.check_masks(partial(self._goes_on, tensordict, states))
            value = (value if isinstance(fault, float) else value + fault).unsqueeze(-1)
            target = self._target(tensordict, value).squeeze(-1)
            target = target.to(prediction.dtype).expand(prediction.shape[:-1])
            td_error = (self.critic_objective.value(prediction) - target).abs().amax(0)
        loss = self.critic_objective(prediction, target).sum(0)
        return states.reduce(loss), {"td_error": td_error}
