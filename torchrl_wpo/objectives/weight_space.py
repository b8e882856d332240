"""Steps over the actor's weights θ, which ``NPGLoss`` and ``WPOLoss(fisher="parameters")`` take."""

import copy
import math
from collections.abc import Callable
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from torchrl_wpo._torch import ranks
from torchrl_wpo._torch.contexts import exclusive
from torchrl_wpo.geometry.shapes import (
    Tensors,
    align,
    as_real,
    at_least_float32,
    pack,
    sum_to,
    total,
    unflatten,
)
from torchrl_wpo.objectives.adapters.chunks import is_one_sequence
from torchrl_wpo.objectives.adapters.jacobians import jacobian_of, with_any_jacobian
from torchrl_wpo.objectives.adapters.layer_scores import Block, layer_scores
from torchrl_wpo.objectives.batch_weights import BatchWeights, normalized
from torchrl_wpo.objectives.policy import FactoredPolicy


class Step(NamedTuple):
    """Some weights, and their change as one flat vector."""

    weights: Tensors
    change: Tensor


class WeightSpace:
    """The metric ``F = JᵀMJ`` over the weights, averaged over states, without forming its matrix.

    ``J = ∂φ/∂θ`` is the Jacobian of the policy's parameters. ``M`` is each state's metric over
    those, which ``metric`` names. Vectors over the weights are flat. Products with them are
    available in the function that :meth:`step` calls.
    """

    _kind: Any
    _jacobian: Any
    weights: Tensors

    def __init__(
        self, actor: Any, policy: FactoredPolicy, batch_weights: BatchWeights, metric: str
    ) -> None:
        self.actor, self.policy, self.batch_weights = actor, policy, batch_weights
        self._metric, self.shares = metric, batch_weights.shares()

    def step(self, solve: Callable[[Self], Tensor], *, on_graph: bool = False) -> Step:
        """Return the step that ``solve`` finds in this space.

        If a layer has no rule for one way to take the Jacobian, ``solve`` runs again with the next.
        With ``on_graph``, the first way is the policy's own graph, which spares a forward pass.
        The actor must then be active already.
        """
        with nullcontext() if on_graph else self.actor.active(), torch.no_grad():
            attempt, params = lambda *way: solve(self._using(*way)), self.policy.params
            return Step(*with_any_jacobian(self.actor, attempt, params if on_graph else None))

    def pull(self, vectors: Tensors) -> Tensor:
        """Return the mean of ``Jᵀx`` over the states, for ``x`` laid out like φ."""
        vectors = tuple(x * align(self.shares, x) for x in vectors)
        if self.batch_weights.is_weighted:  # what a masked state holds may not be finite
            vectors = tuple(torch.where(align(self.shares > 0, x), x, 0.0) for x in vectors)
        pulled = pack([as_real(x) for x in self._jacobian.pull(vectors)], 0)
        return ranks.total(at_least_float32(pulled))

    def push(self, vector: Tensor) -> Tensors:
        """Return ``J x`` in each state."""
        return self._jacobian.push(unflatten(vector, self.weights))

    def product(self, vector: Tensor) -> Tensor:
        """Return ``F x``."""
        pushed = self.push(vector)
        if self._metric == "w2":  # W₂ is Euclidean in a diagonal Gaussian's means and scales
            return self.pull(pushed)
        return self.pull(self.policy.fisher_product(pushed))

    def curvature(self, vector: Tensor) -> Tensor:
        """Return ``xᵀF x``, at half the cost of ``F x``."""
        pushed = self.push(vector)
        pairs = zip(pushed, self.policy.fisher_product(pushed), strict=True)
        each = total([sum_to(x * y, self.shares.ndim) for x, y in pairs])
        return ranks.total((self.shares * each.where(self.shares > 0, 0.0)).sum())

    def blocks(self, scores: Tensors) -> list[Block]:
        """Return the rows' scores over the weights, from those over φ, as far as they factor."""
        (_, network), *further_chunks = self.actor.params_by_chunk(self.shares.shape)
        with suppress(RuntimeError):  # a layer may lack a rule that this needs
            if not further_chunks:
                return layer_scores(network, self.weights, scores, self.shares.shape)
        return []

    def subsample(self, fraction: float) -> Self:
        """Return the space whose means are over a random ``fraction`` of the batch's rows."""
        batch, twin = self.actor.batch, copy.copy(self)
        if fraction == 1 or not batch.ndim or is_one_sequence(batch, self.actor.network):
            return self
        rows = torch.randperm(len(batch), device=self.shares.device)
        rows = rows[: math.ceil(fraction * len(batch))]
        twin.actor, twin.shares = self.actor.on(batch[rows]), normalized(self.shares[rows])
        twin.policy = twin.actor.policy().over(twin.shares.shape)
        return twin._using(self._kind, self.weights)

    def loss(self, step: Step, solve_again: Callable[["WeightSpace"], Step]) -> Tensor:
        """Return a loss that is 0, and whose gradient in the weights is minus the step.

        The solve couples the states. So with ``reduction="none"`` the loss has a 0 for each state,
        and ``solve_again`` runs in the backward pass, which shows how the user has weighted them.
        """
        if not step.weights:
            return step.change.new_zeros(())
        if self.batch_weights.reduction == "none":
            return _SolvedInBackward.apply(self, solve_again, *step.weights)
        change = step.change.detach() / ranks.count()  # the ranks' gradients are summed
        surrogate = -(change * pack([as_real(weight) for weight in step.weights], 0)).sum()
        return surrogate - surrogate.detach()

    def _using(self, kind: Any, weights: Tensors) -> Self:
        """Return this space with a Jacobian of the class ``kind``, in ``weights``."""
        twin = copy.copy(self)
        twin._kind, twin.weights = kind, weights
        twin._jacobian = jacobian_of(self.actor, self.shares.shape, kind, weights)
        return twin


class _SolvedInBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, space: WeightSpace, solve: Any, *weights: Tensor) -> Tensor:
        ctx.space, ctx.solve = space, solve
        return torch.zeros_like(space.shares)

    @staticmethod
    def backward(ctx: Any, *factors: Tensor) -> Any:
        if (factors[0] < 0).any():
            raise ValueError("With reduction='none', no state's loss may get a negative weight.")
        actor, batch_weights = ctx.space.actor, ctx.space.batch_weights.times(factors[0])
        with exclusive(actor.network), actor.active(), torch.no_grad():
            step = ctx.solve(WeightSpace(actor, ctx.space.policy, batch_weights, ctx.space._metric))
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
