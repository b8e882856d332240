"""Wasserstein Policy Optimization."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, ClassVar, Literal

import torch
from tensordict import NestedKey, TensorDict, TensorDictBase
from tensordict.nn import TensorDictModuleBase, dispatch
from torch import Tensor
from torchrl.data import Categorical, TensorSpec

from torchrl_wpo import _checks as checks
from torchrl_wpo import _private
from torchrl_wpo._torch.contexts import one_at_a_time, without_autocast
from torchrl_wpo.geometry.conjugate_gradient import conjugate_gradient
from torchrl_wpo.geometry.shapes import sum_to, total
from torchrl_wpo.geometry.transport import VelocityMap, velocity_map
from torchrl_wpo.objectives.actor import Actor
from torchrl_wpo.objectives.adapters.deterministic import DeterministicActor, deterministic_mode
from torchrl_wpo.objectives.batch_weights import BatchWeights
from torchrl_wpo.objectives.choices import gives_table
from torchrl_wpo.objectives.control_variate import ScoreControlVariate
from torchrl_wpo.objectives.critic_objective import CriticObjective
from torchrl_wpo.objectives.critics import Critics
from torchrl_wpo.objectives.families.base import FisherOptions
from torchrl_wpo.objectives.families.gaussian import DiagonalGaussian
from torchrl_wpo.objectives.flow import Flow, reweights_samples
from torchrl_wpo.objectives.kl_penalty import KLPenalty, KLSetting, KLWeight
from torchrl_wpo.objectives.policy import FactoredPolicy, Samples
from torchrl_wpo.objectives.soft_critic import SoftCriticLoss
from torchrl_wpo.objectives.weight_space import FrozenObjective, WeightSpace

_MIN_IMPORTANCE_SAMPLES = 16
_DAMPING, _BLOCK_DAMPING = 1e-3, 0.1


class WPOLoss(SoftCriticLoss):
    """Wasserstein Policy Optimization (Pfau et al., 2025), in place of ``SACLoss``.

    Each sampled action moves along the critic's gradient, and that motion is projected onto the
    policy's family. Discrete actions cannot move, so they are reweighted instead, which is the
    natural policy gradient's step. After ``loss_actor.backward()``, minus the actor's gradient is
    the step, averaged over states and samples. The value of ``loss_actor`` is ``α log π − Q``.

    A normalising flow, and a density with a kink or a hard edge such as ``TruncatedNormal``'s,
    have no such projection. Their reparameterised samples follow the motion themselves.

    The output holds ``SACLoss``'s keys and ``energy_rate``, then ``kl_mean`` and ``kl_scale``
    if a KL penalty is on. ``out_keys``, which a call with keywords returns, are ``SACLoss``'s
    alone. Keywords not listed here mean what they mean to ``SACLoss``.

    A policy with both continuous and discrete parts has two temperatures. ``log_alpha`` holds
    both, and ``alpha_init`` and ``target_entropy`` may be pairs, with the continuous one first.
    One number for ``target_entropy`` is the continuous target. The outputs ``alpha`` and
    ``entropy`` are then the continuous parts', beside ``alpha_discrete`` and ``entropy_discrete``.

    Args:
        actor_network: any ``ProbabilisticActor`` with continuous, discrete or composite actions.
        qvalue_network: a critic, copied ``num_qvalue_nets`` times with its weights redrawn as
            ``SACLoss`` does, or a list of critics, which keep their weights. It reads the
            action and gives Q. For one categorical choice it may instead give every choice's
            value, as ``DiscreteSACLoss``'s critic does.
        value_network: if given, the critics bootstrap from it and ``loss_value`` fits it, as in
            the first version of SAC. The keywords on bootstrapping from Q then have no effect.

    Keyword Args:
        num_samples: actions drawn in each state. Each costs a critic call.
        antithetic: draw them in ±ε pairs, where the family allows.
        entropy_bonus: follow ``Q − α log π``. When off, no action spec is needed.
        reweight: the rate λ at which probability grows where ``Q − α log π`` is high. ``"auto"``
            is 1 for discrete parts and 0 for continuous ones. A number applies to all parts. A
            part that is reweighted by its samples draws at least two, or two pairs.
        max_log_odds: a categorical part's logits are drawn towards ``Q/α``, but no choice's goal
            lies further than this below the best one's. So the network spends no effort on how bad
            a hopeless choice is. ``None`` gives the exact step.
        velocity: ``"identity"``, ``"cube_root"``, ``"power"`` (elementwise), ``"radial"``, or a
            function of the gradient, ``[..., action_dim]``.
        velocity_exponent: the exponent of ``"power"`` and ``"radial"``.
        transport: move a squashed policy's ``"latent"`` sample, or its ``"action"``.
        control_variate: subtract a multiple of the score, which lowers the variance and adds no
            bias. From three independent samples or pairs, the multiple is fitted in each state,
            unless the samples are reweighted.
        control_variate_shrinkage: that fit is drawn towards the one over all states and earlier
            batches, which counts as this many samples. With ``None``, only that one is used.
        fisher: solve in each state, over the ``"distribution"``'s parameters, or once over the
            network's ``"parameters"``.
        metric: that of the solve over the weights, ``"fisher"`` or, for a diagonal Gaussian,
            ``"w2"``, whose step with the identity velocity always points uphill.
        fisher_samples: an estimated Fisher matrix uses this many draws, or ``num_samples`` if
            that is larger.
        block_fisher: give a Gaussian mixture the cheap Fisher matrix of the pair (component,
            action) in the per-state solve. An estimate of the whole matrix is far noisier.
        damping: added to an estimated Fisher matrix, and to the one over the weights. It defaults
            to 0.001. In a mixture's block matrix it joins the weights, and defaults to 0.1:
            the noise in a component's step grows as its weight shrinks.
        cg_iterations: iterations of the solve over the weights.
        kl_mean_weight: penalises a Gaussian's change of mean from a target actor, which the
            loss's target updater moves.
        kl_scale_weight: the same for its change of scale.
        kl_mean_bound: makes the mean's weight a dual variable that holds its KL to this bound.
            ``loss_alpha`` trains the duals, ``kl_penalty.parameters()``, if an optimiser holds
            them. Otherwise the loss moves them itself, once after each step of the actor.
        kl_scale_bound: the same for the scale.
        ensemble: Q is the critics' ``"min"`` or ``"mean"``.
        bootstrap: the target takes the ``"mean"`` or the ``"max"`` of Q over next actions.
        bootstrap_samples: the number of those actions.
        joint_batch: pass current and next pairs through the critics as one batch, so that batch
            normalisation sees both. ``"auto"`` does so if the critics have such a layer, and then
            uses their targets only if the loss has a target updater, which CrossQ's has not.
        critic_objective: replaces the regression that ``loss_function`` names. See
            ``CategoricalObjective``.
        target_entropy_weight: the automatic target of the discrete parts, as a share of the
            largest entropy that their allowed choices permit.
        action_space: taken so that ``DiscreteSACLoss``'s call works. A spec serves as
            ``action_spec``. A name is not needed, since the distribution shows the encoding.
        num_actions: the number of choices, where no spec gives it.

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

    CHECKS: ClassVar[dict[str, checks.Check]] = {
        **SoftCriticLoss.CHECKS,
        "num_samples": checks.check_count,
        "velocity": lambda velocity: velocity_map(velocity, 1.0),  # it refuses an unknown name
        "velocity_exponent": checks.check_positive,
        "transport": checks.one_of("latent", "action"),
        "control_variate_shrinkage": checks.optional(checks.check_positive),
        "fisher": checks.one_of("distribution", "parameters"),
        "target_entropy_weight": checks.check_fraction,
        "metric": checks.one_of("fisher", "w2"),
        "reweight": checks.optional(checks.check_non_negative, "auto"),
        "max_log_odds": checks.optional(checks.check_positive),
        "fisher_samples": checks.check_count,
        "damping": checks.optional(checks.check_non_negative),
        "cg_iterations": checks.check_count,
    }
    kl_mean_weight = KLSetting("mean", "weight")
    kl_scale_weight = KLSetting("scale", "weight")
    kl_mean_bound = KLSetting("mean", "bound")
    kl_scale_bound = KLSetting("scale", "bound")

    def __init__(
        self,
        actor_network: TensorDictModuleBase,
        qvalue_network: TensorDictModuleBase | list[TensorDictModuleBase],
        value_network: TensorDictModuleBase | None = None,
        *,
        num_samples: int = 1,
        antithetic: bool = False,
        entropy_bonus: bool = True,
        reweight: float | Literal["auto"] = "auto",
        max_log_odds: float | None = 10.0,
        velocity: str | VelocityMap = "identity",
        velocity_exponent: float = 1 / 3,
        transport: Literal["latent", "action"] = "latent",
        control_variate: bool = False,
        control_variate_shrinkage: float | None = 1.0,
        fisher: Literal["distribution", "parameters"] = "distribution",
        metric: Literal["fisher", "w2"] = "fisher",
        fisher_samples: int = 128,
        block_fisher: bool = True,
        damping: float | None = None,
        cg_iterations: int = 10,
        kl_mean_weight: float = 0.0,
        kl_scale_weight: float = 0.0,
        kl_mean_bound: float | None = None,
        kl_scale_bound: float | None = None,
        ensemble: Literal["min", "mean"] = "min",
        bootstrap: Literal["mean", "max"] = "mean",
        bootstrap_samples: int = 1,
        joint_batch: bool | Literal["auto"] = "auto",
        critic_objective: CriticObjective | None = None,
        num_qvalue_nets: int = 2,
        loss_function: str = "smooth_l1",
        alpha_init: float | Sequence[float] = 1.0,
        min_alpha: float | None = None,
        max_alpha: float | None = None,
        action_spec: TensorSpec | None = None,
        fixed_alpha: bool = False,
        target_entropy: str | float | Sequence[str | float] = "auto",
        target_entropy_weight: float = 0.3,
        action_space: str | TensorSpec | None = None,
        num_actions: int | None = None,
        delay_actor: bool = False,
        delay_qvalue: bool = True,
        delay_value: bool = True,
        separate_losses: bool = False,
        reduction: str | None = None,
        skip_done_states: bool = False,
        deactivate_vmap: bool = False,
        use_prioritized_weights: str | bool = "auto",
        scalar_output_mode: str | None = None,
        gamma: None = None,
        priority_key: None = None,
    ) -> None:
        checks.check_count(num_qvalue_nets=num_qvalue_nets)
        if action_spec is None and num_actions is not None:
            action_spec = Categorical(num_actions)
        if action_spec is None and isinstance(action_space, TensorSpec):
            action_spec = action_space
        checks.check_non_negative(kl_mean_weight=kl_mean_weight, kl_scale_weight=kl_scale_weight)
        check_bounds = checks.optional(checks.check_positive)
        check_bounds(kl_mean_bound=kl_mean_bound, kl_scale_bound=kl_scale_bound)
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
            target_entropy_weight=target_entropy_weight,
            delay_actor=delay_actor or penalised,
            delay_qvalue=delay_qvalue,
            value_network=value_network,
            delay_value=delay_value,
            gamma=gamma,
            priority_key=priority_key,
            separate_losses=separate_losses,
            reduction=reduction,
            skip_done_states=skip_done_states,
            deactivate_vmap=deactivate_vmap,
            use_prioritized_weights=use_prioritized_weights,
            scalar_output_mode=scalar_output_mode or "exclude",
        )
        self.num_samples, self.antithetic = num_samples, antithetic
        self.velocity, self.velocity_exponent = velocity, velocity_exponent
        self.transport = transport
        self.reweight, self.max_log_odds = reweight, max_log_odds
        self.fisher, self.metric = fisher, metric
        self.fisher_samples, self.block_fisher = fisher_samples, block_fisher
        self.damping, self.cg_iterations = damping, cg_iterations
        self.control_variate: Any = bool(control_variate)
        self.control_variate_shrinkage = control_variate_shrinkage
        self.kl_penalty = None
        if penalised:
            self.kl_penalty = KLPenalty(
                KLWeight(kl_mean_weight, kl_mean_bound), KLWeight(kl_scale_weight, kl_scale_bound)
            ).to(self.device)
        self._check_combination()
        self._list_outputs()

    @dispatch
    @one_at_a_time
    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        loss_qvalue, critic_report = self.qvalue_loss(tensordict)
        loss_actor, report = self.actor_loss(tensordict)
        tensordict.set(self.tensor_keys.priority, critic_report["td_error"])
        log_prob = report.pop("log_prob")
        loss_alpha = self._alpha_loss(log_prob, report.pop("target", None))
        if self.kl_penalty is not None:
            loss_alpha = loss_alpha + report.pop("dual")
        batch_weights = BatchWeights(self, tensordict, loss_alpha)
        loss_alpha = batch_weights.reduce(loss_alpha)
        losses = {"loss_actor": loss_actor, "loss_qvalue": loss_qvalue, "loss_alpha": loss_alpha}
        if self._has_value_network:
            losses["loss_value"] = self.value_loss(tensordict)[0]

        alpha = self._alpha
        scalars, entropies = {"alpha": alpha}, {"entropy": -log_prob}
        if alpha.ndim:
            scalars = {"alpha": alpha[0], "alpha_discrete": alpha[1]}
            entropies = {"entropy": -log_prob[..., 0], "entropy_discrete": -log_prob[..., 1]}
        for name, per_state in (entropies | report).items():
            scalars[name] = batch_weights.reduce(per_state, "mean", prioritized=False)
        if self.reduction != "none":
            out = TensorDict(losses | scalars)
        else:
            out = TensorDict(losses, batch_size=tensordict.batch_size)
            if self.scalar_output_mode == "non_tensor":
                for name, value in scalars.items():
                    out.set_non_tensor(name, value)
        _private.clear_weak_references(self, tensordict, out)
        return out

    @one_at_a_time
    def actor_loss(self, tensordict: TensorDictBase) -> tuple[Tensor, dict[str, Tensor]]:
        """Return the actor's loss, with ``log_prob`` and the diagnostics in each state."""
        if not torch.compiler.is_compiling() and torch.is_inference_mode_enabled():
            # Autograd refuses that mode's tensors, and so would whatever kept one for later.
            with torch.inference_mode(False), torch.no_grad():
                return self.actor_loss(tensordict.clone())
        self._check_combination()
        if self.fisher == "distribution":
            return self._per_state_step(tensordict)
        return self._step_over_weights(tensordict)

    def _per_state_step(self, batch: TensorDictBase) -> tuple[Tensor, dict[str, Tensor]]:
        """Take WPO's default step: solve for Δφ in each state, and back-propagate it.

        φ is the parameters of the policy's distribution, such as a Gaussian's mean and scale.
        ``u`` is the action before any squash, and the velocity map is the identity by default.
        """
        actor = Actor(self, batch)
        policy = actor.policy()
        with torch.no_grad(), actor.active():
            samples = self._sample(policy)
            critics = Critics(self, policy)
            value, action_gradient = critics.value_and_gradient(policy.actions(samples))
            flow = Flow(self, critics, samples, value)
            velocity = flow.velocity(action_gradient)  # v = map(∇ᵤ[Q − α log π])
            step = flow.project(velocity)  # Δφ = F⁻¹g, with g = E[∇φ∇ᵤ log π · v]
        surrogate = flow.surrogate(step, velocity)  # ⟨Δφ, φ⟩, in which only φ has a gradient
        return self._loss_and_report(flow, batch, gradient_from=-surrogate)

    def _step_over_weights(self, batch: TensorDictBase) -> tuple[Tensor, dict[str, Tensor]]:
        """Take the step of Pfau et al.: solve once for Δθ, over all the actor's weights θ.

        With ``J = ∂φ/∂θ``, it solves ``(JᵀFJ + damping·I) Δθ = Jᵀg``. With ``metric="w2"``, it
        solves ``(JᵀJ + damping·I) Δθ = JᵀF⁻¹g``. Each side is a mean over the states.
        """
        actor, policy = self._deterministic_policy(batch)
        with torch.no_grad():
            samples = self._sample(policy)
            critics = Critics(self, policy)
            value, action_gradient = critics.value_and_gradient(policy.actions(samples))
            flow = Flow(self, critics, samples, value)
            velocity = flow.velocity(action_gradient)
            per_state = flow.project(velocity, natural=self.metric == "w2")  # g, or F⁻¹g

        def solve(space: WeightSpace) -> Tensor:
            target, damping = space.pull(per_state), self._fisher_options().damping
            step, _ = conjugate_gradient(space.product, target, damping, self.cg_iterations)
            return space.batch_weights.from_mean(step)

        loss, report = self._loss_and_report(flow, batch)
        if torch.is_grad_enabled():
            space = WeightSpace(actor, flow.policy, flow.batch_weights, self.metric)
            loss = loss + space.loss(space.step(solve), solve_again=lambda other: other.step(solve))
        return loss, report

    def _sample(self, policy: FactoredPolicy) -> Samples:
        """Draw ``num_samples`` actions in each state, or none if the critics give every value."""
        if policy.has_discrete and gives_table(self.qvalue_network, policy):
            return {}
        with without_autocast(self.log_alpha.device):
            samples = policy.draw(self.num_samples, self.antithetic)
            # Only its samples may show that a custom class is discrete, and so is reweighted.
            least, families = 4 if self.antithetic else 2, policy.parts.values()
            is_reweighted = any(reweights_samples(x, self.reweight) for x in families)
            if is_reweighted and self.num_samples < least:
                samples = policy.draw(least, self.antithetic)
        return samples

    def _loss_and_report(
        self, flow: Flow, batch: TensorDictBase, gradient_from: Tensor | None = None
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """Return a loss that reads as ``α log π − Q`` plus any KL penalty, and the diagnostics.

        Its gradient is that of ``gradient_from``, ``[*states]``, plus the penalty's.
        """
        policy, batch_weights = flow.policy, flow.batch_weights
        with torch.no_grad():
            if self._awaits_policy or policy.has_discrete:
                self._infer_target_entropy(policy, flow.samples)
            alpha_log_prob, log_prob = self._alpha_log_prob(
                policy, policy.mean_log_probs(flow.samples)
            )
        loss = alpha_log_prob - flow.mean_value
        report = {"log_prob": log_prob, "energy_rate": flow.energy_rate}
        if policy.has_discrete:
            loss = loss + policy.check_masks(lambda: batch_weights.per_state() > 0)
            if self.entropy_bonus:
                report["target"] = self._target_entropy_per_state(policy)
        for family in policy.parts.values():
            if family.at_edge is not None:  # a compiled graph could not change to the right step
                loss = loss + torch.where(family.at_edge, torch.nan, 0.0)
        if gradient_from is not None:
            loss = loss.detach() + (gradient_from - gradient_from.detach())
        if self.kl_penalty is not None:
            target = self._target_policy(batch).over(batch_weights.shape)
            penalty, report["dual"], divergences = self.kl_penalty(policy, target)
            loss, report = loss + penalty, report | divergences
            if self.training and torch.is_grad_enabled():
                self.kl_penalty.update_duals(divergences, batch_weights, self.actor_network_params)
        return batch_weights.reduce(loss), report

    def _deterministic_policy(
        self, batch: TensorDictBase, *, target: bool = False
    ) -> tuple[DeterministicActor, FactoredPolicy]:
        """Return the actor and its policy, which a solve over the weights can meet again."""
        keys = self._reader.action_keys(self.tensor_keys.action)
        actions = [batch.get(key, None) for key in keys]
        if any(x is not None and x.requires_grad for x in actions):  # a rollout may keep its graph
            batch = batch.detach()
        actor = DeterministicActor(self, batch, target=target)
        with actor.active():
            policy = actor.policy()
        is_diagonal = all(isinstance(x, DiagonalGaussian) for x in policy.parts.values())
        if self.metric == "w2" and not is_diagonal:
            raise TypeError("metric='w2' needs a diagonal Gaussian policy, plain or squashed.")
        return actor, policy

    @torch.no_grad()
    def _target_policy(self, batch: TensorDictBase) -> FactoredPolicy:
        if self.fisher == "distribution":
            return Actor(self, batch, target=True).policy()
        return self._deterministic_policy(batch, target=True)[1]

    @one_at_a_time
    def frozen_objective(self, tensordict: TensorDictBase) -> FrozenObjective:
        """Return ``E[Q − α log π]`` less the KL penalties, as a function of the actor's weights.

        A line search calls it. Every call uses the same noise: a Gaussian's samples move with
        the weights, and other families reweight at least 16 fixed actions.
        """
        with torch.no_grad():
            actor = DeterministicActor(self, tensordict)
            with actor.active():
                origin = actor.policy()
                fixed = [key for key, x in origin.parts.items() if x.importance_sampled]
                least = _MIN_IMPORTANCE_SAMPLES if fixed else 1
                first = origin.draw(max(self.num_samples, least), self.antithetic)
        target: Any = None if self.kl_penalty is None else self._target_policy(tensordict)

        @contextmanager
        def context() -> Iterator[None]:
            with actor.active(), deterministic_mode(self.qvalue_network):
                yield

        def objective() -> Tensor:
            policy = actor.policy()
            samples = policy.follow(first)
            with actor.widened():
                value = Critics(self, policy, origin.states).value(policy.actions(samples))
            batch_weights = BatchWeights(self, tensordict, value[0])
            policy = policy.over(batch_weights.shape)
            value = value - self._alpha_log_prob(policy, policy.log_probs(samples))[0]
            if fixed:  # the weights are self-normalised, so a constant added to Q has no effect
                log_ratios = [samples[key].log_prob - first[key].log_prob for key in fixed]
                log_ratio = total([sum_to(x, value.ndim) for x in log_ratios])
                value = (log_ratio.softmax(0) * value).sum(0)
            else:
                value = value.mean(0)
            if self.kl_penalty is not None:
                value = value - self.kl_penalty(policy, target.over(batch_weights.shape))[0]
            return batch_weights.reduce(value, "mean")

        return FrozenObjective(objective, context)

    def _fisher_options(self) -> FisherOptions:
        samples = max(self.fisher_samples, self.num_samples)
        damping = _DAMPING if self.damping is None else self.damping
        if self.fisher == "parameters" or not self.block_fisher:
            return FisherOptions(samples, damping, over_weights=self.fisher == "parameters")
        return FisherOptions(samples, damping, _BLOCK_DAMPING if self.damping is None else damping)

    def __setattr__(self, name: str, value: Any) -> None:
        """Give an assignment the meaning that the keyword of that name has in the constructor."""
        if name == "control_variate" and isinstance(value, bool):
            kept = getattr(self, name, None)
            value = (kept or ScoreControlVariate().to(self.device)) if value else None
        super().__setattr__(name, value)
        if name in ("reduction", "scalar_output_mode") and hasattr(self, "kl_penalty"):
            self._list_outputs()

    def _list_outputs(self) -> None:
        keys: list[NestedKey] = ["loss_actor", "loss_qvalue", "loss_alpha"]
        if self.reduction != "none" or self.scalar_output_mode == "non_tensor":
            keys += ["alpha", "entropy"]
        if self._has_value_network:
            keys.append("loss_value")
        self.out_keys = keys

    def _check_combination(self) -> None:
        if self.antithetic and self.num_samples % 2:
            raise ValueError(f"antithetic pairs need an even num_samples, got {self.num_samples}.")
        if self.metric == "w2" and self.fisher != "parameters":
            raise ValueError(
                "metric='w2' is that of the step over the weights, so it needs fisher='parameters'."
            )


@torch.no_grad()
def is_gaussian(loss: WPOLoss, states: TensorDictBase) -> bool:
    """Return whether the policy in some ``states`` is one that the KL penalties accept."""
    return all(family.gaussian for family in Actor(loss, states).policy().parts.values())
