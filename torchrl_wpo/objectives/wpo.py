"""Wasserstein Policy Optimization."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, ClassVar, Literal

import torch
from tensordict import NestedKey, TensorDict, TensorDictBase
from tensordict.nn import TensorDictModuleBase, dispatch
from torch import Tensor
from torchrl.data import Categorical, TensorSpec

from torchrl_wpo import _private
from torchrl_wpo._checks import check_count, check_fraction, check_non_negative, check_positive
from torchrl_wpo.geometry.control_variate import ScoreControlVariate
from torchrl_wpo.geometry.shapes import sum_to, total
from torchrl_wpo.geometry.velocity import VelocityMap, velocity_map
from torchrl_wpo.objectives.actor import Actor, SteadyActor
from torchrl_wpo.objectives.actor_step import ActorStep, Metric, Step, loss_of_step
from torchrl_wpo.objectives.contexts import (
    Objective,
    exclusive,
    one_at_a_time,
    widened,
    without_autocast,
)
from torchrl_wpo.objectives.critic_objective import CriticObjective
from torchrl_wpo.objectives.critics import Actions
from torchrl_wpo.objectives.families.gaussian import DiagonalGaussian
from torchrl_wpo.objectives.families.general import Estimation
from torchrl_wpo.objectives.flow import Flow, needs_baseline
from torchrl_wpo.objectives.kl_penalty import KLPenalty, KLSetting, KLWeight
from torchrl_wpo.objectives.policy import NO_DRAWS, Draws, Policy
from torchrl_wpo.objectives.settings import Check, one_of, optional
from torchrl_wpo.objectives.soft_critic import SoftCriticLoss
from torchrl_wpo.objectives.states import States
from torchrl_wpo.objectives.steady import Steady
from torchrl_wpo.objectives.utils import with_gradient_of

_MIN_IMPORTANCE_SAMPLES = 16
_DAMPING, _BLOCK_DAMPING = 1e-3, 0.1


def _check_reweight(reweight: object) -> None:
    if reweight != "auto":
        check_non_negative(reweight=reweight)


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
        control_variate: subtract a multiple of the score, fitted on earlier batches.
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

    CHECKS: ClassVar[dict[str, Check]] = {
        **SoftCriticLoss.CHECKS,
        "num_samples": check_count,
        "velocity_exponent": check_positive,
        "transport": one_of("latent", "action"),
        "fisher": one_of("distribution", "parameters"),
        "target_entropy_weight": check_fraction,
        "metric": one_of("fisher", "w2"),
        "reweight": _check_reweight,
        "max_log_odds": optional(check_positive),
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
        check_count(num_qvalue_nets=num_qvalue_nets)
        if action_spec is None and num_actions is not None:
            action_spec = Categorical(num_actions)
        if action_spec is None and isinstance(action_space, TensorSpec):
            action_spec = action_space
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
        self.num_samples = num_samples
        self.antithetic = antithetic
        self.velocity_exponent = velocity_exponent
        self.velocity: Any = velocity
        self.transport = transport
        self.reweight: Any = reweight
        self.max_log_odds = max_log_odds
        self.fisher, self.metric = fisher, metric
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

    def _estimation(self) -> Estimation:
        given, over_weights = self.damping, self.fisher == "parameters"
        block_damping = _BLOCK_DAMPING if given is None else given
        return Estimation(
            samples=max(self.fisher_samples, self.num_samples),
            damping=_DAMPING if given is None else given,
            block_damping=block_damping if self.block_fisher and not over_weights else None,
            over_weights=over_weights,
        )

    @dispatch
    @one_at_a_time
    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        loss_qvalue, critic = self.qvalue_loss(tensordict)
        loss_actor, actor = self.actor_loss(tensordict)
        tensordict.set(self.tensor_keys.priority, critic["td_error"])
        log_prob = actor.pop("log_prob")
        loss_alpha = self._alpha_loss(log_prob, actor.pop("target", None)) + actor.pop("dual", 0.0)
        states = States(self, tensordict, loss_alpha)
        losses = {
            "loss_actor": loss_actor,
            "loss_qvalue": loss_qvalue,
            "loss_alpha": states.reduce(loss_alpha),
        }
        if self._has_value_network:
            losses["loss_value"] = self.value_loss(tensordict)[0]
        report, entropies = {"alpha": self._alpha}, {"entropy": -log_prob}
        if self.log_alpha.ndim:
            report = dict(zip(("alpha", "alpha_discrete"), self._alpha.unbind(), strict=True))
            entropies = {"entropy": -log_prob[..., 0], "entropy_discrete": -log_prob[..., 1]}
        for name, value in (entropies | actor).items():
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
        with actor.holding_weights():
            flow = self._flow(policy, actor.written, tensordict)
            policy, states, draws = flow.policy, flow.states, flow.draws
            metric = self._metric(policy)
            with torch.no_grad(), without_autocast(flow.values.device):
                self._meet(policy, draws)
                log_prob = self._by_kind(policy, policy.mean_log_probs(draws))
                solve = per_state or self.metric == "w2"
                direction, energy_rate = flow.project(self.control_variate, solve=solve)

        loss = self._tempered(log_prob) - flow.mean_value()
        report = {"log_prob": log_prob, "energy_rate": energy_rate}
        if any(family.discrete for family in policy.families):
            loss = loss + policy.check_masks(lambda: states.weights() > 0)
            report |= {"target": self._target_in(policy)} if self.entropy_bonus else {}
        if any(family.at_edge is not None for family in policy.families):
            loss = loss + policy.check_edges()
        if per_state:
            loss = with_gradient_of(loss, -flow.gain(direction))
        if self.kl_penalty is not None:
            loss = loss + self._penalty(self.kl_penalty, policy, states, tensordict, report)
        if not (isinstance(actor, SteadyActor) and torch.is_grad_enabled()):
            return states.reduce(loss), report

        def natural(weighted: States) -> Step:
            with exclusive(self.actor_network), actor.held(), torch.no_grad():
                solver = ActorStep(actor, policy, weighted, metric)
                return solver.solve(direction, self._estimation().damping, self.cg_iterations)

        step = loss_of_step(torch.zeros_like(loss), states, natural(states), natural)
        return states.reduce(loss) + step, report

    def _penalty(
        self,
        kl_penalty: KLPenalty,
        policy: Policy,
        states: States,
        batch: TensorDictBase,
        report: dict[str, Tensor],
    ) -> Tensor:
        """The KL penalty in each state. Its duals' loss and its divergences join ``report``."""
        target = self._target_policy(batch).over(states.shape)
        penalty, report["dual"], divergences = kl_penalty(policy, target)
        report.update(divergences)
        if kl_penalty.has_duals and self.training and torch.is_grad_enabled():
            kl_mean, kl_scale = map(states.mean, divergences.values())
            kl_penalty.keep_up(kl_mean, kl_scale, self.actor_network_params.parameters())
        return penalty

    def _flow(self, policy: Policy, written: TensorDictBase, batch: TensorDictBase) -> Flow:
        """Draw actions, and ask the critics all that the flow needs to know of them."""
        gradients: Actions = {}
        with torch.no_grad():
            if self._gives_every_choice(policy):  # then one call is enough, and nothing is drawn
                draws, table = NO_DRAWS, self._value(policy, written, {})
                (choices,) = self._choices(policy, draws, batch)
                values = choices.expectation(table)
                states = States(self, batch, values[0])
                choice_values = {0: (choices, table.movedim(0, -1))}
            else:
                draws = self._samples(policy)
                gradients, values = self._value_gradient(policy, written, policy.actions(draws))
                states = States(self, batch, values[0])
                evaluate = partial(self._value, policy, written)
                choice_values = {
                    x.part: (x, x.values(evaluate, states.credit, values))
                    for x in self._choices(policy, draws, batch)
                }
        policy = policy.over(states.shape)
        return Flow(
            policy,
            states,
            draws,
            values,
            gradients,
            choice_values,
            self._alphas(policy) if self.entropy_bonus else None,
            self._rates(policy),
            self.velocity,
            move_action=self.transport == "action",
            max_log_odds=self.max_log_odds,
        )

    def _rates(self, policy: Policy) -> list[Any]:
        """Each part's rate of reweighting."""
        automatic = isinstance(self.reweight, str)
        return [float(x.discrete) if automatic else self.reweight for x in policy.families]

    def _samples(self, policy: Policy) -> Draws:
        # Only its samples may show that a class of the user's own is discrete.
        draws = self._draw(policy, self.num_samples, self.antithetic)
        least, rates = 4 if self.antithetic else 2, self._rates(policy)
        if self.num_samples < least and any(map(needs_baseline, policy.families, rates)):
            draws = self._draw(policy, least, self.antithetic)
        return draws

    def _metric(self, policy: Policy) -> Metric:
        if self.metric == "fisher":
            return Policy.fisher_product
        if not all(isinstance(family, DiagonalGaussian) for family in policy.families):
            raise TypeError("metric='w2' needs a diagonal Gaussian policy, plain or squashed.")
        return lambda policy, vectors: vectors  # W₂ is Euclidean in the means and the scales

    def _present_policy(self, batch: TensorDictBase) -> tuple[Actor, Policy]:
        """A solve over the weights must meet the very policy that its samples came from."""
        if self.fisher == "distribution":
            actor = self._actor(Actor, batch)
            return actor, actor.policy()
        actions = [batch.get(key, None) for key in self._action_keys]
        recorded = any(x is not None and x.requires_grad for x in actions)  # as a rollout may be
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

        @contextmanager
        def held() -> Iterator[None]:
            with actor.held(), Steady(self.qvalue_network):
                yield

        def objective() -> Tensor:
            policy = actor.policy()
            draws = policy.follow(first)
            with widened(actor.needs_widening):
                actions = self._as_stored(policy, policy.actions(draws), batch)
                value = self._with_critics(
                    policy, partial(self._frozen_value, states=batch, actions=actions)
                )
            states = States(self, tensordict, value[0])
            policy = policy.over(states.shape)
            value = value - self._tempered(self._by_kind(policy, policy.log_probs(draws)))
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
    return all(x.gaussian for x in loss._actor(Actor, states).policy().families)
