"""The natural policy gradient."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar, Literal

import torch
from tensordict import NestedKey, TensorDict, TensorDictBase
from tensordict.nn import TensorDictModule, TensorDictModuleBase, composite_lp_aggregate, dispatch
from torch import Tensor
from torchrl.modules import ValueNorm, set_recurrent_mode
from torchrl.objectives import PPOLoss

from torchrl_wpo import _checks as checks
from torchrl_wpo import _private
from torchrl_wpo._torch import ranks
from torchrl_wpo._torch.contexts import one_at_a_time
from torchrl_wpo.geometry.conjugate_gradient import conjugate_gradient
from torchrl_wpo.geometry.fisher import length_for_kl, size_to_kl
from torchrl_wpo.geometry.regression import compatible_fit
from torchrl_wpo.geometry.shapes import peak
from torchrl_wpo.modules.log_linear import LogLinearPolicy
from torchrl_wpo.objectives import loading
from torchrl_wpo.objectives.adapters.actor_reader import ActorReader
from torchrl_wpo.objectives.adapters.chunks import map_chunks
from torchrl_wpo.objectives.adapters.deterministic import DeterministicActor
from torchrl_wpo.objectives.batch_weights import BatchWeights
from torchrl_wpo.objectives.families.base import FisherOptions
from torchrl_wpo.objectives.keys import as_list, as_path, require_keys
from torchrl_wpo.objectives.kronecker import KroneckerFisher
from torchrl_wpo.objectives.policy import FactoredPolicy
from torchrl_wpo.objectives.score_regression import ScoreRegression
from torchrl_wpo.objectives.surrogate import AUTO_CLIP, Clipping, Surrogate, Terms, clip_range
from torchrl_wpo.objectives.weight_space import FrozenObjective, Step, WeightSpace


class NPGLoss(checks.CheckedSettings, Clipping, PPOLoss):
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
        fisher: ``"exact"`` solves with ``F`` by conjugate gradients. ``"kfac"`` takes each linear
            layer's block of ``F`` as a Kronecker product, whose factors are running means over the
            calls, and sizes the step by the true ``F``. It is quicker, and suits minibatches.
        scale_share: under ``"kfac"``, a few weights outside linear layers, such as a scale that no
            state affects, take this share of their step. At 1, exploration dies sooner.
        damping: added to the diagonal of ``F`` in the solve.
        cg_iterations: iterations of the solve.
        fisher_fraction: the share of the batch's first dimension, drawn at random, that ``F`` is
            averaged over. A recurrent actor on a batch with one dimension uses all of it, and so
            does a ``regression``.
        fisher_samples: draws in each state, for a family whose ``F`` has no closed form.
        clip_epsilon: ``g`` is the gradient of PPO's objective, clipped to this range (one number,
            or one for each side). ``"auto"`` is 0.2, except under ``LineSearchStepper``, whose
            one step needs no clipping. ``None`` never clips. A schedule may write to the attribute.
        entropy_coeff: one number or, for a composite action, a mapping from each part's key.
        regression: replaces the solve with a least-squares fit. ``"npg"`` fits the advantage on
            the scores of the batch's actions, for any actor, and exactly if the batch is small.
            ``"q_npg"`` fits Q, read from ``value_target``, on the features of a
            :class:`~torchrl_wpo.modules.LogLinearPolicy`. That policy adds ``regression_error``.
        ridge: that fit's damping. At 0, any other actor takes ``damping``.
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

    CHECKS: ClassVar[dict[str, checks.Check]] = {
        "max_kl": checks.optional(checks.check_non_negative),
        "fisher": checks.one_of("exact", "kfac"),
        "scale_share": checks.check_non_negative,
        "damping": checks.check_non_negative,
        "cg_iterations": checks.check_count,
        "fisher_fraction": checks.check_fraction,
        "fisher_samples": checks.check_count,
        "regression": checks.one_of(None, "npg", "q_npg"),
        "ridge": checks.check_non_negative,
        "entropy_coeff": checks.optional(checks.check_finite),
        "samples_mc_entropy": checks.check_count,
        "loss_critic_type": checks.one_of("l1", "l2", "smooth_l1"),
        "reduction": checks.one_of("mean", "sum", "none"),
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
        fisher: Literal["exact", "kfac"] = "exact",
        scale_share: float = 0.4,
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
        checks.optional(checks.check_positive)(max_kl=max_kl)
        if fisher == "kfac" and regression is not None:
            raise ValueError("fisher='kfac' and a regression are two ways to the step: use one.")
        clip = clip_range(clip_epsilon)
        if not (clip >= 0).all():
            raise ValueError(f"clip_epsilon must be 0 or more, got {clip_epsilon!r}.")
        if isinstance(clip_value, bool):
            widest = AUTO_CLIP if clip_epsilon is None else float(clip.max())
            clip_value = widest if clip_value else None
        actor_network = actor_network if actor is None else actor
        self._reader = ActorReader(actor_network, for_wpo=False)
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
        self._follows_networks, self.use_prioritized_weights = not functional, "auto"
        self.max_kl, self.damping, self.cg_iterations = max_kl, damping, cg_iterations
        self.fisher_fraction, self.fisher_samples = fisher_fraction, fisher_samples
        self.regression, self.ridge = regression, ridge
        self.fisher, self.scale_share, self.kronecker = fisher, scale_share, KroneckerFisher()
        # A buffer, as in ClipPPOLoss, whose users anneal it in place.
        self.register_buffer("clip_epsilon", clip.to(self.entropy_coeff.device))
        self.register_buffer("auto_clip", self.clip_epsilon.new_zeros(()), persistent=False)
        self.clip_epsilon = clip_epsilon  # type: ignore[assignment]
        self.register_load_state_dict_pre_hook(loading.accept_ppo_state)
        self.register_state_dict_post_hook(loading.omit_unused_clip)
        self._list_outputs()

    @dispatch
    @one_at_a_time
    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        clip = self.chosen_clip() if self.in_stepper else self.clip_epsilon
        surrogate = self._surrogate(tensordict, clip, update_norm=True)
        actor, batch_weights = DeterministicActor(self, surrogate.batch), surrogate.batch_weights
        fit = self._log_linear_step if self._log_linear else self._regression_step
        is_factored, wants_step = self.fisher == "kfac", torch.is_grad_enabled()
        solve = self._kronecker_step if is_factored else self._natural_step
        take_step = solve if self.regression is None else fit
        with actor.active(), torch.no_grad():
            with torch.set_grad_enabled(wants_step and is_factored):
                policy = actor.policy().over(batch_weights.shape)
            fault = policy.check_masks(lambda: surrogate.shares > 0)
            space = WeightSpace(actor, policy, batch_weights, metric="fisher")
            if wants_step:
                step, terms = take_step(surrogate, space)
            else:
                step, terms = Step((), surrogate.shares.new_zeros(0)), surrogate.terms(policy)
                if self._log_linear:
                    _, terms["regression_error"] = self._fit(surrogate, space)
        loss = batch_weights.reduce(-terms["objective"]) + fault
        loss = loss + space.loss(step, solve_again=lambda other: take_step(surrogate, other)[0])

        report: dict[str, Any] = {"loss_objective": loss, **surrogate.diagnostics(terms)}
        self._warn_if_far(report["kl_approx"], clip)
        if self.entropy_bonus:
            value = -batch_weights.reduce(terms["bonus"])
            # It has no gradient of its own, and a backward() on it must still work.
            report["loss_entropy"] = value + 0 * step.weights[0].sum() if step.weights else value
            if self._reader.is_composite and not composite_lp_aggregate():
                report["composite_entropy"] = _entropy_by_part(policy, terms["entropies"])
        if _private.has_critic_loss(self):
            report.update(self._critic_terms(surrogate.batch))
        return TensorDict(report)

    def _natural_step(self, surrogate: Surrogate, space: WeightSpace) -> tuple[Step, Terms]:
        """Return the natural step over the actor's weights θ, and the surrogate's terms.

        φ is the parameters of the policy's distribution, and ``J = ∂φ/∂θ``. The Fisher matrix over
        the weights is ``F = JᵀFφJ``. Both it and the gradient are means over the states.
        """
        per_state, terms = surrogate.gradient(space.policy)  # ∇φ of A·π/π_old + β·entropy

        def solve(space: WeightSpace) -> Tensor:
            gradient = space.pull(per_state)  # g = Jᵀ∇φ
            fisher_product = space.subsample(self.fisher_fraction).product  # x ↦ F x
            direction, product = conjugate_gradient(  # x = (F + damping·I)⁻¹g, and F x
                fisher_product, gradient, self.damping, self.cg_iterations
            )
            if self.max_kl is None:
                return space.batch_weights.from_mean(direction)
            return size_to_kl(direction, product, self.max_kl)  # ½ ΔθᵀFΔθ = max_kl

        return space.step(solve), terms

    @torch.compiler.disable
    def _kronecker_step(self, surrogate: Surrogate, space: WeightSpace) -> tuple[Step, Terms]:
        """Return the step under K-FAC's estimate of ``F``, and the surrogate's terms."""
        per_state, terms = surrogate.gradient(space.policy)

        def solve(space: WeightSpace) -> Tensor:
            gradient = space.pull(per_state)
            if space.batch_weights is surrogate.batch_weights:  # and not in a backward pass
                self.kronecker.observe(space)
            options = self.damping, self.cg_iterations, self.scale_share
            # Where a choice is nearly certain F vanishes, and its KL alone would allow any step.
            return self._sized(
                self.kronecker.solve(space, gradient, *options), space, self.damping / 2
            )

        return space.step(solve, on_graph=True), terms

    def _regression_step(self, surrogate: Surrogate, space: WeightSpace) -> tuple[Step, Terms]:
        """Return a network's step by least squares, and the surrogate's terms."""
        terms, ridge = surrogate.terms(space.policy), self.ridge or self.damping
        target = surrogate.soft_signal(space.policy, terms["is_stopped"])

        def solve(space: WeightSpace) -> Tensor:
            regression = ScoreRegression(space, terms["ratio"], target, ridge)
            return self._sized(regression.solve(self.cg_iterations), space)

        return space.step(solve), terms

    def _log_linear_step(self, surrogate: Surrogate, space: WeightSpace) -> tuple[Step, Terms]:
        """Return a log-linear policy's step by least squares, and the surrogate's terms."""
        terms = surrogate.terms(space.policy)
        direction, terms["regression_error"] = self._fit(surrogate, space)
        if self.max_kl is None:  # which needs no Jacobian
            return Step(space.actor.weights(), self._sized(direction, space)), terms
        return space.step(partial(self._sized, direction)), terms

    def _sized(self, direction: Tensor, space: WeightSpace, least: float = 0.0) -> Tensor:
        """Size a direction to ``max_kl``, as though ``F`` were at ``least`` this large along it."""
        if self.max_kl is None:
            return space.batch_weights.from_mean(direction)
        unit = direction / peak(direction)
        curvature = space.curvature(unit).maximum(least * (unit @ unit))
        return unit * length_for_kl(curvature, self.max_kl)

    def _fit(self, surrogate: Surrogate, space: WeightSpace) -> tuple[Tensor, Tensor]:
        """Return the flat fit of the advantage on the policy's features, and its mean error."""
        policy, (wrapper,) = space.policy, self._log_linear
        ((key, family),) = policy.parts.items()
        features = wrapper.module.features(*map(policy.states.get, wrapper.in_keys))
        mix = family.indicator(policy.states.get(key))
        if self.regression == "npg":  # this centres the features
            mix = mix.to(family.probs.dtype) - family.probs
        features, mix, target, shares = (
            ranks.gathered(x.reshape(-1, *x.shape[policy.ndim :]))
            for x in (features, mix, surrogate.soft_signal(policy), space.batch_weights.shares())
        )
        step, error = compatible_fit(features, mix, target, shares, self.ridge)
        return step.flatten().to(wrapper.module.weight.dtype), error

    @one_at_a_time
    def frozen_objective(self, tensordict: TensorDictBase) -> FrozenObjective:
        """Return the surrogate, entropy included, as a function of the actor's current weights.

        A line search calls it. It is −∞ where the mean KL from the policy of the first call
        passes ``max_kl``.
        """
        surrogate = self._surrogate(tensordict, self.chosen_clip(), update_norm=False)
        actor, shares = DeterministicActor(self, surrogate.batch), surrogate.shares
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
            gain = mean(surrogate.evaluate(policy, draws)[0])
            frozen.kl = mean(first.kl(policy.frozen))
            if self.max_kl is None:
                return gain
            return torch.where(frozen.kl <= self.max_kl, gain, -math.inf)

        frozen = FrozenObjective(objective, actor.active)
        return frozen

    @one_at_a_time
    def critic_loss(self, tensordict: TensorDictBase) -> Tensor:
        """Return ``loss_critic`` alone, for further steps of the critic without a solve."""
        return self._critic_terms(self._with_advantage(tensordict))["loss_critic"]

    def _critic_terms(self, batch: TensorDictBase) -> dict[str, Tensor]:
        """Return ``PPOLoss``'s ``loss_critic``, and its diagnostics as means over any chunks."""
        network = self.actor_network
        if set(self.critic_network.in_keys) & (set(network.out_keys) - set(network.in_keys)):
            # A bare value head reads what the actor's trunk writes, and trains that trunk.
            actor = DeterministicActor(self, batch)
            with actor.active():
                batch = actor.policy().states

        def reduced(error: Any) -> Any:
            if isinstance(error, TensorDictBase):  # the critic gives several values
                return error.apply(reduced, batch_size=[])
            return BatchWeights(self, batch, error).reduce(error).squeeze(-1)

        run = self.loss_critic
        chunks = map_chunks(lambda x: run(x.copy()), batch, self.chunk_size, self.critic_network)
        errors, *extras = zip(*chunks, strict=True)
        terms = {"loss_critic": reduced(errors[0] if len(errors) == 1 else torch.cat(errors))}
        for name, values in zip(("value_clip_fraction", "explained_variance"), extras, strict=True):
            if values[0] is not None:
                terms[name] = torch.stack(values).mean()
        return terms

    def _surrogate(self, tensordict: TensorDictBase, clip: Tensor, update_norm: bool) -> Surrogate:
        batch, key = self._with_advantage(tensordict), self._signal_key
        if self.advantage_norm is not None:
            update = update_norm and tensordict.get(key, None) is None
            batch.set(key, _private.scale_advantage(self, batch.get(key), batch, update=update))
        surrogate = Surrogate(self, batch, key, clip)
        if self.delay_actor:
            target = DeterministicActor(self, batch, target=True)
            with target.active(), torch.no_grad():
                policy = target.policy().over(surrogate.shares.shape)
                surrogate.reference = policy.stored_log_prob(batch)
        return surrogate

    def _with_advantage(self, tensordict: TensorDictBase) -> TensorDictBase:
        """Return a shallow copy of the batch, on which the value estimator has run if none had."""
        if self._follows_networks and not torch.compiler.is_compiling():
            for name in ("actor_network", "critic_network"):
                if (network := getattr(self, name)) is not None:
                    setattr(self, f"{name}_params", TensorDict.from_module(network, as_module=True))
        keys, batch = self.tensor_keys, tensordict.copy()
        log_probs = as_list(keys.sample_log_prob)
        if len(set(log_probs)) < len(log_probs):
            raise ValueError(
                f"Several parts of the action write their log-probability to {log_probs[0]!r}, so "
                "all but one are lost. Give each probabilistic module its own log_prob_key."
            )
        require_keys(batch, (*self._reader.action_keys(keys.action), *log_probs))
        if any(batch.get(key).requires_grad for key in log_probs):  # the rollout kept its graph
            batch = batch.detach()
        has_reward = batch.get(("next", keys.reward), None) is not None
        is_absent = batch.get(self._signal_key, None) is None
        if is_absent and has_reward and _private.has_critic_loss(self):
            params, targets = self.critic_network_params.detach(), self.target_critic_network_params
            with set_recurrent_mode(True):
                self.value_estimator(batch, params=params, target_params=targets)
        require_keys(batch, [self._signal_key])
        return batch

    @property
    def _signal_key(self) -> NestedKey:
        """The key of the advantage or, for Q-NPG, of the Q that stands in for it."""
        keys = self.tensor_keys
        return keys.value_target if self.regression == "q_npg" else keys.advantage

    def _fisher_options(self) -> FisherOptions:
        return FisherOptions(self.fisher_samples)

    def entropy_coeff_of(self, key: NestedKey) -> Tensor | float:
        """Return the weight of the entropy of the action under ``key``.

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

    def make_value_estimator(self, value_type: Any = None, **hyperparams: Any) -> Any:
        made = super().make_value_estimator(value_type, **hyperparams)
        self.value_estimator.to(self.clip_epsilon.device)  # TorchRL leaves its discount on the host
        return made

    def __setattr__(self, name: str, value: Any) -> None:
        """Give an assignment the meaning that the keyword of that name has in the constructor."""
        if name == "entropy_coeff":
            self._entropy_coeffs = None
            if isinstance(value, Mapping):
                for number in value.values():
                    checks.check_finite(entropy_coeff=number)
                self._entropy_coeffs, value = {as_path(k): x for k, x in value.items()}, 0.0
        super().__setattr__(name, value)
        if name == "regression":  # a list is no submodule
            self._log_linear = [] if value is None else _log_linear_modules(self.actor_network)
            if value == "q_npg" and not self._log_linear:
                raise TypeError(
                    "regression='q_npg' needs an actor with one "
                    "TensorDictModule(LogLinearPolicy(...)), and no other trainable weights."
                )
        if name in ("entropy_bonus", "critic_coeff", "clip_value") and "_listed" in vars(self):
            if self.critic_network is not None and self.critic_coeff:
                _private.enable_critic_loss(self)
            self._list_outputs()

    def _list_outputs(self) -> None:
        """List ``ClipPPOLoss``'s outputs in its order, which a call with keywords returns."""
        keys = ["loss_objective", "clip_fraction"]
        if self.entropy_bonus:
            keys += ["entropy", "loss_entropy"]
        if _private.has_critic_loss(self):
            keys += ["loss_critic", "value_clip_fraction"] if self.clip_value else ["loss_critic"]
        keys += ["ESS", "kl_approx", "max_ratio", "mean_ratio"]
        if keys != vars(self).get("_listed"):  # or it would undo select_out_keys()
            self.out_keys, self._listed = keys, list(keys)


def _log_linear_modules(actor: Any) -> list[Any]:
    """Return the module around the actor's one ``LogLinearPolicy``, if that has all its weights."""
    wrappers = (module for module in actor.modules() if isinstance(module, TensorDictModule))
    found = [wrapper for wrapper in wrappers if isinstance(wrapper.module, LogLinearPolicy)]
    trainable = (weight for weight in actor.parameters() if weight.requires_grad)
    is_whole = len(found) == 1 and all(weight is found[0].module.weight for weight in trainable)
    return found if is_whole else []


def _entropy_by_part(policy: FactoredPolicy, entropies: Tensor) -> TensorDictBase:
    """Return each part's entropy in each state, as ``ClipPPOLoss`` names and shapes it."""
    named = TensorDict(batch_size=(*entropies.shape[1:], 1))
    for key, entropy in zip(policy.parts, entropies.unbind(), strict=True):
        *group, name = as_path(key)
        named.set((*group, f"{name}_entropy"), entropy.unsqueeze(-1))
    return named
