"""The Wasserstein–Fisher–Rao flow of a policy, and its projection onto the policy's parameters.

The flow has two terms. Transport moves continuous actions along a velocity. Reweighting adds
probability where ``f = Q − α log π`` is high, and removes it where ``f`` is low.
"""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from torchrl_wpo.geometry.shapes import Tensors, align, pack, sum_to, total, unpack
from torchrl_wpo.geometry.transport import transport_velocity
from torchrl_wpo.geometry.velocity import VelocityMap
from torchrl_wpo.objectives.choices import Choices
from torchrl_wpo.objectives.critics import Actions
from torchrl_wpo.objectives.families.base import Draw
from torchrl_wpo.objectives.families.categorical import CategoricalFamily
from torchrl_wpo.objectives.families.pathwise import PathwiseFamily
from torchrl_wpo.objectives.policy import Draws, Policy
from torchrl_wpo.objectives.states import States


def needs_baseline(family: Any, rate: float | Tensor) -> bool:
    """Whether a part is reweighted by its samples, each of which is compared with the others."""
    return not isinstance(family, CategoricalFamily) and (isinstance(rate, Tensor) or rate > 0)


def _less_the_others(fitness: Tensor, paired: bool) -> Tensor:
    """Each sample's ``f``, less the mean of the samples that are independent of it."""
    groups = fitness.unflatten(0, (2 if paired else 1, -1))
    centred = groups - groups.mean((0, 1))
    # The others' mean is minus this group's, over their number, once the whole is centred.
    return (centred + centred.mean(0) / (groups.shape[1] - 1)).flatten(0, 1)


@dataclass
class Flow:
    """The flow in each state of a batch.

    Attributes:
        policy: the policy, over ``states``.
        states: the batch's states.
        draws: its samples.
        values: Q at those, ``[samples, *states]``.
        gradients: ``∇ₐQ`` at those, for each continuous part.
        choice_values: each categorical part and Q at its every choice, by the part's position.
        alphas: each part's temperature, or ``None`` if there is no entropy bonus.
        rates: each part's λ, the rate of its reweighting.
        velocity_map: turns a gradient into a velocity.
        move_action: transport a squashed policy's action, and not its latent sample.
        max_log_odds: the widest gap between logits that a categorical part is drawn towards.
    """

    policy: Policy
    states: States
    draws: Draws
    values: Tensor
    gradients: Actions
    choice_values: dict[int, tuple[Choices, Tensor]]
    alphas: list[Tensor] | None
    rates: list[Any]
    velocity_map: VelocityMap
    move_action: bool
    max_log_odds: float | None
    _motions: dict[int, Tensor] = field(default_factory=dict)

    def mean_value(self) -> Tensor:
        """The mean of Q in each state. It is exact over a single choice."""
        for choices, values in self.choice_values.values():
            probs = choices.family.probs
            if choices.is_single and choices.is_few and probs.shape[:-1] == self.states.shape:
                return torch.where(probs > 0, probs * values, 0.0).sum(-1)
        return self.values.mean(0)

    def project(self, control_variate: Any, *, solve: bool) -> tuple[Tensors, Tensor]:
        """The flow's cross term or, with ``solve``, φ's step. Then the energy rate."""
        exact, samples, energy = {}, {}, []
        for index, family in enumerate(self.policy.families):
            if isinstance(family, CategoricalFamily):
                exact[index], rate = self._choose(index, solve)
                energy.append(rate)
            elif isinstance(family, PathwiseFamily) and not needs_baseline(
                family, self.rates[index]
            ):
                exact[index] = tuple(map(torch.zeros_like, family.frozen))
                energy.append(self._move_samples(index).mean(0))
            else:
                samples[index], rate = self._sample(index, solve)
                energy.append(rate.mean(0))
        means = exact | self._means(samples, control_variate, solve)
        return tuple(x for index in sorted(means) for x in means[index]), total(energy)

    def gain(self, step: Tensors) -> Tensor:
        """A number in each state, whose gradient in the weights is the step of :meth:`project`."""
        ndim = self.states.ndim
        gains = [sum_to(x * p, ndim) for x, p in zip(step, self.policy.params, strict=True)]
        for index, motion in self._motions.items():
            alpha = 0.0 if self.alphas is None else self.alphas[index]
            gains.append(self.policy.families[index].gain(self.draws[index], motion, alpha, ndim))
        return total(gains)

    def _choose(self, index: int, solve: bool) -> tuple[Tensors, Tensor]:
        (choices, values), rate = self.choice_values[index], self.rates[index]
        family = self.policy.families[index]
        alpha = 0.0 if self.alphas is None else self.alphas[index]
        if self.alphas is not None and self.max_log_odds is not None:
            floor = family.best(values) - alpha * self.max_log_odds
            # Where only some were tried, the values are gains, and the others' must stay at 0.
            values = values.maximum(floor) - (floor if choices.is_few else floor.clamp_min(0))
        values = values * choices.inflation
        gradient = family.reweighting(values, alpha, solve=False)
        step = family.reweighting(values, alpha, solve=True) if solve else gradient
        # Under reweighting, E[f] rises at λ times the variance of f.
        variance = torch.where(family.probs > 0, gradient.square() / family.probs, 0.0)
        return (rate * step,), rate * variance.flatten(self.policy.ndim).sum(-1)

    def _velocity(self, index: int) -> tuple[Tensor, Tensor, Tensor | float]:
        """A continuous part's velocity, its energy rate, and the entropy's gradient within it."""
        (key, family), draw = self.policy.parts[index], self.draws[index]
        entropy_gradient: Tensor | float = 0.0
        if self.alphas is not None:
            entropy_gradient = -self.alphas[index] * family.action_log_prob_gradient(draw)
        velocity, energy = transport_velocity(
            self.gradients[key],
            entropy_gradient,
            draw.latent,
            family.squash,
            velocity_map=self.velocity_map,
            move_action=self.move_action,
            ndim=self.policy.ndim + 1,
            simplex=family.simplex,
        )
        return velocity, energy, entropy_gradient

    def _move_samples(self, index: int) -> Tensor:
        """Keep a pathwise part's motion for :meth:`gain`, and return its energy rate."""
        velocity, energy, entropy_gradient = self._velocity(index)
        self._motions[index] = velocity - entropy_gradient
        return energy

    def _sample(self, index: int, solve: bool) -> tuple[Tensors, Tensor]:
        """Each sample's estimate for a part whose actions cannot all be tried."""
        (key, family), draw, rate = self.policy.parts[index], self.draws[index], self.rates[index]
        terms, energy = [], torch.zeros_like(self.values)
        if family.hides_weights:
            raise ValueError(
                f"The distribution of {key!r} has no parameters of its own in each state, and so "
                "no Fisher matrix with which to reweight it. Use reweight='auto'."
            )
        if isinstance(family, PathwiseFamily):
            energy = self._move_samples(index)
        elif not family.discrete:
            velocity, energy, _ = self._velocity(index)
            terms.append(
                family.step(draw, velocity) if solve else family.cross_term(draw, velocity)
            )
        if needs_baseline(family, rate):
            fitness = self.states.credit(self.values)
            if self.alphas is not None:  # the other parts' log-probabilities would only add noise
                fitness = fitness - self.alphas[index] * self.policy.log_probs(self.draws)[index]
            gain = rate * _less_the_others(fitness, self._paired)
            terms.append(tuple(align(gain, x) * x for x in _score(family, draw, solve)))
            energy = energy + gain * (fitness - fitness.mean(0))
        if not terms:
            terms.append(
                tuple(torch.zeros_like(x).expand(len(energy), *x.shape) for x in family.frozen)
            )
        return tuple(map(total, zip(*terms, strict=True))), energy

    @property
    def _paired(self) -> bool:
        return any(draw.paired for draw in self.draws)

    def _means(
        self, samples: dict[int, Tensors], control_variate: Any, solve: bool
    ) -> dict[int, Tensors]:
        if control_variate is None or not samples:
            return {index: tuple(x.mean(0) for x in own) for index, own in samples.items()}
        families, ndim = self.policy.families, self.states.ndim
        estimates = [x for own in samples.values() for x in own]
        scores = [x for i in samples for x in _score(families[i], self.draws[i], solve)]
        packed = [pack(parts, ndim + 1) for parts in (estimates, scores)]
        if self._paired:  # a pair is one independent sample
            packed = [x.unflatten(0, (2, -1)).mean(0) for x in packed]
        corrected = control_variate(*packed, self.states.shares()).mean(0)
        means = iter(unpack(corrected, [x[0] for x in estimates], ndim))
        return {index: tuple(next(means) for _ in own) for index, own in samples.items()}


def _score(family: Any, draw: Draw, solve: bool) -> Tensors:
    return family.natural_score(draw) if solve else family.score(draw)
