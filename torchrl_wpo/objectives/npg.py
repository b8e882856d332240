"""The natural policy gradient."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import torch
from tensordict import NestedKey, TensorDict, TensorDictBase
from tensordict.nn import TensorDictModuleBase, dispatch
from torch import Tensor
from torchrl.objectives import PPOLoss

from torchrl_wpo._checks import check_choice, check_count, check_non_negative, check_positive
from torchrl_wpo.geometry.shapes import Tensors, sum_to
from torchrl_wpo.objectives.actor_step import ActorStep
from torchrl_wpo.objectives.actor_weights import ActorWeights
from torchrl_wpo.objectives.compatible import CompatibleRegression
from torchrl_wpo.objectives.families.base import Draw
from torchrl_wpo.objectives.families.general import Estimation
from torchrl_wpo.objectives.families.reader import FamilyReader
from torchrl_wpo.objectives.policy import Policy
from torchrl_wpo.objectives.states import States
from torchrl_wpo.objectives.utils import (
    require_keys,
    require_shape,
    with_gradient_of,
)

_MAX_LOG_RATIO = 20.0


class NPGLoss(PPOLoss):
    """The natural policy gradient, in place of ``ClipPPOLoss``.

    After ``loss_objective.backward()``, minus the actor's gradient is ``(F + damping·I)⁻¹ g``,
    sized to ``max_kl``, so SGD at rate 1 takes the natural step. ``g`` is the gradient of
    ``E[A·π/π_old]`` and of the entropy bonus, which ``loss_entropy`` therefore only reports.
    :class:`~torchrl_wpo.trainers.LineSearchStepper` makes it TRPO.

    Keywords not listed here mean what they mean to ``ClipPPOLoss``.

    Args:
        actor_network: a ``ProbabilisticActor``, with discrete or continuous actions.
        critic_network: the value network, if any. It may share a trunk with the actor.

    Keyword Args:
        max_kl: sizes the step so that ``½ ΔθᵀFΔθ`` equals it. ``None`` leaves it unsized.
        damping: added to the diagonal of ``F`` in the solve.
        cg_iterations: iterations of the solve.
        fisher_fraction: the share of the batch's first dimension, drawn at random, that ``F`` is
            averaged over.
        fisher_samples: draws in each state, for a family whose ``F`` has no closed form.
        clip_epsilon: if given (one number, or one for each side), ``g`` is
            the gradient of PPO's clipped objective.
        regression: for a :class:`~torchrl_wpo.modules.LogLinearPolicy`, replaces the solve with
            a least-squares fit: ``"npg"`` fits the advantage on centred features, and ``"q_npg"``
            fits Q, read from ``value_target``, on raw ones. Adds ``regression_error``.
        ridge: that fit's damping.
        functional: has no effect, since the solve always calls the actor as a function.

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
    class _AcceptedKeys(PPOLoss._AcceptedKeys):
        """``PPOLoss``'s keys, and the optional weight of each row."""

        priority_weight: NestedKey = "priority_weight"

    default_keys = _AcceptedKeys
    tensor_keys: _AcceptedKeys

    def __init__(
        self,
        actor_network: TensorDictModuleBase,
        critic_network: TensorDictModuleBase | None = None,
        *,
        max_kl: float | None = 0.01,
        damping: float = 0.1,
        cg_iterations: int = 10,
        fisher_fraction: float = 1.0,
        fisher_samples: int = 16,
        clip_epsilon: float | tuple[float, float] | None = None,
        regression: Literal["npg", "q_npg"] | None = None,
        ridge: float = 0.0,
        entropy_bonus: bool = True,
        entropy_coeff: float | None = None,
        samples_mc_entropy: int = 1,
        normalize_advantage: bool = False,
        critic_coeff: float | None = None,
        loss_critic_type: str = "smooth_l1",
        clip_value: bool | float | None = None,
        log_explained_variance: bool = True,
        separate_losses: bool = False,
        functional: bool = True,
        reduction: str | None = None,
        device: torch.device | None = None,
    ) -> None:
        if reduction == "none":
            raise ValueError("The natural step couples the states, so reduction cannot be 'none'.")
        check_choice("reduction", reduction, None, "mean", "sum")
        check_choice("regression", regression, None, "npg", "q_npg")
        check_choice("loss_critic_type", loss_critic_type, "l1", "l2", "smooth_l1")
        check_count(cg_iterations=cg_iterations, fisher_samples=fisher_samples)
        check_count(samples_mc_entropy=samples_mc_entropy)
        check_non_negative(damping=damping, ridge=ridge)
        check_positive(fisher_fraction=fisher_fraction, max_kl=1 if max_kl is None else max_kl)
        if not isinstance(entropy_coeff, Tensor | None):
            check_non_negative(entropy_coeff=entropy_coeff)
        clip = None if clip_epsilon is None else torch.as_tensor(clip_epsilon, dtype=torch.float32)
        if clip is not None and not (clip.shape in ((), (2,)) and (clip > 0).all()):
            raise ValueError(f"clip_epsilon must be above 0, or two such, got {clip_epsilon!r}.")
        if fisher_fraction > 1:
            raise ValueError(f"fisher_fraction must be at most 1, got {fisher_fraction}.")
        if isinstance(clip_value, bool):
            clip_value = (0.2 if clip is None else float(clip.max())) if clip_value else None
        reader = FamilyReader(actor_network, Estimation(fisher_samples, 0.0), transport=False)
        super().__init__(
            actor_network,
            critic_network,
            entropy_bonus=entropy_bonus,
            entropy_coeff=entropy_coeff,
            samples_mc_entropy=samples_mc_entropy,
            normalize_advantage=normalize_advantage,
            critic_coeff=critic_coeff,
            loss_critic_type=loss_critic_type,
            clip_value=clip_value,
            log_explained_variance=log_explained_variance,
            separate_losses=separate_losses,
            reduction=reduction,
            device=device,
        )
        self._reader = reader
        self.use_prioritized_weights = "auto"
        self.max_kl = max_kl
        self.damping = damping
        self.cg_iterations = cg_iterations
        self.fisher_fraction = fisher_fraction
        # A buffer, as in ClipPPOLoss, whose users anneal it in place.
        self.register_buffer(
            "clip_epsilon", None if clip is None else clip.to(self.entropy_coeff.device)
        )
        self.regression = regression
        self._fit = None
        if regression is not None:
            self._fit = CompatibleRegression(
                actor_network, centred=regression == "npg", ridge=ridge
            )
        self.out_keys = (
            ["loss_objective", "kl_approx", "clip_fraction", "ESS"]
            + ["entropy", "loss_entropy"] * bool(entropy_bonus)
            + ["loss_critic"] * self._has_critic
        )

    @dispatch
    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        batch = self._with_targets(tensordict)
        states, signal, weight = self._signal(batch)
        actor = ActorWeights(self._reader, self.actor_network_params, self.tensor_keys.action)
        solver = ActorStep(
            actor,
            Policy.fisher_product,
            self.damping,
            self.cg_iterations,
            self.max_kl,
            self.fisher_fraction,
        )
        written = batch.copy()
        with torch.no_grad():
            policy = actor.policy(written)
            draw = self._entropy_draw(policy)

            def gain(params: Tensors) -> tuple[Tensor, dict[str, Tensor]]:
                gains, report = self._gains(policy.at(params), draw, batch, signal, weight)
                return gains.sum(), report

            if self._fit is None:
                gradient, report = torch.func.grad(gain, has_aux=True)(policy.frozen)
                step = solver.solve(batch, policy, weight, gradient)
            else:
                report = gain(policy.frozen)[1]
                if self.entropy_bonus:
                    log_prob = policy.stored_log_prob(batch).clamp_min(-_MAX_LOG_RATIO)
                    signal = signal - self.entropy_coeff * log_prob
                step, report["regression_error"] = self._fit(written, policy, signal, weight)
                step = solver.sized(batch, policy, weight, step)

        value = -states.reduce(report.pop("objective"))
        out = TensorDict(loss_objective=with_gradient_of(value, actor.surrogate(step)))
        if self.entropy_bonus:
            value = -self.entropy_coeff * states.reduce(report["entropy"])
            out["loss_entropy"] = value + 0 * actor.trainable[0].sum()  # still takes backward()
            report["entropy"] = states.reduce(report["entropy"], "mean")
        out.update(report)
        if self._has_critic:
            loss, clip_fraction, explained = self._critic_terms(batch)
            out["loss_critic"] = states.reduce(sum_to(loss, batch.ndim))
            extras = {"value_clip_fraction": clip_fraction, "explained_variance": explained}
            out.update({key: value.mean() for key, value in extras.items() if value is not None})
        return out

    def _entropy_draw(self, policy: Policy) -> tuple[Draw | None, ...]:
        return policy.entropy_draws(self.samples_mc_entropy) if self.entropy_bonus else ()

    @property
    def _signal_key(self) -> NestedKey:
        keys = self.tensor_keys
        return keys.value_target if self.regression == "q_npg" else keys.advantage

    def _with_targets(self, tensordict: TensorDictBase) -> TensorDictBase:
        """A shallow copy of the batch, on which the value estimator has run if nothing had."""
        keys, batch = self.tensor_keys, tensordict.copy()
        absent = batch.get(self._signal_key, None) is None
        if absent and self._has_critic and batch.get(("next", keys.reward), None) is not None:
            self.value_estimator(
                batch,
                params=self._cached_critic_network_params_detached,
                target_params=self.target_critic_network_params,
            )
        require_keys(batch, (self._signal_key, keys.action, keys.sample_log_prob))
        return batch

    @torch.no_grad()
    def _signal(self, batch: TensorDictBase) -> tuple[States, Tensor, Tensor]:
        """The states, and in each one the advantage (or Q) and its share of the batch."""
        signal = batch.get(self._signal_key)
        if signal.shape != batch.shape:
            require_shape(self._signal_key, signal, (*batch.shape, 1))
            signal = signal.squeeze(-1)
        states = States(self, batch, signal)
        weight = states.shares()
        signal = torch.where(weight > 0, signal, 0.0)
        if self.normalize_advantage and signal.numel() > 1:
            # PPOLoss would count masked rows in the moments, and overflow on huge advantages.
            signal = signal.double() - (weight * signal.double()).sum()
            variance = (weight * signal.square()).sum() / (1 - weight.square().sum()).clamp_min(
                1e-6
            )
            signal = (signal / variance.sqrt().clamp_min(1e-6)).to(weight.dtype)
        return states, signal, weight

    def _gains(
        self,
        policy: Policy,
        draw: tuple[Draw | None, ...],
        batch: TensorDictBase,
        signal: Tensor,
        weight: Tensor,
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """In each state, the objective whose mean has the gradient ``g``. Then its parts."""
        keys = self.tensor_keys
        log_prob = policy.stored_log_prob(batch)
        old_log_prob = sum_to(batch.get(keys.sample_log_prob).detach(), batch.ndim)
        require_shape(keys.action, log_prob, batch.shape)
        log_ratio = torch.where(weight > 0, log_prob - old_log_prob, 0.0)
        ratio = log_ratio.clamp_max(_MAX_LOG_RATIO).exp()
        clipped = ratio
        if self.clip_epsilon is not None:
            below, above = self.clip_epsilon.expand(2).to(ratio.dtype)
            clipped = ratio.clamp(1 - below, 1 + above)
        gain = torch.minimum(ratio * signal, clipped * signal)
        ratio = ratio.detach()
        report = {
            "objective": gain.detach(),
            "kl_approx": -(weight * log_ratio.detach()).sum(),
            "clip_fraction": (weight * (clipped != ratio)).sum(),
            "ESS": (weight * ratio).sum().square()
            / (weight * ratio.square()).sum().clamp_min(1e-30),
        }
        if self.entropy_bonus:
            entropy = policy.entropy(draw)
            gain = gain + self.entropy_coeff * entropy
            report["entropy"] = entropy.detach()
        return gain, report

    def _critic_terms(self, batch: TensorDictBase) -> Any:
        actor = self.actor_network
        if set(self.critic_network.in_keys) & (set(actor.out_keys) - set(actor.in_keys)):
            # A bare value head reads what the actor's trunk writes, and trains that trunk.
            batch = batch.copy()
            ActorWeights(self._reader, self.actor_network_params, self.tensor_keys.action).policy(
                batch
            )
        return self.loss_critic(batch)

    def critic_loss(self, tensordict: TensorDictBase) -> Tensor:
        """``loss_critic`` alone, for further steps of the critic without the actor's solve."""
        batch = self._with_targets(tensordict)
        loss = sum_to(self._critic_terms(batch)[0], batch.ndim)
        return States(self, batch, loss).reduce(loss)

    def frozen_objective(self, tensordict: TensorDictBase) -> Callable[[], Tensor]:
        """The surrogate, entropy included, as a function of the actor's current weights.

        A line search calls it. It is −∞ where the mean KL from the policy of the first call
        passes ``max_kl``.
        """
        batch = self._with_targets(tensordict)
        _, signal, weight = self._signal(batch)
        actor = ActorWeights(self._reader, self.actor_network_params, self.tensor_keys.action)
        origin: list[tuple[Policy, tuple[Draw | None, ...]]] = []

        def objective() -> Tensor:
            policy = actor.policy(batch.copy())
            if not origin:
                # Copies: a parameter may be a view of a weight, which the search moves.
                copied = policy.at(tuple(param.clone() for param in policy.frozen))
                origin.append((copied, self._entropy_draw(copied)))
            first, draw = origin[0]
            gain = (weight * self._gains(policy, draw, batch, signal, weight)[0]).sum()
            if self.max_kl is None:
                return gain
            kl = (weight * first.kl(policy.frozen)).sum()
            return torch.where(kl <= self.max_kl, gain, -math.inf)

        return objective
