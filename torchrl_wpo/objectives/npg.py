"""The natural policy gradient."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

import torch
from tensordict import NestedKey, TensorDict, TensorDictBase
from tensordict.nn import TensorDictModuleBase, composite_lp_aggregate, dispatch
from torch import Tensor
from torchrl.modules import ValueNorm, set_recurrent_mode
from torchrl.objectives import PPOLoss

from torchrl_wpo import _private
from torchrl_wpo._checks import (
    check_count,
    check_finite,
    check_fraction,
    check_non_negative,
    check_positive,
)
from torchrl_wpo._torch import ranks
from torchrl_wpo._torch.autodiff import gradient
from torchrl_wpo.geometry.shapes import Tensors
from torchrl_wpo.objectives import loading
from torchrl_wpo.objectives.actor import SteadyActor
from torchrl_wpo.objectives.actor_reader import ActorReader
from torchrl_wpo.objectives.actor_step import ActorStep, Step, loss_of_step
from torchrl_wpo.objectives.clipping import AUTO_CLIP, Clipping, clip_range
from torchrl_wpo.objectives.compatible import CompatibleRegression
from torchrl_wpo.objectives.contexts import Objective, exclusive, one_at_a_time
from torchrl_wpo.objectives.families.general import Estimation
from torchrl_wpo.objectives.policy import Policy
from torchrl_wpo.objectives.settings import Check, Settings, one_of, optional
from torchrl_wpo.objectives.states import States
from torchrl_wpo.objectives.surrogate import MAX_LOG_RATIO, Surrogate, Terms
from torchrl_wpo.objectives.utils import as_list, as_path, require_keys
from torchrl_wpo.objectives.value_terms import value_terms


class NPGLoss(Settings, Clipping, PPOLoss):
    """The natural policy gradient, in place of ``ClipPPOLoss``.

    After ``loss_objective.backward()``, minus the actor's gradient is ``(F + damping·I)⁻¹ g``,
    sized to ``max_kl``, so SGD at rate 1 takes the natural step. ``g`` is the gradient of
    ``E[A·π/π_old]`` and of the entropy bonus, which ``loss_entropy`` therefore only reports.
    :class:`~torchrl_wpo.trainers.LineSearchStepper` makes it TRPO.

    With several agents, each has its own ratio, and ``g``, ``F`` and the KL divergence are means
    over states and agents. Keywords not listed here mean what they mean to ``ClipPPOLoss``.

    Args:
        actor_network: a ``ProbabilisticActor``, with discrete, continuous or composite actions.
        critic_network: the value network, if any. It may share a trunk with the actor.

    Keyword Args:
        max_kl: sizes the step so that ``½ ΔθᵀFΔθ`` equals it. ``None`` leaves it unsized.
            In a sized step, the entropy bonus fades as clipping stops the advantage's gradient.
        damping: added to the diagonal of ``F`` in the solve.
        cg_iterations: iterations of the solve.
        fisher_fraction: the share of the batch's first dimension, drawn at random, that ``F`` is
            averaged over. A recurrent actor on a batch with one dimension uses all of it.
        fisher_samples: draws in each state, for a family whose ``F`` has no closed form.
        clip_epsilon: ``g`` is the gradient of PPO's objective, clipped to this range (one number,
            or one for each side). ``"auto"`` is 0.2, except under ``LineSearchStepper``, whose
            one step needs no clipping. ``None`` never clips. A schedule may write to the attribute.
        entropy_coeff: one number or, for a composite action, a mapping from each part's key.
        regression: for a :class:`~torchrl_wpo.modules.LogLinearPolicy`, replaces the solve with
            a least-squares fit: ``"npg"`` fits the advantage on centred features, and ``"q_npg"``
            fits Q, read from ``value_target``, on raw ones. Adds ``regression_error``.
        ridge: that fit's damping.
        functional: off, each call reads the tensors that the networks hold then, even if you have
            replaced some. ``actor_network_params`` and the state dict's keys stay either way.

    Examples:
        >>> from tensordict.nn import TensorDictModule
        >>> from torchrl.modules import ProbabilisticActor, ValueOperator
        >>> actor = ProbabilisticActor(
        ...     TensorDictModule(torch.nn.Linear(3, 2), ["observation"], ["logits"]),
        ...     in_keys=["logits"],
        ...     distribution_class=torch.distributions.Categorical,
        ...     return_log_prob=True,
        ... )
        >>> loss = NPGLoss(actor, ValueOperator(torch.nn.Linear(3, 1)))
        >>> batch = actor(TensorDict(observation=torch.randn(8, 3), batch_size=8)).detach()
        >>> batch["advantage"] = batch["value_target"] = torch.randn(8, 1)
        >>> sorted(key for key in loss(batch).keys() if key.startswith("loss"))
        ['loss_critic', 'loss_entropy', 'loss_objective']
    """

    @dataclass
    class _AcceptedKeys(PPOLoss.default_keys):
        """``PPOLoss``'s keys, and the optional weight of each row."""

        priority_weight: NestedKey = "priority_weight"

    default_keys = _AcceptedKeys
    tensor_keys: _AcceptedKeys

    CHECKS: ClassVar[dict[str, Check]] = {
        "max_kl": optional(check_non_negative),
        "damping": check_non_negative,
        "cg_iterations": check_count,
        "fisher_fraction": check_fraction,
        "fisher_samples": check_count,
        "regression": one_of(None, "npg", "q_npg"),
        "ridge": check_non_negative,
        "entropy_coeff": optional(check_finite),
        "samples_mc_entropy": check_count,
        "loss_critic_type": one_of("l1", "l2", "smooth_l1"),
        "reduction": one_of("mean", "sum", "none"),
    }
    chunk_size: int | None = None
    """The most rows that a network sees at once. ``LineSearchStepper`` sets it."""
    in_stepper = False
    """Whether ``LineSearchStepper`` is calling it."""

    def __init__(
        self,
        actor_network: TensorDictModuleBase | None = None,
        critic_network: TensorDictModuleBase | None = None,
        *,
        max_kl: float | None = 0.01,
        damping: float = 0.1,
        cg_iterations: int = 10,
        fisher_fraction: float = 1.0,
        fisher_samples: int = 16,
        clip_epsilon: float | tuple[float, float] | Literal["auto"] | None = "auto",
        regression: Literal["npg", "q_npg"] | None = None,
        ridge: float = 0.0,
        entropy_bonus: bool = True,
        entropy_coeff: float | Mapping[NestedKey, float] | None = None,
        samples_mc_entropy: int = 1,
        normalize_advantage: bool = False,
        normalize_advantage_exclude_dims: tuple[int, ...] = (),
        advantage_norm: ValueNorm | None = None,
        critic_coeff: float | None = None,
        loss_critic_type: str = "smooth_l1",
        clip_value: bool | float | None = None,
        log_explained_variance: bool = True,
        separate_losses: bool = False,
        delay_actor: bool = False,
        max_importance_ratio: float | None = None,
        functional: bool = True,
        actor: TensorDictModuleBase | None = None,
        critic: TensorDictModuleBase | None = None,
        reduction: str | None = None,
        device: torch.device | None = None,
        gamma: None = None,
        advantage_key: None = None,
        value_target_key: None = None,
        value_key: None = None,
    ) -> None:
        optional(check_positive)(max_kl=max_kl)
        clip = clip_range(clip_epsilon)
        if not (clip > 0).all():
            raise ValueError(f"clip_epsilon must be above 0, got {clip_epsilon!r}.")
        if isinstance(clip_value, bool):
            widest = AUTO_CLIP if clip_epsilon is None else float(clip.max())
            clip_value = widest if clip_value else None
        actor_network = actor_network if actor is None else actor
        reader = ActorReader(actor_network, transport=False)
        super().__init__(
            actor_network,
            critic_network if critic is None else critic,
            entropy_bonus=entropy_bonus,
            entropy_coeff=entropy_coeff if isinstance(entropy_coeff, Tensor) else None,
            samples_mc_entropy=samples_mc_entropy,
            normalize_advantage=normalize_advantage,
            normalize_advantage_exclude_dims=normalize_advantage_exclude_dims,
            advantage_norm=advantage_norm,
            critic_coeff=critic_coeff,
            loss_critic_type=loss_critic_type,
            clip_value=clip_value,
            log_explained_variance=log_explained_variance,
            separate_losses=separate_losses,
            delay_actor=delay_actor,
            max_importance_ratio=max_importance_ratio,
            reduction=reduction,
            device=device,
            gamma=gamma,
            advantage_key=advantage_key,
            value_target_key=value_target_key,
            value_key=value_key,
        )
        self._entropy_coeffs: dict[tuple[str, ...], float] | None = None
        if not isinstance(entropy_coeff, Tensor | None):
            self.entropy_coeff: Any = entropy_coeff
        self._reader, self._follows_networks = reader, not functional
        self.use_prioritized_weights = "auto"
        self.max_kl = max_kl
        self.damping = damping
        self.cg_iterations = cg_iterations
        self.fisher_fraction = fisher_fraction
        self.fisher_samples = fisher_samples
        self.ridge = ridge
        self.regression = regression
        # A buffer, as in ClipPPOLoss, whose users anneal it in place.
        self.register_buffer("clip_epsilon", clip.to(self.entropy_coeff.device))
        self.register_buffer(
            "auto_clip", self.entropy_coeff.new_zeros(()).float(), persistent=False
        )
        self.clip_epsilon = clip_epsilon  # type: ignore[assignment]
        self.register_load_state_dict_pre_hook(loading.accept_ppo_state)
        self.register_state_dict_post_hook(loading.omit_unused_clip)
        self._list_outputs()

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "entropy_coeff":
            self._entropy_coeffs = None
            if isinstance(value, Mapping):
                for number in value.values():
                    check_finite(entropy_coeff=number)
                self._entropy_coeffs, value = {as_path(k): x for k, x in value.items()}, 0.0
        super().__setattr__(name, value)
        if name == "regression":
            self._fit = None if value is None else CompatibleRegression(self.actor_network, value)
        if name in ("entropy_bonus", "critic_coeff", "clip_value") and "_listed" in vars(self):
            if self.critic_network is not None and self.critic_coeff:
                _private.enable_critic_loss(self)
            self._list_outputs()

    def _list_outputs(self) -> None:
        """They are ``ClipPPOLoss``'s, in its order, which a call with keywords returns."""
        keys = ["loss_objective", "clip_fraction"]
        if self.entropy_bonus:
            keys += ["entropy", "loss_entropy"]
        if _private.has_critic_loss(self):
            keys += ["loss_critic", "value_clip_fraction"] if self.clip_value else ["loss_critic"]
        keys += ["ESS", "kl_approx", "max_ratio", "mean_ratio"]
        if keys != vars(self).get("_listed"):  # or it would undo select_out_keys()
            self.out_keys, self._listed = keys, list(keys)

    def make_value_estimator(self, value_type: Any = None, **hyperparams: Any) -> Any:
        made = super().make_value_estimator(value_type, **hyperparams)
        self.value_estimator.to(self.clip_epsilon.device)  # TorchRL leaves its discount on the host
        return made

    def entropy_coeff_of(self, key: NestedKey) -> Tensor | float:
        """The weight of the entropy of the action under ``key``.

        A mapping names it by that key or its last name, with either suffix that TorchRL adds.
        """
        if self._entropy_coeffs is None:
            return self.entropy_coeff
        *group, name = as_path(key)
        for above in (group, []):
            for suffix in ("", "_entropy", "_log_prob"):
                if (path := (*above, name + suffix)) in self._entropy_coeffs:
                    return self._entropy_coeffs[path]
        raise KeyError(f"entropy_coeff has no entry for the action's part {key!r}.")

    @dispatch
    @one_at_a_time
    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        clip = self.chosen_clip() if self.in_stepper else self.clip_epsilon
        batch, surrogate = self._prepare(tensordict, clip, update_norm=True)
        states, actor, wants_step = surrogate.states, self._actor(batch), torch.is_grad_enabled()
        with actor.held(), torch.no_grad():
            policy = actor.policy().over(states.shape)
            fault = policy.check_masks(lambda: surrogate.shares > 0)
            step, terms = self._natural_step(actor, policy, surrogate, states, wants_step)

        def solve(reweighted: States) -> Step:
            with exclusive(self.actor_network), actor.held(), torch.no_grad():
                return self._natural_step(actor, policy, surrogate, reweighted, True)[0]

        report: dict[str, Any] = {
            "loss_objective": fault + loss_of_step(-terms["objective"], states, step, solve),
            **surrogate.diagnostics(terms),
        }
        if "regression_error" in terms:
            report["regression_error"] = terms["regression_error"]
        self._warn_if_far(report["kl_approx"], clip)
        if self.entropy_bonus:
            value = -states.reduce(terms["bonus"])
            # It has no gradient of its own, and a backward() on it must still work.
            report["loss_entropy"] = value + 0 * step.weights[0].sum() if step.weights else value
            if self._reader.is_composite and not composite_lp_aggregate():
                report["composite_entropy"] = _by_part(policy, terms["entropies"])
        if _private.has_critic_loss(self):
            report.update(self._critic_terms(batch))
        return TensorDict(report)

    def _natural_step(
        self, actor: SteadyActor, policy: Policy, surrogate: Surrogate, states: States, wanted: bool
    ) -> tuple[Step, Terms]:
        """The step over ``states`` if it is ``wanted``, and the surrogate's terms."""
        draws = surrogate.entropy_draws(policy)
        solver = ActorStep(actor, policy, states, Policy.fisher_product, self.max_kl)

        def total_gain(params: Tensors) -> Any:
            gains, terms = surrogate(policy.at(params), draws, sized=self.max_kl is not None)
            return gains.sum(), terms

        if wanted and self._fit is None:
            direction, terms = gradient(total_gain, policy.frozen)
            options = (self.damping, self.cg_iterations, self.fisher_fraction)
            return solver.solve(direction, *options), terms
        terms = total_gain(policy.frozen)[1]
        if self._fit is not None:
            target = surrogate.signal
            if self.entropy_bonus:
                log_prob = policy.stored_log_prob(actor.batch).clamp_min(-MAX_LOG_RATIO)
                target = target - self.entropy_coeff_of(policy.parts[0].key) * log_prob
            fitted, terms["regression_error"] = self._fit(
                actor.written, policy, target, states.shares(), self.ridge
            )
            if wanted:
                return solver.size(fitted), terms
        return Step((), surrogate.shares.new_zeros(0)), terms

    def _actor(self, batch: TensorDictBase, params: TensorDictBase | None = None) -> SteadyActor:
        return SteadyActor(
            self._reader,
            self.actor_network_params if params is None else params,
            batch,
            key=self._action_keys[0],
            estimation=Estimation(self.fisher_samples, 0.0),
            exploration=self.deterministic_sampling_mode,
            chunk_size=self.chunk_size,
        )

    @property
    def _action_keys(self) -> list[NestedKey]:
        return list(self._reader.discrete(as_list(self.tensor_keys.action)[0]))

    @property
    def _signal_key(self) -> NestedKey:
        keys = self.tensor_keys
        return keys.value_target if self.regression == "q_npg" else keys.advantage

    def _follow_networks(self) -> None:
        for name in ("actor_network", "critic_network"):
            if (network := getattr(self, name)) is not None:
                setattr(self, f"{name}_params", TensorDict.from_module(network, as_module=True))

    def _with_targets(self, tensordict: TensorDictBase) -> TensorDictBase:
        """A shallow copy of the batch, on which the value estimator has run if nothing had."""
        if self._follows_networks and not torch.compiler.is_compiling():
            self._follow_networks()
        keys, batch = self.tensor_keys, tensordict.copy()
        log_probs = as_list(keys.sample_log_prob)
        if len(set(log_probs)) < len(log_probs):
            raise ValueError(
                f"Several parts of the action write their log-probability to {log_probs[0]!r}, so "
                "all but one are lost. Give each probabilistic module its own log_prob_key."
            )
        require_keys(batch, (*self._action_keys, *log_probs))
        if any(batch.get(key).requires_grad for key in log_probs):  # the rollout kept its graph
            batch = batch.detach()
        absent = batch.get(self._signal_key, None) is None
        has_reward = batch.get(("next", keys.reward), None) is not None
        if absent and has_reward and _private.has_critic_loss(self):
            with set_recurrent_mode(True):
                self.value_estimator(
                    batch,
                    params=self.critic_network_params.detach(),
                    target_params=self.target_critic_network_params,
                )
        require_keys(batch, [self._signal_key])
        return batch

    def _prepare(
        self, tensordict: TensorDictBase, clip: Tensor, *, update_norm: bool
    ) -> tuple[TensorDictBase, Surrogate]:
        batch, key = self._with_targets(tensordict), self._signal_key
        if self.advantage_norm is not None:
            update = update_norm and tensordict.get(key, None) is None
            batch.set(key, _private.scale_advantage(self, batch.get(key), batch, update=update))
        surrogate = Surrogate(self, batch, key, self._action_keys, clip)
        if self.delay_actor:
            target = self._actor(batch, self.target_actor_network_params)
            with target.held(), torch.no_grad():
                policy = target.policy().over(surrogate.states.shape)
                surrogate.reference = policy.stored_log_prob(batch)
        return batch, surrogate

    def _critic_terms(self, batch: TensorDictBase) -> dict[str, Tensor]:
        network = self.actor_network
        if set(self.critic_network.in_keys) & (set(network.out_keys) - set(network.in_keys)):
            # A bare value head reads what the actor's trunk writes, and trains that trunk.
            actor = self._actor(batch)
            with actor.held():
                actor.policy()
            batch = actor.written
        return value_terms(self, batch)

    @one_at_a_time
    def critic_loss(self, tensordict: TensorDictBase) -> Tensor:
        """``loss_critic`` alone, for further steps of the critic without the actor's solve."""
        return self._critic_terms(self._with_targets(tensordict))["loss_critic"]

    @one_at_a_time
    def frozen_objective(self, tensordict: TensorDictBase) -> Objective:
        """The surrogate, entropy included, as a function of the actor's current weights.

        A line search calls it. It is −∞ where the mean KL from the policy of the first call
        passes ``max_kl``.
        """
        batch, surrogate = self._prepare(tensordict, self.chosen_clip(), update_norm=False)
        actor, shares = self._actor(batch), surrogate.shares
        origin: list[Any] = []

        def mean(values: Tensor) -> Tensor:
            return ranks.total((shares * torch.where(shares > 0, values, 0.0)).sum())

        def objective() -> Tensor:
            policy = actor.policy().over(shares.shape)
            if not origin:
                # Copies: a parameter may be a view of a weight, which the search moves.
                copied = policy.at(tuple(param.clone() for param in policy.frozen))
                origin.extend([copied, surrogate.entropy_draws(copied)])
            first, draws = origin
            gain = mean(surrogate(policy, draws)[0])
            frozen.kl = mean(first.kl(policy.frozen))
            if self.max_kl is None:
                return gain
            return torch.where(frozen.kl <= self.max_kl, gain, -math.inf)

        frozen = Objective(objective, actor.held)
        return frozen


def _by_part(policy: Policy, entropies: Tensor) -> TensorDictBase:
    """Each part's entropy in each state, as ``ClipPPOLoss`` names and shapes it."""
    named = TensorDict(batch_size=(*entropies.shape[1:], 1))
    for part, entropy in zip(policy.parts, entropies.unbind(), strict=True):
        *group, name = as_path(part.key)
        named.set((*group, f"{name}_entropy"), entropy.unsqueeze(-1))
    return named
