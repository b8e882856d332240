"""Compatible function approximation for a network: the fit of the advantage on the scores."""

from torch import Tensor

from torchrl_wpo._torch import ranks
from torchrl_wpo._torch.autodiff import gradient, may_read
from torchrl_wpo.geometry.conjugate_gradient import conjugate_gradient
from torchrl_wpo.geometry.regression import dual_coefficients
from torchrl_wpo.geometry.shapes import align, sum_to, total
from torchrl_wpo.objectives.weight_space import WeightSpace

# Python's time in one iteration of conjugate gradients, as a number of multiplications.
_ITERATION_OVERHEAD = 1.5e7
_TOLERANCE = 1e-3


class ScoreRegression:
    """Finds the ``w`` that minimises ``E[ratio·(wᵀ∇θ log π − target)²] + ridge·‖w‖²``.

    The scores are those of the batch's own actions, and ``ratio`` is their importance weight.
    Make it inside :meth:`WeightSpace.step`, from the space that has a Jacobian.
    """

    def __init__(self, space: WeightSpace, ratio: Tensor, target: Tensor, ridge: float) -> None:
        self._space, self._ratio, self._target, self._ridge = space, ratio, target, ridge
        policy, batch = space.policy, space.actor.batch
        scores, _ = gradient(
            lambda params: (policy.at(params).stored_log_prob(batch).sum(), ()), policy.frozen
        )
        self._scores = tuple(x.where(align(space.shares > 0, x), 0.0) for x in scores)

    def solve(self, iterations: int) -> Tensor:
        """Return ``w``, in the dual form if that is right and cheaper than these iterations."""
        if self._dual_is_cheaper(iterations) and (exact := self._solve_dual()) is not None:
            return exact

        def product(w: Tensor) -> Tensor:
            return self._pull(self._ratio * self._predict(w))

        pulled = self._pull(self._ratio * self._target)
        return conjugate_gradient(product, pulled, self._ridge, iterations)[0]

    def _pull(self, values: Tensor) -> Tensor:
        """Return the mean over the states of each one's score times its value."""
        return self._space.pull(tuple(x * align(values, x) for x in self._scores))

    def _predict(self, w: Tensor) -> Tensor:
        """Return ``wᵀ∇θ log π`` in each state."""
        pairs = zip(self._scores, self._space.push(w), strict=True)
        return total([sum_to(score * pushed, self._ratio.ndim) for score, pushed in pairs])

    def _dual_is_cheaper(self, iterations: int) -> bool:
        if not may_read(self._ratio) or ranks.count() > 1 or not self._ridge:
            return False
        rows, weights = self._ratio.numel(), self._space.weights
        widths = sum(sum(weight.shape) for weight in weights if weight.ndim == 2)
        product = 4 * rows * sum(weight.numel() for weight in weights) + _ITERATION_OVERHEAD
        return rows**2 * (widths + rows / 3) < iterations * product

    def _gram(self) -> Tensor | None:
        """``SSᵀ``, where each row of ``S`` is one state's score. A layer adds ``(DDᵀ) ∘ (XXᵀ)``."""
        blocks = self._space.blocks(self._scores)
        if sum(len(block.places) for block in blocks) < len(self._space.weights):
            return None
        gram = self._ratio.new_zeros(2 * [self._ratio.numel()], dtype=blocks[0].outputs.dtype)
        for _, inputs, outputs in blocks:
            if inputs is None:
                gram.addmm_(outputs, outputs.mT)
            else:
                gram.addcmul_(outputs @ outputs.mT, inputs @ inputs.mT)
        return gram

    def _solve_dual(self) -> Tensor | None:
        if (gram := self._gram()) is None:
            return None
        weight = (self._space.shares * self._ratio).flatten()
        residual = dual_coefficients(gram, self._target.flatten(), weight, self._ridge)
        w = self._pull(self._ratio * residual.view_as(self._ratio))
        # Memory, attention or tied weights make the matrix wrong, which the true product shows.
        error = self._predict(w).flatten() - gram @ (weight * residual)
        size = (weight * self._target.flatten().square()).sum()
        return w if (weight * error.square()).sum() <= _TOLERANCE**2 * size else None
