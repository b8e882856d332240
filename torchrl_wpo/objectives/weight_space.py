"""Steps over the actor's weights θ, which ``NPGLoss`` and ``WPOLoss(fisher="parameters")`` take."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchrl_wpo._torch import ranks
from torchrl_wpo._torch.autodiff import with_gradient_of
from torchrl_wpo._torch.contexts import exclusive
from torchrl_wpo.geometry.shapes import Tensors, align, as_real, at_least_float32, pack, unflatten
from torchrl_wpo.objectives.adapters.chunks import is_one_sequence
from torchrl_wpo.objectives.adapters.deterministic import DeterministicActor
from torchrl_wpo.objectives.adapters.jacobians import jacobian_of, with_any_jacobian
from torchrl_wpo.objectives.batch_weights import BatchWeights, normalized
from torchrl_wpo.objectives.policy import FactoredPolicy


@dataclass
class WeightSpace:
    """The metric ``F = JᵀMJ`` over the weights, averaged over states, without forming its matrix.

    ``J = ∂φ/∂θ`` is the Jacobian of the policy's parameters, and ``M`` is each state's metric over
    those. Vectors over the weights are flat. :func:`solve_over_weights` makes this object.
    """

    actor: DeterministicActor
    policy: FactoredPolicy
    batch_weights: BatchWeights
    shares: Tensor
    metric: str
    jacobian_class: Any
    weights: Tensors

    def __post_init__(self) -> None:
        shape = self.shares.shape
        self._jacobian = jacobian_of(self.actor, shape, self.jacobian_class, self.weights)

    def pull(self, vectors: Tensors) -> Tensor:
        """Return the mean of ``Jᵀx`` over the states, for ``x`` laid out like φ."""
        vectors = tuple(x * align(self.shares, x) for x in vectors)
        if self.batch_weights.is_weighted:  # what a masked state holds may not be finite
            vectors = tuple(torch.where(align(self.shares > 0, x), x, 0.0) for x in vectors)
        pulled = pack([as_real(x) for x in self._jacobian.pull(vectors)], 0)
        return ranks.total(at_least_float32(pulled))

    def product(self, vector: Tensor) -> Tensor:
        """Return ``F x``."""
        pushed = self._jacobian.push(unflatten(vector, self.weights))
        if self.metric == "w2":  # W₂ is Euclidean in a diagonal Gaussian's means and scales
            return self.pull(pushed)
        return self.pull(self.policy.fisher_product(pushed))

    def subsample(self, fraction: float) -> "WeightSpace":
        """Return the space whose means are over a random ``fraction`` of the batch's rows."""
        batch = self.actor.batch
        if fraction == 1 or not batch.ndim or is_one_sequence(batch, self.actor.network):
            return self
        rows = torch.randperm(len(batch), device=self.shares.device)
        rows = rows[: math.ceil(fraction * len(batch))]
        actor, shares = self.actor.on(batch[rows]), normalized(self.shares[rows])
        policy, kind = actor.policy().over(shares.shape), self.jacobian_class
        return WeightSpace(
            actor, policy, self.batch_weights, shares, self.metric, kind, self.weights
        )


class Step(NamedTuple):
    """Some weights, and their change as one flat vector."""

    weights: Tensors
    change: Tensor


def solve_over_weights(
    actor: DeterministicActor,
    policy: FactoredPolicy,
    solve: Callable[[WeightSpace], Tensor],
    batch_weights: BatchWeights,
    metric: str = "fisher",
) -> Step:
    """Return the step that ``solve`` finds in the space of the actor's weights.

    If a layer has no rule for one way to take the Jacobian, ``solve`` runs again with the next.
    """
    space = partial(WeightSpace, actor, policy, batch_weights, batch_weights.shares(), metric)
    with exclusive(actor.network), actor.active(), torch.no_grad():
        step = with_any_jacobian(actor, batch_weights.shape, lambda *found: solve(space(*found)))
    return Step(*step)


def step_loss(
    step: Step, batch_weights: BatchWeights, solve_again: Callable[[BatchWeights], Step]
) -> Tensor:
    """Return a loss that is 0, and whose gradient in the weights is minus the step.

    The solve couples the states. So with ``reduction="none"`` the loss has a 0 for each state, and
    ``solve_again`` runs in the backward pass, which shows how the user has weighted them.
    """
    if not step.weights:
        return step.change.new_zeros(())
    if batch_weights.reduction == "none":
        return _SolvedInBackward.apply(batch_weights, solve_again, *step.weights)
    change = step.change.detach() / ranks.count()  # the ranks' gradients are summed
    surrogate = -(change * pack([as_real(weight) for weight in step.weights], 0)).sum()
    return with_gradient_of(torch.zeros_like(surrogate), surrogate)


class _SolvedInBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, batch_weights: BatchWeights, solve: Any, *weights: Tensor) -> Tensor:
        ctx.batch_weights, ctx.solve = batch_weights, solve
        return torch.zeros_like(batch_weights.per_state())

    @staticmethod
    def backward(ctx: Any, *factors: Tensor) -> Any:
        if (factors[0] < 0).any():
            raise ValueError("With reduction='none', no state's loss may get a negative weight.")
        batch_weights = ctx.batch_weights.times(factors[0])
        step = ctx.solve(batch_weights)
        return None, None, *unflatten(-step.change * batch_weights.per_state().sum(), step.weights)


@dataclass
class FrozenObjective:
    """A deterministic scalar function of the actor's present weights, for a line search.

    Attributes:
        function: gives the scalar, inside ``context()``.
        context: makes the conditions under which the networks run. Take a gradient inside it too,
            since a checkpointed layer runs again in the backward pass.
        kl: where the function measures it, the mean KL of its last policy from its first.
    """

    function: Callable[[], Tensor]
    context: Callable[[], Any]
    kl: Tensor | None = None

    def __call__(self) -> Tensor:
        with self.context():
            return self.function()
