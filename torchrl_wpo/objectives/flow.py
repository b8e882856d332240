"""The Wasserstein–Fisher–Rao flow of a policy, and its projection onto the policy's parameters φ.

The flow has two terms. Transport moves continuous actions along a velocity. Reweighting adds
probability where the fitness ``f = Q − α log π`` is high, and removes it where ``f`` is low. By
default, continuous parts are only transported, and discrete parts are only reweighted.
"""

from typing import Any, NamedTuple

import torch
from tensordict import NestedKey
from torch import Tensor

from torchrl_wpo._torch.contexts import without_autocast
from torchrl_wpo.geometry.shapes import Tensors, align, pack, sum_to, total, unpack
from torchrl_wpo.geometry.transport import transport_velocity, velocity_map
from torchrl_wpo.objectives.batch_weights import BatchWeights
from torchrl_wpo.objectives.choices import Choices
from torchrl_wpo.objectives.critics import Critics
from torchrl_wpo.objectives.families.categorical import CategoricalFamily
from torchrl_wpo.objectives.families.custom import PathwiseFamily
from torchrl_wpo.objectives.policy import Actions, Samples


class Velocity(NamedTuple):
    """The velocity ``v`` of one part's latent samples, and the ``∇ᵤ(−α log π)`` that is in it."""

    vector: Tensor
    entropy_gradient: Tensor | float
    energy_rate: Tensor


def reweights_samples(family: Any, reweight: Any) -> bool:
    """Return whether a part is reweighted by comparing its samples, and so needs at least two."""
    if isinstance(family, CategoricalFamily):  # its every choice is tried
        return False
    if isinstance(reweight, str):
        return family.discrete
    return isinstance(reweight, Tensor) or reweight > 0


class Flow:
    """The flow in each state of a batch. Make it and project it under ``torch.no_grad()``.

    Args:
        loss: the ``WPOLoss`` whose settings apply.
        critics: the critics, with the policy.
        samples: the policy's samples.
        value: Q at those, ``[samples, *states]``. Its shape shows whether there are agents.

    Attributes:
        mean_value: ``E[Q]`` in each state. It is exact over a single categorical choice.
        energy_rate: how fast the flow raises ``E[f]`` in each state, once it has been projected.
    """

    energy_rate: Tensor

    def __init__(self, loss: Any, critics: Critics, samples: Samples, value: Tensor) -> None:
        self._loss, self._value, self.samples = loss, value, samples
        self.batch_weights = BatchWeights(loss, critics.states, value[0])
        with torch.enable_grad():  # φ must stay attached to the actor's graph
            self.policy = critics.policy.over(self.batch_weights.shape)
        self._rate = 1.0 if isinstance(loss.reweight, str) else loss.reweight
        self._alphas: dict[NestedKey, Any] = {}
        self._choices: dict[NestedKey, tuple[Choices, Tensor]] = {}
        alpha, exact_means = loss._alpha, []
        for key, family in self.policy.parts.items():
            self._alphas[key] = alpha[1 if family.discrete else 0] if alpha.ndim else alpha
            if isinstance(family, CategoricalFamily):
                choices, probs = Choices(self.policy, samples, key), family.probs
                values = choices.values(critics.value, value, self.batch_weights)
                self._choices[key] = choices, values
                if choices.is_exact and probs.shape[:-1] == self.batch_weights.shape:
                    exact_means.append(torch.where(probs > 0, probs * values, 0.0).sum(-1))
        self.mean_value = exact_means[0] if exact_means else value.mean(0)

    def velocity(self, action_gradient: Actions) -> dict[NestedKey, Velocity]:
        """Return each continuous part's ``v = map(∇ᵤ[Q − α log π])``, given its ``∇ₐQ``."""
        velocities, mapping = {}, velocity_map(self._loss.velocity, self._loss.velocity_exponent)
        with without_autocast(self._value.device):
            for key, value_gradient in action_gradient.items():
                family, draw = self.policy.parts[key], self.samples[key]
                entropy_gradient: Tensor | float = 0.0
                if self._loss.entropy_bonus:
                    entropy_gradient = -self._alphas[key] * family.action_log_prob_gradient(draw)
                vector, energy_rate = transport_velocity(
                    value_gradient,
                    entropy_gradient,
                    draw.latent,
                    family.squash,
                    velocity_map=mapping,
                    move_action=self._loss.transport == "action",
                    ndim=self.policy.ndim + 1,
                    simplex=family.simplex,
                )
                velocities[key] = Velocity(vector, entropy_gradient, energy_rate)
        return velocities

    def project(self, velocity: dict[NestedKey, Velocity], *, natural: bool = True) -> Tensors:
        """Return the step ``Δφ = Fφ⁻¹g`` in each state, laid out like φ.

        ``g`` is the cross term ``E[∇φ∇ᵤ log π · v]``, plus ``λ E[∇φ log π · f]`` for reweighting.
        With ``natural`` off, it returns ``g`` itself. A family's ``step`` solves the first term.
        """
        steps, estimates, rates = {}, {}, []
        with without_autocast(self._value.device):
            for key, family in self.policy.parts.items():
                if isinstance(family, CategoricalFamily):
                    steps[key], rate = self._reweight_choices(key, natural)
                    rates.append(rate)
                    continue
                terms = []  # each is an estimate from every sample
                if key in velocity and not isinstance(family, PathwiseFamily):
                    transport = family.step if natural else family.cross_term
                    terms.append(transport(self.samples[key], velocity[key].vector))
                if reweights_samples(family, self._loss.reweight):
                    term, rate = self._reweight_samples(key, natural)
                    terms.append(term)
                    rates.append(rate.mean(0))
                if terms:
                    estimates[key] = tuple(map(total, zip(*terms, strict=True)))
                else:
                    steps[key] = tuple(map(torch.zeros_like, family.frozen))
            if estimates and self._loss.control_variate is not None:
                estimates = self._with_control_variate(estimates, natural)
        steps |= {key: tuple(x.mean(0) for x in estimate) for key, estimate in estimates.items()}
        rates += [part.energy_rate.mean(0) for part in velocity.values()]
        self.energy_rate = total(rates) if rates else torch.zeros_like(self.mean_value)
        return tuple(x for key in self.policy.parts for x in steps[key])

    def surrogate(self, step: Tensors, velocity: dict[NestedKey, Velocity]) -> Tensor:
        """Return ``⟨Δφ, φ⟩`` in each state. With Δφ constant, its gradient in the weights is JᵀΔφ.

        A pathwise part has no Δφ for its transport, so its samples follow the velocity themselves.
        """
        ndim = self.policy.ndim
        terms = [sum_to(x * param, ndim) for x, param in zip(step, self.policy.params, strict=True)]
        for key, family in self.policy.parts.items():
            if isinstance(family, PathwiseFamily):
                motion = velocity[key].vector - velocity[key].entropy_gradient
                terms.append(family.surrogate(self.samples[key], motion, self._alphas[key], ndim))
        return total(terms)

    def _reweight_choices(self, key: NestedKey, natural: bool) -> tuple[Tensors, Tensor]:
        """Return a categorical part's exact reweighting in each state, and its energy rate."""
        (choices, values), family = self._choices[key], self.policy.parts[key]
        alpha, max_log_odds = self._alphas[key], self._loss.max_log_odds
        if self._loss.entropy_bonus and max_log_odds is not None:
            floor = family.best(values) - alpha * max_log_odds
            # Where only some were tried, the values are gains, and the others' must stay at 0.
            values = values.maximum(floor) - (floor if choices.tries_all else floor.clamp_min(0))
        fitness = family.fitness(values * choices.inflation, alpha)
        (gradient,) = family.fisher_product((fitness,))
        step = family.natural_step(fitness) if natural else gradient
        # Under reweighting, E[f] rises at λ times the variance of f.
        variance = torch.where(family.probs > 0, gradient.square() / family.probs, 0.0)
        return (self._rate * step,), self._rate * variance.flatten(self.policy.ndim).sum(-1)

    def _reweight_samples(self, key: NestedKey, natural: bool) -> tuple[Tensors, Tensor]:
        """Return each sample's estimate of a part's reweighting, and its energy rate."""
        if self.policy.parts[key].hides_weights:
            raise ValueError(
                f"The distribution of {key!r} has no parameters of its own in each state, and so "
                "no Fisher matrix with which to reweight it. Use reweight='auto'."
            )
        fitness = self.batch_weights.credit(self._value)
        if self._loss.entropy_bonus:  # the other parts' log-probabilities would only add noise
            fitness = fitness - self._alphas[key] * self.policy.log_probs(self.samples)[key]
        # A sample's baseline is the mean of the samples that are independent of it. Once the whole
        # is centred, that is minus the mean of its own pair, over the number of the others.
        groups = self._independent_groups(fitness)
        centred = groups - groups.mean((0, 1))
        advantage = self._rate * (centred + centred.mean(0) / (groups.shape[1] - 1)).flatten(0, 1)
        estimate = tuple(align(advantage, x) * x for x in self._score(key, natural))
        return estimate, advantage * (fitness - fitness.mean(0))

    def _with_control_variate(
        self, estimates: dict[NestedKey, Tensors], natural: bool
    ) -> dict[NestedKey, Tensors]:
        """Return the samples' estimates, less a multiple of their score. A ±ε pair becomes one."""
        tensors = [x for estimate in estimates.values() for x in estimate]
        scores = [x for key in estimates for x in self._score(key, natural)]
        ndim = self.policy.ndim
        packed = [self._independent_groups(pack(x, ndim + 1)).mean(0) for x in (tensors, scores)]
        shares, shrinkage = self.batch_weights.shares(), self._loss.control_variate_shrinkage
        if any(reweights_samples(self.policy.parts[key], self._loss.reweight) for key in estimates):
            shrinkage = None  # each sample is in the others' baselines, which would bias the fit
        corrected = self._loss.control_variate(*packed, shares, shrinkage)
        pieces = iter(unpack(corrected, [x[0] for x in tensors], ndim))
        return {key: tuple(next(pieces) for _ in estimate) for key, estimate in estimates.items()}

    def _independent_groups(self, x: Tensor) -> Tensor:
        """Return ``[samples, ...]`` as ``[2, pairs, ...]`` or, with no ±ε pairs, ``[1, ...]``."""
        is_paired = any(draw.paired for draw in self.samples.values())
        return x.unflatten(0, (2 if is_paired else 1, -1))

    def _score(self, key: NestedKey, natural: bool) -> Tensors:
        family, draw = self.policy.parts[key], self.samples[key]
        return family.natural_score(draw) if natural else family.score(draw)
