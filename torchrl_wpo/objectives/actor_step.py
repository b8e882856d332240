"""The step over the actor's weights, which both losses take."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchrl_wpo import _private
from torchrl_wpo._torch import ranks
from torchrl_wpo._torch.autodiff import Graph
from torchrl_wpo._torch.fallbacks import UnfitError
from torchrl_wpo.geometry.jacobians import (
    AutogradJacobian,
    ChunkedJacobian,
    DifferenceJacobian,
    FuncJacobian,
)
from torchrl_wpo.geometry.shapes import Tensors, as_real, pack, peak
from torchrl_wpo.geometry.weight_space import WeightSpace, size_to_kl, unflatten
from torchrl_wpo.objectives import chunks
from torchrl_wpo.objectives.actor import SteadyActor
from torchrl_wpo.objectives.contexts import unfused
from torchrl_wpo.objectives.policy import Policy
from torchrl_wpo.objectives.states import States, normalized
from torchrl_wpo.objectives.utils import with_gradient_of

Metric = Callable[[Policy, Tensors], Tensors]
"""Applies each state's metric to tensors that are shaped like the policy's parameters φ."""


class Step(NamedTuple):
    """A flat change of some weights."""

    weights: Tensors
    change: Tensor

    def surrogate(self) -> Tensor:
        """A scalar whose gradient in the weights is minus the change, summed over any ranks."""
        if not self.weights:
            return self.change.sum()
        part = self.change.detach() / ranks.count()
        return -(part * pack([as_real(weight) for weight in self.weights], 0)).sum()


def loss_of_step(
    values: Tensor, states: States, step: Step, solve: Callable[[States], Step]
) -> Tensor:
    """A loss that reads as ``values``, under the reduction, and whose gradient is minus the step.

    The solve couples the states. So with no reduction, it waits for the backward pass, which shows
    how the user has weighted them.

    Args:
        values: one number in each state.
        states: the batch's states.
        step: the step for those.
        solve: gives the step for the same states under other weights.
    """
    if states.is_reduced or not step.weights:
        return with_gradient_of(states.reduce(values), step.surrogate())
    return _SolvedInBackward.apply(states.reduce(values).detach(), states, solve, *step.weights)


class _SolvedInBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor, states: States, solve: Any, *weights: Tensor) -> Tensor:
        ctx.states, ctx.solve = states, solve
        return values.clone()

    @staticmethod
    def backward(ctx: Any, *factors: Tensor) -> Any:
        if (factors[0] < 0).any():
            raise ValueError("With reduction='none', no state's loss may get a negative weight.")
        states = ctx.states.reweighted(factors[0])
        step = ctx.solve(states)
        gradients = unflatten(-step.change * states.weights().sum(), step.weights)
        return None, None, None, *gradients


class ActorStep:
    """Solves ``(JᵀMJ + damping·I) Δθ = Jᵀg``, where ``J = ∂φ/∂θ`` and ``M`` is the metric.

    Both sides are means over the states. Use it inside ``actor.held()`` and ``torch.no_grad()``.

    Args:
        actor: the actor, on the batch.
        policy: its policy, over ``states``.
        states: the batch's states.
        metric: ``M``, such as ``Policy.fisher_product``.
        max_kl: sizes the step so that ``½ ΔθᵀJᵀMJΔθ`` equals it. Without it, the step follows
            the loss's reduction, as a gradient would.
    """

    def __init__(
        self,
        actor: SteadyActor,
        policy: Policy,
        states: States,
        metric: Metric,
        max_kl: float | None = None,
    ) -> None:
        self._actor, self._policy, self._states = actor, policy, states
        self._metric, self._max_kl = metric, max_kl
        self._shares = states.shares()

    def solve(
        self, gradient: Tensors, damping: float, iterations: int, fraction: float = 1.0
    ) -> Step:
        """The step for ``g`` in each state, with the metric averaged over ``fraction`` of them."""
        subset = self._subset(fraction)

        def step(kind: Any, weights: Tensors) -> Tensor:
            space = self._space(kind, weights, self._actor, self._policy, self._shares)
            target = space.pull(gradient)
            if subset is not None:
                space = self._space(kind, weights, *subset)
            return self._sized(*space.solve(target, damping, iterations))

        return self._by_any_jacobian(step)

    def size(self, direction: Tensor) -> Step:
        """The step along a flat ``direction`` that was found in some other way."""
        if self._max_kl is None:
            weights = self._actor.weights()
            return Step(weights, self._states.from_mean(direction) if weights else direction[:0])

        def step(kind: Any, weights: Tensors) -> Tensor:
            space = self._space(kind, weights, self._actor, self._policy, self._shares)
            unit = direction / peak(direction)
            return self._sized(unit, space.product(unit))

        return self._by_any_jacobian(step)

    def _sized(self, direction: Tensor, product: Tensor) -> Tensor:
        if self._max_kl is None:
            return self._states.from_mean(direction)
        return size_to_kl(direction, product, self._max_kl)

    def _subset(self, fraction: float) -> tuple[SteadyActor, Policy, Tensor] | None:
        batch = self._actor.batch
        if fraction == 1 or not batch.ndim or chunks.is_one_sequence(batch, self._actor.network):
            return None
        rows = torch.randperm(len(batch), device=self._shares.device)
        rows = rows[: math.ceil(fraction * len(batch))]
        actor, shares = self._actor.on(batch[rows]), normalized(self._shares[rows])
        return actor, actor.policy().over(shares.shape), shares

    def _space(
        self, kind: Any, weights: Tensors, actor: SteadyActor, policy: Policy, shares: Tensor
    ) -> WeightSpace:
        makers = [(rows, partial(kind, run, weights)) for rows, run in actor.networks(shares.shape)]
        jacobian = makers[0][1]() if len(makers) == 1 else ChunkedJacobian(makers)
        metric = partial(self._metric, policy)
        return WeightSpace(jacobian, weights, metric, shares, masked=self._states.is_weighted)

    def _by_any_jacobian(self, step: Callable[[Any, Tensors], Tensor]) -> Step:
        methods: dict[str, Callable[[], Step]] = {
            "torch.func": partial(self._by_func, step),
            "plain autograd": partial(self._outside_func, step, AutogradJacobian),
            "central differences": partial(self._outside_func, step, DifferenceJacobian),
        }
        if not self._actor.weights():  # only autograd's graph can show what else is trainable
            del methods["torch.func"]
        return self._actor.fallbacks.first_that_works("The step over the actor's weights", methods)

    def _by_func(self, step: Callable[[Any, Tensors], Tensor]) -> Step:
        weights = self._actor.weights()
        if torch.compiler.is_compiling():  # it cannot trace every method under a tensor mode
            kind = partial(FuncJacobian, substitute=self._actor.substituted)
            return Step(weights, step(kind, weights))
        # A tensor from inside torch.func is of no use afterwards, and cannot be pickled.
        modules = list(self._actor.network.modules())
        if any(map(_private.has_forward_hooks, modules)):
            raise UnfitError("A hook may keep a tensor.")
        change = step(FuncJacobian, weights)
        kept = (value for module in modules for value in vars(module).values())
        if any(type(value) is Tensor and _private.is_wrapped(value) for value in kept):
            raise UnfitError("A layer kept a tensor.")
        return Step(weights, change)

    @torch.compiler.disable
    def _outside_func(self, step: Callable[[Any, Tensors], Tensor], kind: Any) -> Step:
        # Compiled code has no second derivative.
        with unfused(self._actor.network), torch.compiler.set_stance("force_eager"):
            weights = self._every_weight()
            if not weights:
                return Step((), self._shares.new_zeros(0))
            with _private.without_gradient_hooks(weights):  # they may clip, or step an optimiser
                return Step(weights, step(kind, weights))

    def _every_weight(self) -> Tensors:
        """The actor's weights, then any other that the policy depends on, such as an encoder's."""
        with torch.enable_grad():
            leaves = Graph(self._actor.networks(self._shares.shape)[0][1]()).leaves
        weights = self._actor.weights()
        known = {id(weight) for weight in weights}
        further = [leaf for leaf in leaves if id(leaf) not in known]
        data = {id(x) for x in self._actor.batch.values(True, True)} if further else set()
        return (*weights, *(leaf for leaf in further if id(leaf) not in data))
