"""Wasserstein Policy Optimization."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, ClassVar, Literal

import torch
from tensordict import NestedKey, TensorDict, TensorDictBase
from tensordict.nn import TensorDictModuleBase, dispatch
from torch import Tensor
from torchrl.data import TensorSpec

from torchrl_wpo import _private
from torchrl_wpo._checks import check_count, check_non_negative, check_positive
from torchrl_wpo.geometry.control_variate import ScoreControlVariate
from torchrl_wpo.geometry.shapes import sum_to, total
from torchrl_wpo.geometry.velocity import VelocityMap, velocity_map
from torchrl_wpo.objectives.actor import Actor, SteadyActor
from torchrl_wpo.objectives.actor_step import ActorStep
from torchrl_wpo.objectives.contexts import Objective, one_at_a_time, widened, without_autocast
from torchrl_wpo.objectives.critic_objective import CriticObjective
from torchrl_wpo.objectives.families.gaussian import Gaussian
from torchrl_wpo.objectives.families.general import Estimation
from torchrl_wpo.objectives.flow import project, velocities
from torchrl_wpo.objectives.kl_penalty import KLPenalty, KLSetting, KLWeight
from torchrl_wpo.objectives.policy import Policy
from torchrl_wpo.objectives.settings import Check, one_of, optional
from torchrl_wpo.objectives.soft_critic import SoftCriticLoss
from torchrl_wpo.objectives.states import COUPLED, States
from torchrl_wpo.objectives.steady import Steady
from torchrl_wpo.objectives.utils import with_gradient_of

_MIN_IMPORTANCE_SAMPLES = 16


class WPOLoss(SoftCriticLoss):
    """Wasserstein Policy Optimization (Pfau et al., 2025), in place of ``SACLoss``.

    Each sampled action moves along the critic's gradient, and that motion is projected onto the
    policy's family. After ``loss_actor.backward()``, minus the actor's gradient is that step,
    averaged over states and samples. The value of ``loss_actor`` is SAC's, ``α log π − Q``.

    The output holds ``SACLoss``'s keys and ``energy_rate``, then ``kl_mean`` and ``kl_scale``
    if a KL penalty is on. Keywords not listed here mean what they mean to ``SACLoss``.

    Args:
        actor_network: any ``ProbabilisticActor`` with continuous actions.
        qvalue_network: a critic, copied ``num_qvalue_nets`` times with its weights redrawn as
            ``SACLoss`` does, or a list of critics, which keep their weights.
        value_network: must be ``None``. WPO bootstraps from Q, as ``SACLoss`` does without one.

    Keyword Args:
        num_samples: actions drawn in each state. Each costs a critic call.
        antithetic: draw them in ±ε pairs, where the family allows.
        entropy_bonus: follow ``Q − α log π``. When off, no action spec is needed.
        velocity: ``"identity"``, ``"cube_root"``, ``"power"`` (elementwise), ``"radial"``, or a
            function of the gradient, ``[..., action_dim]``.
        velocity_exponent: the exponent of ``"power"`` and ``"radial"``.
        transport: move a squashed policy's ``"latent"`` sample, or its ``"action"``.
        control_variate: subtract a multiple of the score, fitted on earlier batches.
        fisher: solve in each state, over the ``"distribution"``'s parameters, or once over the
            network's ``"parameters"``.
        fisher_samples: an estimated Fisher matrix uses this many draws, or ``num_samples`` if
            that is larger.
        block_fisher: give our Gaussian mixtures the cheap Fisher matrix of the pair (component,
            action) in the per-state solve.
        damping: added to an estimated Fisher matrix, and to the one over the weights. It defaults
            to 0.001. With ``block_fisher`` it joins the components' weights, and defaults to 0.1:
            the noise in a component's step grows as its weight shrinks.
        cg_iterations: iterations of the solve over the weights.
        kl_mean_weight: penalises a Gaussian's change of mean from a target actor, which the
            loss's target updater moves.
        kl_scale_weight: the same for its change of scale.
        kl_mean_bound: makes the mean's weight a dual variable that holds its KL to this bound.
            The duals are ``kl_penalty.parameters()``, and ``loss_alpha`` trains them.
        kl_scale_bound: the same for the scale.
        ensemble: Q is the critics' ``"min"`` or ``"mean"``.
        bootstrap: the target takes the ``"mean"`` or the ``"max"`` of Q over next actions.
        bootstrap_samples: the number of those actions.
        joint_batch: pass current and next pairs through the critics as one batch, so that batch
            normalisation sees both.
        critic_objective: replaces the regression that ``loss_function`` names. See
            ``CategoricalObjective``.

    Examples:
        >>> from tensordict.nn import NormalParamExtractor, TensorDictModule
        >>> from torchrl.data import Bounded
        >>> from torchrl.modules import MLP, ProbabilisticActor, TanhNormal, ValueOperator
        >>> from torchrl.objectives import SoftUpdate
        >>> network = torch.nn.Sequential(MLP(3, 4), NormalParamExtractor())
        >>> actor = ProbabilisticActor(
        ...     TensorDictModule(network, ["observation"], ["loc", "scale"]),
        ...     in_keys=["loc", "scale"],
        ...     spec=Bounded(-1, 1, (2,)),
        ...     distribution_class=TanhNormal,
        ... )
        >>> loss = WPOLoss(actor, ValueOperator(MLP(5, 1), ["observation", "action"]))
        >>> updater = SoftUpdate(loss, tau=0.005)
        >>> batch = TensorDict(observation=torch.randn(8, 3), action=torch.rand(8, 2), batch_size=8)
        >>> batch["next", "observation"] = torch.randn(8, 3)
        >>> batch["next", "reward"] = torch.randn(8, 1)
        >>> batch["next", "done"] = torch.zeros(8, 1, dtype=torch.bool)
        >>> sorted(loss(batch).keys())
        ['alpha', 'energy_rate', 'entropy', 'loss_actor', 'loss_alpha', 'loss_qvalue']
    """

    CHECKS: ClassVar[dict[str, Check]] = {
        **SoftCriticLoss.CHECKS,
        "num_samples": check_count,
        "velocity_exponent": check_positive,
        "transport": one_of("latent", "action"),
        "fisher": one_of("distribution", "parameters"),
        "fisher_samples": check_count,
        "damping": optional(check_non_negative),
        "cg_iterations": check_count,
    }
    kl_mean_weight = KLSetting("mean", "weight")
    kl_scale_weight = KLSetting("scale", "weight")
    kl_mean_bound = KLSetting("mean", "bound")
    kl_scale_bound = KLSetting("scale", "bound")

    def __init__(
        self,
        actor_network: TensorDictModuleBase,
        qvalue_network: TensorDictModuleBase | list[TensorDictModuleBase],
        value_network: None = None,
        *,
        num_samples: int = 1,
        antithetic: bool = False,
        entropy_bonus: bool = True,
        velocity: str | VelocityMap = "identity",
        velocity_exponent: float = 1 / 3,
        transport: Literal["latent", "action"] = "latent",
        control_variate: bool = False,
        fisher: Literal["distribution", "parameters"] = "distribution",
        fisher_samples: int = 128,
        block_fisher: bool = False,
        damping: float | None = None,
        cg_iterations: int = 10,
        kl_mean_weight: float = 0.0,
        kl_scale_weight: float = 0.0,
        kl_mean_bound: float | None = None,
        kl_scale_bound: float | None = None,
        ensemble: Literal["min", "mean"] = "min",
        bootstrap: Literal["mean", "max"] = "mean",
        bootstrap_samples: int = 1,
        joint_batch: bool = False,
        critic_objective: CriticObjective | None = None,
        num_qvalue_nets: int = 2,
        loss_function: str = "smooth_l1",
        alpha_init: float = 1.0,
        min_alpha: float | None = None,
        max_alpha: float | None = None,
        action_spec: TensorSpec | None = None,
        fixed_alpha: bool = False,
        target_entropy: str | float = "auto",
        delay_actor: bool = False,
        delay_qvalue: bool = True,
        delay_value: bool = True,
        separate_losses: bool = False,
        reduction: str | None = None,
        skip_done_states: bool = False,
        deactivate_vmap: bool = False,
        use_prioritized_weights: str | bool = "auto",
        scalar_output_mode: str | None = None,
    ) -> None:
        if value_network is not None:
            raise TypeError("WPOLoss bootstraps from Q, and has no value_network: leave it out.")
        check_count(num_qvalue_nets=num_qvalue_nets)
        check_positive(alpha_init=alpha_init)
        check_non_negative(kl_mean_weight=kl_mean_weight, kl_scale_weight=kl_scale_weight)
        optional(check_positive)(kl_mean_bound=kl_mean_bound, kl_scale_bound=kl_scale_bound)
        penalised = any((kl_mean_weight, kl_scale_weight, kl_mean_bound, kl_scale_bound))
        super().__init__(
            actor_network,
            qvalue_network,
            entropy_bonus=entropy_bonus,
            ensemble=ensemble,
            bootstrap=bootstrap,
            bootstrap_samples=bootstrap_samples,
            joint_batch=joint_batch,
            critic_objective=critic_objective,
            num_qvalue_nets=num_qvalue_nets,
            loss_function=loss_function,
            alpha_init=alpha_init,
            min_alpha=min_alpha,
            max_alpha=max_alpha,
            action_spec=action_spec,
            fixed_alpha=fixed_alpha,
            target_entropy=target_entropy,
            delay_actor=delay_actor or penalised,
            delay_qvalue=delay_qvalue,
            separate_losses=separate_losses,
            reduction=reduction,
            skip_done_states=skip_done_states,
            deactivate_vmap=deactivate_vmap,
            use_prioritized_weights=use_prioritized_weights,
            scalar_output_mode=scalar_output_mode or "exclude",
        )
        self.num_samples = num_samples
        self.antithetic = antithetic
        self.velocity_exponent = velocity_exponent
        self.velocity: Any = velocity
        self.transport = transport
        self.fisher = fisher
        self.fisher_samples = fisher_samples
        self.block_fisher = block_fisher
        self.damping = damping
        self.cg_iterations = cg_iterations
        self.control_variate: Any = bool(control_variate)
        self.kl_penalty = None
        if penalised:
            self.kl_penalty = KLPenalty(
                KLWeight(kl_mean_weight, kl_mean_bound), KLWeight(kl_scale_weight, kl_scale_bound)
            ).to(self.device)
        self._check_combination()
        self._list_outputs()

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "control_variate" and isinstance(value, bool):
            kept = getattr(self, name, None)
            value = (kept or ScoreControlVariate().to(self.device)) if value else None
        if name == "velocity":
            mapping = velocity_map(value, self.velocity_exponent)
            self._velocity_name, value = value if isinstance(value, str) else None, mapping
        super().__setattr__(name, value)
        if name == "velocity_exponent" and vars(self).get("_velocity_name"):
            self.velocity = self._velocity_name
        if name in ("reduction", "scalar_output_mode") and hasattr(self, "kl_penalty"):
            self._list_outputs()

    def _list_outputs(self) -> None:
        keys: list[NestedKey] = ["loss_actor", "loss_qvalue", "loss_alpha"]
        if self.reduction != "none" or self.scalar_output_mode == "non_tensor":
            keys += ["alpha", "entropy", "energy_rate"]
            keys += ["kl_mean", "kl_scale"] * (self.kl_penalty is not None)
        self.out_keys = keys

    def _check_combination(self) -> None:
        if self.antithetic and self.num_samples % 2:
            raise ValueError(f"antithetic pairs need an even num_samples, got {self.num_samples}.")
        if self.fisher == "parameters" and self.reduction == "none":
            raise ValueError(COUPLED)

    @property
    def damping(self) -> float:
        if self._damping is not None:
            return self._damping
        return 0.1 if self.block_fisher and self.fisher == "distribution" else 1e-3

    @damping.setter
    def damping(self, value: float | None) -> None:
        self._damping = value

    def _estimation(self) -> Estimation:
        samples = max(self.fisher_samples, self.num_samples)
        return Estimation(samples, self.damping, self.block_fisher)

    @dispatch
    @one_at_a_time
    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        loss_qvalue, critic = self.qvalue_v2_loss(tensordict)
        loss_actor, actor = self.actor_loss(tensordict)
        tensordict.set(self.tensor_keys.priority, critic["td_error"])
        log_prob = actor.pop("log_prob")
        states = States(self, tensordict, log_prob)
        loss_alpha = self._alpha_loss(log_prob) + actor.pop("dual", 0.0)
        losses = {
            "loss_actor": loss_actor,
            "loss_qvalue": loss_qvalue,
            "loss_alpha": states.reduce(loss_alpha),
        }
        report = {"alpha": self._alpha}
        for name, value in {"entropy": -log_prob, **actor}.items():
            report[name] = states.mean(value)
        if self.reduction != "none":
            out = TensorDict({**losses, **report})
        else:
            out = TensorDict(losses, batch_size=tensordict.batch_size)
            for name, value in report.items() if self.scalar_output_mode == "non_tensor" else ():
                out.set_non_tensor(name, value)
        _private.clear_weak_references(
            self,
            tensordict,
            out,
            "actor_network_params",
            "qvalue_network_params",
            "target_actor_network_params",
            "target_qvalue_network_params",
        )
        return out

    @one_at_a_time
    def actor_loss(self, tensordict: TensorDictBase) -> tuple[Tensor, dict[str, Tensor]]:
        """The actor's loss, and ``log_prob`` and the diagnostics in each state."""
        if not torch.compiler.is_compiling() and torch.is_inference_mode_enabled():
            # Autograd refuses that mode's tensors, and so would whatever kept one for later.
            with torch.inference_mode(False), torch.no_grad():
                return self.actor_loss(tensordict.clone())
        self._check_combination()
        per_state = self.fisher == "distribution"
        actor, policy = self._present_policy(tensordict)
        with torch.no_grad():
            draws = self._draw(policy, self.num_samples, self.antithetic)
            gradients, value = self._value_gradient(actor.written, policy.actions(draws))
        states, alpha = States(self, tensordict, value), self._alpha
        policy = policy.over(states.shape)
        with torch.no_grad(), without_autocast(value.device):
            log_prob = policy.log_prob(draws).mean(0)
            flow, energy_rate = velocities(
                policy,
                draws,
                gradients,
                alpha if self.entropy_bonus else None,
                velocity_map=self.velocity,
                move_action=self.transport == "action",
            )
            direction = project(policy, draws, flow, states, self.control_variate, solve=per_state)

        loss = alpha * log_prob - value
        report = {"log_prob": log_prob, "energy_rate": energy_rate.mean(0)}
        if per_state:
            pairs = zip(direction, policy.params, strict=True)
            loss = with_gradient_of(loss, -total([sum_to(x * p, states.ndim) for x, p in pairs]))
        if self.kl_penalty is not None:
            target = self._target_policy(tensordict).over(states.shape)
            penalty, report["dual"], divergences = self.kl_penalty(policy, target)
            loss = loss + penalty
            report.update(divergences)
        loss = states.reduce(loss)
        if isinstance(actor, SteadyActor) and torch.is_grad_enabled():
            with actor.held(), torch.no_grad():
                solver = ActorStep(actor, policy, states, Policy.fisher_product)
                natural = solver.solve(direction, self.damping, self.cg_iterations)
            loss = loss + with_gradient_of(torch.zeros_like(loss), natural.surrogate())
        return loss, report

    def _present_policy(self, batch: TensorDictBase) -> tuple[Actor, Policy]:
        """A solve over the weights must meet the very policy that its samples came from."""
        if self.fisher == "distribution":
            actor = self._actor(Actor, batch)
            return actor, actor.policy()
        action = batch.get(self.tensor_keys.action, None)
        recorded = action is not None and action.requires_grad  # the rollout kept its gradients
        steady = self._actor(SteadyActor, batch.detach() if recorded else batch)
        with steady.held():
            return steady, steady.policy()

    @torch.no_grad()
    def _target_policy(self, batch: TensorDictBase) -> Policy:
        if self.fisher == "distribution":
            return self._actor(Actor, batch, target=True).policy()
        target = self._actor(SteadyActor, batch, target=True)
        with target.held():
            return target.policy()

    @one_at_a_time
    def frozen_objective(self, tensordict: TensorDictBase) -> Objective:
        """``E[Q − α log π]`` less the KL penalties, as a function of the actor's current weights.

        A line search calls it. Every call uses the same noise: a Gaussian's samples move with
        the weights, and other families reweight at least 16 fixed actions.
        """
        actor = self._actor(SteadyActor, tensordict)
        with actor.held(), torch.no_grad():
            origin, batch = actor.policy(), actor.written
            weighted = [family.importance_sampled for family in origin.families]
            least = _MIN_IMPORTANCE_SAMPLES if any(weighted) else 1
            first = origin.draw(max(self.num_samples, least), self.antithetic)
        target: Any = None if self.kl_penalty is None else self._target_policy(tensordict)
        alpha = self._alpha

        @contextmanager
        def held() -> Iterator[None]:
            with actor.held(), Steady(self.qvalue_network):
                yield

        def objective() -> Tensor:
            policy = actor.policy()
            draws = policy.follow(first)
            with widened(actor.needs_widening):
                value = self._with_critics(
                    partial(self._frozen_value, states=batch, actions=policy.actions(draws))
                )
            states = States(self, tensordict, value[0])
            policy = policy.over(states.shape)
            value = value - alpha * policy.log_prob(draws)
            log_ratios = [
                sum_to(now.log_prob - before.log_prob, states.ndim + 1)
                for now, before, kept in zip(draws, first, weighted, strict=True)
                if kept
            ]
            # Self-normalised, so that a constant added to Q has no effect.
            value = (total(log_ratios).softmax(0) * value).sum(0) if log_ratios else value.mean(0)
            if self.kl_penalty is not None:
                value = value - self.kl_penalty(policy, target.over(states.shape))[0]
            return states.reduce(value, "mean")

        return Objective(objective, held)


@torch.no_grad()
def is_gaussian(loss: WPOLoss, states: TensorDictBase) -> bool:
    """Whether the policy in some ``states`` is one that the KL penalties accept."""
    return all(isinstance(x, Gaussian) for x in loss._actor(Actor, states).policy().families)
