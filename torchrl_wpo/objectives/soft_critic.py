"""The critic's side of WPO."""

from typing import Any

import torch
from tensordict import NestedKey, TensorDictBase
from tensordict.utils import expand_as_right
from torch import Tensor, nn
from torchrl.data import Composite
from torchrl.objectives import SACLoss

from torchrl_wpo._checks import check_choice, check_count
from torchrl_wpo.objectives.critic_objective import CriticObjective
from torchrl_wpo.objectives.families.general import Estimation
from torchrl_wpo.objectives.families.reader import FamilyReader
from torchrl_wpo.objectives.policy import Draws, Policy
from torchrl_wpo.objectives.states import States
from torchrl_wpo.objectives.utils import Steady, require_keys, require_shape


class SoftCriticLoss(SACLoss):
    """``SACLoss`` with the critic options that :class:`WPOLoss` documents.

    Its actor's term is SAC's, so it is also the baseline that differs from WPO in that alone.
    """

    def __init__(
        self,
        actor_network: Any,
        qvalue_network: Any,
        *,
        entropy_bonus: bool = True,
        ensemble: str = "min",
        bootstrap: str = "mean",
        bootstrap_samples: int = 1,
        joint_batch: bool = False,
        critic_objective: CriticObjective | None = None,
        estimation: Estimation = Estimation(1, 0.0),  # noqa: B008
        **sac: Any,
    ) -> None:
        check_choice("ensemble", ensemble, "min", "mean")
        check_choice("bootstrap", bootstrap, "mean", "max")
        check_choice("reduction", sac.get("reduction"), None, "mean", "sum", "none")
        check_count(bootstrap_samples=bootstrap_samples)
        reader = FamilyReader(actor_network, estimation, transport=True)
        if not entropy_bonus:
            sac["target_entropy"] = 0.0
        super().__init__(actor_network, qvalue_network, **sac)
        self._reader = reader
        self.entropy_bonus = entropy_bonus
        self.ensemble = ensemble
        self.bootstrap = bootstrap
        self.bootstrap_samples = bootstrap_samples
        self.joint_batch = joint_batch
        self.critic_objective = critic_objective or CriticObjective(self.loss_function)
        self._critic_buffer_keys = [
            key
            for key, value in self.qvalue_network_params.items(True, True)
            if self.delay_qvalue and not isinstance(value, nn.Parameter)
        ]
        # SACLoss makes these two at the first call, where they would break a compiled graph.
        self._default_value_estimator()
        self._settle_target_entropy()

    def _settle_target_entropy(self) -> None:
        """Work it out now, if the spec has the action under the present key."""
        spec = self._action_spec
        spec = getattr(self.actor_network, "spec", None) if spec is None else spec
        if isinstance(spec, Composite):
            spec = spec.get(self.tensor_keys.action, None)
        if spec is not None or self._target_entropy != "auto":
            _ = self.target_entropy

    def make_value_estimator(self, value_type: Any = None, **hyperparams: Any) -> Any:
        made = super().make_value_estimator(value_type, **hyperparams)
        # Otherwise its discount moves to the device at the first call, perhaps inside a graph.
        self._value_estimator.to(self.log_alpha.device)
        return made

    def set_keys(self, **keys: NestedKey) -> None:
        super().set_keys(**keys)
        if "entropy_bonus" in vars(self):  # not while SACLoss is still being built
            self._settle_target_entropy()

    @property
    def _alpha(self) -> Tensor:
        log_alpha = self.log_alpha.detach()
        if self.min_log_alpha is not None or self.max_log_alpha is not None:
            log_alpha.clamp_(self.min_log_alpha, self.max_log_alpha)
        return log_alpha.exp() * self.entropy_bonus

    def _alpha_loss(self, log_prob: Tensor) -> Tensor:
        if self.entropy_bonus:
            return super()._alpha_loss(log_prob)
        return self.log_alpha * torch.zeros_like(log_prob)  # still takes backward()

    def _policy(self, tensordict: TensorDictBase, params: TensorDictBase) -> Policy:
        with params.to_module(self.actor_network, preserve_module_state=False):
            return self._reader(tensordict, self.tensor_keys.action)

    @staticmethod
    def _draw(policy: Policy, count: int, antithetic: bool = False) -> Draws:
        with torch.autocast(policy.params[0].device.type, enabled=False):
            draws = policy.draw(count, antithetic)
        if not all(draw.latent.is_floating_point() for draw in draws):
            raise TypeError("The policy draws discrete actions: use NPGLoss.")
        return draws

    def _pair(self, states: TensorDictBase, actions: dict[NestedKey, Tensor]) -> TensorDictBase:
        """The critic's input for ``[samples, *states, ...]`` actions.

        Samples join the first batch dimension: layers such as ``Conv2d`` take no further one.
        """
        keys = [key for key in self.qvalue_network.in_keys if key not in actions]
        pairs, count = states.select(*keys, strict=False), len(next(iter(actions.values())))
        if states.ndim == 0:
            pairs = pairs.unsqueeze(0)
        if count > 1:
            pairs = pairs.expand(count, *pairs.shape).reshape(-1, *pairs.shape[1:])
        for key, action in actions.items():
            pairs.set(key, action.flatten(0, 1) if states.ndim else action)
        return pairs

    def _predict(self, pairs: TensorDictBase, params: TensorDictBase, batch: torch.Size) -> Tensor:
        """Every critic's output, ``[critics, samples, *states, features]``."""
        key = self.tensor_keys.state_action_value
        if self.deactivate_vmap:  # TorchRL's stand-in for vmap recompiles at every call
            outputs = []
            for member in params.unbind(0):
                with member.to_module(self.qvalue_network, preserve_module_state=False):
                    outputs.append(self.qvalue_network(pairs.copy()).select(key, strict=False))
            stacked: Any = torch.stack(outputs)
            output = stacked.get(key, None)
        else:
            output = self._vmap_qnetworkN0(pairs, params).get(key, None)
        if output is None:
            raise KeyError(f"The critic wrote no {key!r}: see set_keys(state_action_value=...).")
        if output.ndim == pairs.ndim + 1:
            output = output.unsqueeze(-1)
        output = output.to(torch.promote_types(output.dtype, torch.float32))
        return output.unflatten(1, (-1, batch[0])) if batch else output

    def _ensemble_value(self, prediction: Tensor) -> Tensor:
        value = self.critic_objective.value(prediction)
        return value.amin(0) if self.ensemble == "min" else value.mean(0)

    def _frozen_value(self, states: TensorDictBase, actions: dict[NestedKey, Tensor]) -> Tensor:
        """Q, ``[samples, *states]``, with a gradient in the actions alone."""
        with Steady(self.qvalue_network):
            prediction = self._predict(
                self._pair(states, actions), self._cached_detached_qvalue_params, states.shape
            )
        return self._ensemble_value(prediction)

    def actor_loss(self, tensordict: TensorDictBase) -> tuple[Tensor, dict[str, Tensor]]:
        states = tensordict.copy()
        policy = self._policy(states, self.actor_network_params)
        draws = policy.follow(policy.draw(1))
        value = self._frozen_value(states, policy.actions(draws))[0]
        log_prob = policy.over(value.ndim).log_prob(draws)[0]
        loss = States(self, tensordict, value).reduce(self._alpha * log_prob - value)
        return loss, {"log_prob": log_prob.detach()}

    def _next_states(self, tensordict: TensorDictBase) -> TensorDictBase:
        states = tensordict.get("next").copy()
        if self.skip_done_states:
            # What follows a termination may be invalid. Its value is multiplied by zero, so any
            # valid state can stand in, which spares the host sync of indexing by a mask.
            ended = states.get(self.tensor_keys.terminated, states.get(self.tensor_keys.done))
            for key in (*self.actor_network.in_keys, *self.qvalue_network.in_keys):
                before, after = tensordict.get(key, None), states.get(key, None)
                if before is not None and after is not None:
                    mask = expand_as_right(ended.squeeze(-1), after)
                    states.set(key, torch.where(mask, before, after))
        return states

    @torch.no_grad()
    def _next_draw(self, states: TensorDictBase) -> tuple[Policy, Draws]:
        policy = self._policy(states, self.actor_network_params)
        return policy, self._draw(policy, self.bootstrap_samples)

    @torch.no_grad()
    def _predict_target(self, pairs: TensorDictBase, batch: torch.Size) -> Tensor:
        params = self.target_qvalue_network_params
        for key in self._critic_buffer_keys:  # target updaters skip normalisation statistics
            params.get(key).copy_(self.qvalue_network_params.get(key))
        return self._predict(pairs, params, batch)

    def critic_loss(self, tensordict: TensorDictBase) -> Tensor:
        """``loss_qvalue`` alone, for further steps of the critics."""
        return self.qvalue_v2_loss(tensordict)[0]

    def qvalue_v2_loss(self, tensordict: TensorDictBase) -> tuple[Tensor, dict[str, Tensor]]:
        """The critics' loss against the value estimator's target, and the largest TD error."""
        keys, batch = self.tensor_keys, tensordict.shape
        require_keys(tensordict, (keys.action, ("next", keys.reward), ("next", keys.done)))
        next_states = self._next_states(tensordict)
        policy, draws = self._next_draw(next_states)
        next_actions = policy.actions(draws)
        for key, drawn in next_actions.items():
            require_shape(key, tensordict.get(key), drawn.shape[1:])
        actions = {key: tensordict.get(key).unsqueeze(0) for key in next_actions}
        pairs, next_pairs = self._pair(tensordict, actions), self._pair(next_states, next_actions)

        if self.joint_batch:
            pairs = torch.cat([pairs, next_pairs])
            prediction = self._predict(pairs, self.qvalue_network_params, batch)
            joint = self._predict_target(pairs, batch) if self.delay_qvalue else prediction
            next_prediction = joint[:, 1:].detach()
        else:
            next_prediction = self._predict_target(next_pairs, batch)
            prediction = self._predict(pairs, self.qvalue_network_params, batch)
        prediction = prediction[:, 0]

        with torch.no_grad():
            value = self._ensemble_value(next_prediction)
            value = value.mean(0) if self.bootstrap == "mean" else value.amax(0)
            states = States(self, tensordict, value)
            if self.entropy_bonus:
                log_prob = policy.over(states.ndim).log_prob(draws)
                value = value - self._alpha * log_prob.mean(0)
            value = value.unsqueeze(-1)
            for key in (("next", keys.reward), ("next", keys.done)):
                require_shape(key, tensordict.get(key), value.shape)
            transitions = tensordict.clone(False)
            transitions.set(("next", self.value_estimator.tensor_keys.value), value)
            target = self.value_estimator.value_estimate(transitions).squeeze(-1)
            target = target.to(prediction.dtype).expand(prediction.shape[:-1])
            td_error = (self.critic_objective.value(prediction) - target).abs().amax(0)
        loss = self.critic_objective(prediction, target).sum(0)
        return states.reduce(loss), {"td_error": td_error}
