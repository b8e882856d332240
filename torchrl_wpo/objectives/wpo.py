"""Wasserstein Policy Optimization."""

from collections.abc import Callable
from typing import Any, Literal

import torch
from tensordict import NestedKey, TensorDict, TensorDictBase
from tensordict.nn import TensorDictModuleBase, dispatch
from torch import Tensor
from torchrl.data import TensorSpec

from torchrl_wpo._checks import check_choice, check_count, check_non_negative, check_positive
from torchrl_wpo.geometry.control_variate import ScoreControlVariate
from torchrl_wpo.geometry.shapes import Tensors, pack, sum_to, total, unpack
from torchrl_wpo.geometry.transport import transport_velocity
from torchrl_wpo.geometry.velocity import VelocityMap, velocity_map
from torchrl_wpo.objectives.actor_step import ActorStep
from torchrl_wpo.objectives.actor_weights import ActorWeights
from torchrl_wpo.objectives.critic_objective import CriticObjective
from torchrl_wpo.objectives.families.general import Estimation
from torchrl_wpo.objectives.kl_penalty import KLPenalty, KLWeight
from torchrl_wpo.objectives.policy import Draws, Policy
from torchrl_wpo.objectives.soft_critic import SoftCriticLoss
from torchrl_wpo.objectives.states import States
from torchrl_wpo.objectives.utils import Steady, with_gradient_of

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

    def __init__(
        self,
        actor_network: TensorDictModuleBase,
        qvalue_network: TensorDictModuleBase | list[TensorDictModuleBase],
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
        separate_losses: bool = False,
        reduction: str | None = None,
        skip_done_states: bool = False,
        deactivate_vmap: bool = False,
        use_prioritized_weights: str | bool = "auto",
        scalar_output_mode: str | None = None,
    ) -> None:
        if damping is None:
            damping = 0.1 if block_fisher and fisher == "distribution" else 1e-3
        check_choice("transport", transport, "latent", "action")
        check_choice("fisher", fisher, "distribution", "parameters")
        check_count(num_samples=num_samples, fisher_samples=fisher_samples)
        check_count(cg_iterations=cg_iterations, num_qvalue_nets=num_qvalue_nets)
        check_positive(velocity_exponent=velocity_exponent, alpha_init=alpha_init)
        check_non_negative(
            damping=damping, kl_mean_weight=kl_mean_weight, kl_scale_weight=kl_scale_weight
        )
        bounds = {"kl_mean_bound": kl_mean_bound, "kl_scale_bound": kl_scale_bound}
        check_positive(**{name: bound for name, bound in bounds.items() if bound is not None})
        if antithetic and num_samples % 2:
            raise ValueError(f"antithetic pairs need an even num_samples, got {num_samples}.")
        if fisher == "parameters" and reduction == "none":
            raise ValueError(
                "fisher='parameters' couples the states, so reduction cannot be 'none'."
            )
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
            estimation=Estimation(max(fisher_samples, num_samples), damping, block_fisher),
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
        self.velocity = velocity_map(velocity, velocity_exponent)
        self.transport = transport
        self.fisher = fisher
        self.damping = damping
        self.cg_iterations = cg_iterations
        self.control_variate = ScoreControlVariate().to(self.device) if control_variate else None
        self.kl_penalty = None
        if penalised:
            self.kl_penalty = KLPenalty(
                KLWeight(kl_mean_weight, kl_mean_bound), KLWeight(kl_scale_weight, kl_scale_bound)
            ).to(self.device)
        keys: list[NestedKey] = ["loss_actor", "loss_qvalue", "loss_alpha"]
        if self.reduction != "none" or self.scalar_output_mode == "non_tensor":
            keys += ["alpha", "entropy", "energy_rate"] + ["kl_mean", "kl_scale"] * penalised
        self.out_keys = keys

    @dispatch
    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        loss_qvalue, critic = self.qvalue_v2_loss(tensordict)
        loss_actor, actor = self.actor_loss(tensordict)
        tensordict.set(self.tensor_keys.priority, critic["td_error"])
        log_prob = actor.pop("log_prob")
        states = States(self, tensordict, log_prob)
        loss_alpha = self._alpha_loss(log_prob) + actor.pop("dual", 0.0)
        out = TensorDict(
            loss_actor=loss_actor,
            loss_qvalue=loss_qvalue,
            loss_alpha=states.reduce(loss_alpha),
            batch_size=tensordict.batch_size if self.reduction == "none" else [],
        )
        report = {"alpha": self._alpha}
        for name, value in {"entropy": -log_prob, **actor}.items():
            report[name] = states.mean(value)
        for name, value in report.items():
            if self.reduction != "none":
                out.set(name, value)
            elif self.scalar_output_mode == "non_tensor":
                out.set_non_tensor(name, value)
        self._clear_weakrefs(
            tensordict,
            out,
            "actor_network_params",
            "qvalue_network_params",
            "target_actor_network_params",
            "target_qvalue_network_params",
        )
        return out

    def actor_loss(self, tensordict: TensorDictBase) -> tuple[Tensor, dict[str, Tensor]]:
        """The actor's loss, and ``log_prob`` and the diagnostics in each state."""
        batch = tensordict.copy()
        policy = self._policy(batch, self.actor_network_params)

        def total_value(actions: dict[NestedKey, Tensor]) -> tuple[Tensor, Tensor]:
            value = self._frozen_value(batch, actions)
            return value.sum(), value.mean(0)

        with torch.no_grad():
            draws = self._draw(policy, self.num_samples, self.antithetic)
            gradients, value = torch.func.grad(total_value, has_aux=True)(policy.actions(draws))
            states, alpha = States(self, tensordict, value), self._alpha
            policy = policy.over(states.ndim)
            with torch.autocast(value.device.type, enabled=False):
                log_prob = policy.log_prob(draws).mean(0)
                velocities, energy_rate = self._velocities(policy, draws, gradients, alpha)
                direction = self._direction(policy, draws, velocities, states)

        loss = alpha * log_prob - value
        report = {"log_prob": log_prob, "energy_rate": energy_rate.mean(0)}
        if self.fisher == "distribution":
            for step, param in zip(direction, policy.params, strict=True):
                surrogate = -sum_to(step * param, states.ndim)
                loss = loss + with_gradient_of(torch.zeros_like(loss), surrogate)
        if self.kl_penalty is not None:
            target = self._target_policy(tensordict).over(states.ndim)
            penalty, report["dual"], divergences = self.kl_penalty(policy, target)
            loss = loss + penalty
            report.update(divergences)
        loss = states.reduce(loss)
        if self.fisher == "parameters":
            surrogate = self._solve_over_weights(policy, direction, tensordict, states)
            loss = loss + with_gradient_of(torch.zeros_like(loss), surrogate)
        return loss, report

    def _velocities(
        self, policy: Policy, draws: Draws, gradients: dict[NestedKey, Tensor], alpha: Tensor
    ) -> tuple[Tensors, Tensor]:
        """The velocity of each part's samples, and the energy rate of them all."""
        flows = [
            transport_velocity(
                gradients[key],
                -alpha * family.action_log_prob_gradient(draw) if self.entropy_bonus else 0.0,
                draw.latent,
                family.squash,
                velocity_map=self.velocity,
                move_action=self.transport == "action",
                ndim=policy.ndim + 1,
            )
            for (key, family), draw in zip(policy.parts, draws, strict=True)
        ]
        return tuple(velocity for velocity, _ in flows), total([rate for _, rate in flows])

    def _direction(
        self, policy: Policy, draws: Draws, velocities: Tensors, states: States
    ) -> Tensors:
        """In each state, the step of φ or, for the solve over the weights, the bare cross term."""
        per_state = self.fisher == "distribution"
        samples: list[Tensor] = []
        for family, draw, velocity in zip(policy.families, draws, velocities, strict=True):
            samples += (family.step if per_state else family.cross_term)(draw, velocity)
        if self.control_variate is None:
            return tuple(sample.mean(0) for sample in samples)
        scores = policy.natural_score(draws) if per_state else policy.score(draws)
        packed = [pack(parts, states.ndim + 1) for parts in (samples, scores)]
        if any(draw.paired for draw in draws):  # a pair is one independent sample
            packed = [x.unflatten(0, (2, -1)).mean(0) for x in packed]
        corrected = self.control_variate(*packed, states.shares())
        return unpack(corrected.mean(0), policy.params, states.ndim)

    def _solve_over_weights(
        self, policy: Policy, cross: Tensors, tensordict: TensorDictBase, states: States
    ) -> Tensor:
        actor = ActorWeights(self._reader, self.actor_network_params, self.tensor_keys.action)
        with torch.autocast(cross[0].device.type, enabled=False):
            solver = ActorStep(actor, Policy.fisher_product, self.damping, self.cg_iterations)
            step = solver.solve(tensordict, policy, states.shares(), cross)
        return actor.surrogate(step)

    @torch.no_grad()
    def _target_policy(self, tensordict: TensorDictBase) -> Policy:
        return self._policy(tensordict.copy(), self.target_actor_network_params)

    def frozen_objective(self, tensordict: TensorDictBase) -> Callable[[], Tensor]:
        """``E[Q − α log π]`` less the KL penalties, as a function of the actor's current weights.

        A line search calls it. Every call uses the same noise: a Gaussian's samples move with
        the weights, and other families reweight at least 16 fixed actions.
        """
        batch = tensordict.copy()
        with torch.no_grad(), Steady(self.actor_network):
            origin = self._policy(batch, self.actor_network_params)
            weighted = [family.importance_sampled for family in origin.families]
            least = _MIN_IMPORTANCE_SAMPLES if any(weighted) else 1
            first = origin.draw(max(self.num_samples, least), self.antithetic)
            target: Any = None if self.kl_penalty is None else self._target_policy(tensordict)
        alpha = self._alpha

        def objective() -> Tensor:
            with Steady(self.actor_network):
                policy = self._policy(tensordict.copy(), self.actor_network_params)
            draws = policy.follow(first)
            value = self._frozen_value(batch, policy.actions(draws))
            states = States(self, tensordict, value[0])
            policy = policy.over(states.ndim)
            value = value - alpha * policy.log_prob(draws)
            log_ratios = [
                sum_to(now.log_prob - before.log_prob, states.ndim + 1)
                for now, before, kept in zip(draws, first, weighted, strict=True)
                if kept
            ]
            # Self-normalised, so that a constant added to Q has no effect.
            value = (total(log_ratios).softmax(0) * value).sum(0) if log_ratios else value.mean(0)
            if self.kl_penalty is not None:
                value = value - self.kl_penalty(policy, target.over(states.ndim))[0]
            return states.reduce(value, "mean")

        return objective
