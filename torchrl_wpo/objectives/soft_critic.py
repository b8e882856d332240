"""The critics' side of WPO, which is SAC's with some further options."""

from dataclasses import dataclass
from typing import Any, ClassVar, Literal

import torch
from tensordict import NestedKey, TensorDict, TensorDictBase
from torch import Tensor, nn
from torchrl.objectives import SACLoss, distance_loss
from torchrl.objectives.value import TD0Estimator

from torchrl_wpo import _private
from torchrl_wpo._checks import Check, CheckedSettings, check_count, one_of
from torchrl_wpo._torch.contexts import bound, one_at_a_time, without_autocast
from torchrl_wpo.objectives import loading
from torchrl_wpo.objectives.actor import Actor
from torchrl_wpo.objectives.adapters.buffers import (
    copy_from_loss,
    copy_into_loss,
    followed_buffers,
    normalises_the_batch,
)
from torchrl_wpo.objectives.adapters.chunks import has_memory
from torchrl_wpo.objectives.batch_weights import BatchWeights
from torchrl_wpo.objectives.choices import Choices, as_stored, gives_table
from torchrl_wpo.objectives.critic_objective import CategoricalObjective, CriticObjective
from torchrl_wpo.objectives.critics import Critics
from torchrl_wpo.objectives.families.base import FisherOptions
from torchrl_wpo.objectives.families.categorical import CategoricalFamily
from torchrl_wpo.objectives.keys import require_keys, require_shape
from torchrl_wpo.objectives.policy import FactoredPolicy, Samples
from torchrl_wpo.objectives.temperature import OptionalEntropyLoss
from torchrl_wpo.objectives.transitions import MultiStepRows, next_states


class SoftCriticLoss(CheckedSettings, OptionalEntropyLoss):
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
    _has_plain_objective = _has_tried_backward = False

    def __init__(
        self,
        actor_network: Any,
        qvalue_network: Any,
        *,
        ensemble: str = "min",
        bootstrap: str = "mean",
        bootstrap_samples: int = 1,
        joint_batch: bool | Literal["auto"] = "auto",
        critic_objective: Any = None,
        **sac: Any,
    ) -> None:
        super().__init__(actor_network, qvalue_network, **sac)
        if self.num_qvalue_nets == 1:  # SACLoss keeps a list of one as views, which nothing trains
            shared = {weight.data_ptr() for weight in actor_network.parameters()}
            with self.qvalue_network_params.unlock_() as params:
                for key, view in list(params.items(True, True)):
                    if not view.is_leaf and view.data_ptr() not in shared:
                        params.set(key, nn.Parameter(view.detach()))
        self._has_value_network = sac.get("value_network") is not None
        self._critics_have_memory = has_memory(self.qvalue_network)
        self.ensemble = ensemble
        self.bootstrap, self.bootstrap_samples = bootstrap, bootstrap_samples
        self.joint_batch: Any = joint_batch
        if joint_batch == "auto" and self.joint_batch and not self._has_value_network:
            _private.await_updater(self)  # a CrossQ script has none, and needs no targets
        self.multi_step_rows = MultiStepRows()
        self.critic_objective = critic_objective
        has_target = self.entropy_bonus and not self._lacks_target
        if has_target and isinstance(critic_objective, CategoricalObjective):
            critic_objective.make_room(self._alpha, self.target_entropy)
        # A weight that is shared with the actor is stored as plain data, and is no statistic.
        own = TensorDict.from_module(self.qvalue_network).items(True, True)
        self._statistics = [key for key, value in own if not isinstance(value, nn.Parameter)]
        self._followed = followed_buffers(actor_network, qvalue_network)
        self.register_state_dict_pre_hook(copy_into_loss)
        self.register_load_state_dict_post_hook(copy_from_loss)
        # SACLoss waits for the first call, which may be compiled, and so for any set_keys.
        if not self._has_value_network or self.tensor_keys.value in self.value_network.out_keys:
            self.make_value_estimator()
        self.register_load_state_dict_pre_hook(loading.accept_sac_state)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "joint_batch" and value == "auto":
            value = any(map(normalises_the_batch, self.qvalue_network.modules()))
        if name == "critic_objective":
            if value is not None and self._has_value_network:
                raise ValueError("A critic_objective needs the target from Q: drop value_network.")
            self._has_plain_objective = value is None
            value = CriticObjective(self.loss_function) if value is None else value
        if name == "loss_function" and self._has_plain_objective:
            super().__setattr__("critic_objective", CriticObjective(value))
        super().__setattr__(name, value)

    def make_value_estimator(self, value_type: Any = None, **hyperparams: Any) -> Any:
        made = super().make_value_estimator(value_type, **hyperparams)
        # Otherwise its discount moves to the device at the first call, perhaps inside a graph.
        self.value_estimator.to(self.log_alpha.device)
        return made

    def _fisher_options(self) -> FisherOptions:
        return FisherOptions(samples=1)

    @one_at_a_time
    def actor_loss(self, tensordict: TensorDictBase) -> tuple[Tensor, dict[str, Tensor]]:
        """Return SAC's ``α log π − Q`` at a reparameterised sample, and its ``log_prob``."""
        policy = Actor(self, tensordict).policy()
        samples = policy.follow(policy.draw(1))
        # Whatever made the critics' input is not the actor's to train.
        value = Critics(self, policy, policy.states.detach()).value(policy.actions(samples))
        alpha_log_prob, log_prob = self._alpha_log_prob(
            policy, policy.over(value[0].shape).log_probs(samples)
        )
        loss = (alpha_log_prob - value)[0]
        return BatchWeights(self, tensordict, loss).reduce(loss), {"log_prob": log_prob[0].detach()}

    def critic_loss(self, tensordict: TensorDictBase) -> Tensor:
        """Return ``loss_qvalue`` alone, for a step of the critics, and write the priority."""
        loss, report = self.qvalue_loss(tensordict)
        tensordict.set(self.tensor_keys.priority, report["td_error"])
        return loss

    def qvalue_loss(self, tensordict: TensorDictBase) -> tuple[Tensor, dict[str, Tensor]]:
        """Return the critics' loss and ``td_error``. Any value network gives their target."""
        if not self._has_value_network:
            return self.qvalue_v2_loss(tensordict)
        batch = self.multi_step_rows.mend(self, tensordict)
        return self.qvalue_v1_loss(batch.clone(False).set("next", next_states(self, batch)))

    @one_at_a_time
    def qvalue_v2_loss(self, tensordict: TensorDictBase) -> tuple[Tensor, dict[str, Tensor]]:
        """Return the critics' loss against ``r + γ E[Q − α log π]``, and the largest TD error."""
        outcomes = ("next", self.tensor_keys.reward), ("next", self.tensor_keys.done)
        require_keys(tensordict, [*self._reader.action_keys(self.tensor_keys.action), *outcomes])
        batch = self.multi_step_rows.mend(self, tensordict)

        actor = Actor(self, next_states(self, batch))
        with torch.no_grad(), actor.active():
            policy = actor.policy()
            samples, summed = self._bootstrap_samples(policy)
        next_actions = policy.actions(samples) if summed is None else summed.actions()
        if policy.has_discrete:
            next_actions = as_stored(next_actions, policy, batch)
        for key, drawn in next_actions.items():
            require_shape(key, batch.get(key), drawn.shape[1:])
        actions = {key: batch.get(key).unsqueeze(0) for key in policy.parts}

        is_eager_training = torch.is_grad_enabled() and not torch.compiler.is_compiling()
        if is_eager_training and not self._has_tried_backward:
            # Some layers fail only in the backward pass, when it is too late to choose a backend.
            with torch.no_grad():
                Critics(self, policy, batch).value_and_gradient(actions)
            self._has_tried_backward = True
        critics = Critics(self, policy)
        prediction, next_prediction = critics.predict_transition(batch, actions, next_actions)

        with torch.no_grad():
            batch_weights = BatchWeights(self, batch, prediction[0, ..., 0])
            for key in outcomes:
                require_shape(key, batch.get(key), (*batch_weights.shape, 1))
            policy = policy.over(batch_weights.shape)
            bonus = self._entropy_bonus(policy, samples, batch_weights) if self.entropy_bonus else 0
            next_value = critics.ensemble_value(next_prediction)
            if summed is not None:
                next_value = summed.expectation(next_value)
            next_value = next_value.mean(0) if self.bootstrap == "mean" else next_value.amax(0)
            next_value = next_value + bonus
            if policy.has_discrete:  # an episode's last state may forbid every choice
                next_value += policy.check_masks(lambda: self._goes_on(batch, batch_weights))
            target = self._td_target(batch, next_value.unsqueeze(-1)).squeeze(-1)
            target = target.to(prediction.dtype).expand(prediction.shape[:-1])
            td_error = (self.critic_objective.value(prediction) - target).abs().amax(0)
        loss = self.critic_objective(prediction, target).sum(0)
        return batch_weights.reduce(loss), {"td_error": td_error}

    def _bootstrap_samples(self, policy: FactoredPolicy) -> tuple[Samples, Choices | None]:
        """Return samples of the next actions, and any one choice over which the mean is exact."""
        may_sum = self.bootstrap == "mean" and policy.has_discrete
        samples: Samples = {}
        if not (may_sum and gives_table(self.qvalue_network, policy)):
            with without_autocast(self.log_alpha.device):
                samples = policy.draw(self.bootstrap_samples)
        for key, family in policy.parts.items():
            if may_sum and isinstance(family, CategoricalFamily):
                choices = Choices(policy, samples, key)
                if choices.is_exact:
                    return samples, choices
        return samples, None

    def _entropy_bonus(
        self, policy: FactoredPolicy, samples: Samples, batch_weights: BatchWeights
    ) -> Tensor:
        """Return ``−α E[log π]``, ``[*states]``, and let a categorical critic make room for it."""
        if self._awaits_policy or policy.has_discrete:
            self._infer_target_entropy(policy, samples)
        alpha_log_prob, log_prob = self._alpha_log_prob(policy, policy.mean_log_probs(samples))
        is_categorical = isinstance(self.critic_objective, CategoricalObjective)
        if is_categorical and self.critic_objective.bonus is not None and self.training:
            kinds = log_prob.reshape(*batch_weights.shape, -1).unbind(-1)
            means = [batch_weights.reduce(x, "mean", prioritized=False) for x in kinds]
            self.critic_objective.make_room(self._alpha, torch.stack(means))
        return -alpha_log_prob

    def _goes_on(self, batch: TensorDictBase, batch_weights: BatchWeights) -> Tensor:
        """Return whether each state counts, and its episode has not ended with its next state."""
        done = batch.get(("next", self.tensor_keys.done))
        ended = done | batch.get(("next", self.tensor_keys.terminated), done)
        return ~ended.squeeze(-1) & (batch_weights.per_state() > 0)

    def _td_target(self, batch: TensorDictBase, next_value: Tensor) -> Tensor:
        estimator = self.value_estimator
        if type(estimator) is TD0Estimator and not estimator.average_rewards:  # it needs no copy
            return estimator.value_estimate(batch, next_value=next_value)
        transitions = batch.clone(False).set(("next", estimator.tensor_keys.value), next_value)
        return estimator.value_estimate(transitions)

    @one_at_a_time
    def value_loss(self, tensordict: TensorDictBase) -> tuple[Tensor, dict[str, Tensor]]:
        """Return the value network's loss against the target networks' ``E[Q − α log π]``."""
        actor = Actor(self, tensordict, target=True)
        with torch.no_grad(), actor.active():
            policy = actor.policy()
            with without_autocast(self.log_alpha.device):
                samples = policy.draw(self.bootstrap_samples)
            value = Critics(self, policy).target_value(policy.actions(samples)).mean(0)
            alpha_log_prob, _ = self._alpha_log_prob(
                policy, policy.over(value.shape).mean_log_probs(samples)
            )
        with bound(self.value_network, self.value_network_params):
            outputs = self.value_network(tensordict.select(*self.value_network.in_keys).detach())
        prediction = outputs.get(self.tensor_keys.value).squeeze(-1)
        loss = distance_loss(prediction, value - alpha_log_prob, loss_function=self.loss_function)
        return BatchWeights(self, tensordict, loss).reduce(loss), {}
