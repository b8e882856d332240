"""The Kronecker-factored Fisher matrix (K-FAC, Martens and Grosse, 2015), as a running mean."""

from typing import Any

import torch
from torch import Tensor

from torchrl_wpo._torch import ranks
from torchrl_wpo.geometry.conjugate_gradient import conjugate_gradient
from torchrl_wpo.geometry.fisher import kronecker_inverses
from torchrl_wpo.geometry.shapes import at_least_float32
from torchrl_wpo.objectives.weight_space import WeightSpace

_INTERVAL, _MEMORY = 8, 20  # calls from one estimate to the next, and estimates in the mean
_WIDEST = 1025  # a larger factor would take longer to invert than its layer takes to solve


class KroneckerFisher:
    """Takes ``F`` as block-diagonal, with ``E[ddᵀ] ⊗ E[xxᵀ]`` as each linear layer's block.

    ``x`` is the layer's input, and ``d`` the score's gradient in its output, for fresh actions. The
    other weights, such as a scale that no state affects, share one exact block. It is dense if they
    are few. Otherwise, and for a very wide layer, conjugate gradients solve with it.
    """

    _calls: int
    _sizes: list[int]
    _places: list[list[int]]
    _factors: list[list[Tensor]]
    _damping: float | None  # that of the inverses, unless they are out of date

    def __init__(self) -> None:
        self.load_state_dict({"calls": 0, "sizes": [], "places": [], "factors": []})

    def observe(self, space: WeightSpace) -> None:
        """Count a call, and in some add the batch's factors to their means."""
        sizes = [weight.numel() for weight in space.weights]
        if self._calls % _INTERVAL == 0 or sizes != self._sizes:
            blocks = space.blocks(space.policy.fresh_scores())
            blocks = [b for b in blocks if all(x is None or x.shape[1] <= _WIDEST for x in b[1:])]
            shares = space.shares.reshape(-1, 1)
            factors = [[_moment(x, shares) for x in b[1:] if x is not None] for b in blocks]
            places = [block.places for block in blocks]
            is_new = not self._calls or (sizes, places) != (self._sizes, self._places)
            if is_new:  # or a layer was frozen, for example
                self._calls, self._sizes, self._places, self._factors = 0, sizes, places, factors
                self._damping = None
            if not all(x.isfinite().all() for block in factors for x in block):
                return  # so that this batch spoils no later step
            rate, self._damping = 1 / min(1 + self._calls // _INTERVAL, _MEMORY), None
            self._factors = [
                [mean.to(new).lerp(new, rate) for mean, new in zip(*pair, strict=True)]
                for pair in zip(self._factors, factors, strict=True)
            ]
        self._calls += 1

    def solve(
        self, space: WeightSpace, gradient: Tensor, damping: float, iterations: int, share: float
    ) -> Tensor:
        """Return ``(F + damping·I)⁻¹ g``, of which the dense block takes that ``share``."""
        if damping != self._damping:
            self._inverses = [kronecker_inverses(x, damping) for x in self._factors]
            self._damping = damping
        parts = dict(enumerate(gradient.split(self._sizes)))
        steps: dict[int, Tensor] = {}
        for places, inverses in zip(self._places, self._inverses, strict=True):
            *before, after = (inverse.to(gradient) for inverse in inverses)
            rows = len(after) if before else 1
            joined = torch.cat([parts.pop(place).view(rows, -1) for place in places], 1)
            solved = after @ joined @ before[0] if before else share * joined @ after
            pieces = solved.split([self._sizes[place] // rows for place in places], 1)
            steps |= {place: x.flatten() for place, x in zip(places, pieces, strict=True)}
        steps |= parts  # those that no block holds, until conjugate gradients replace them
        step = torch.cat([steps[place] for place in range(len(self._sizes))])
        if not parts:
            return step
        is_left = torch.cat([step.new_full([n], i in parts) for i, n in enumerate(self._sizes)])
        left, _ = conjugate_gradient(
            lambda x: is_left * space.product(x), is_left * gradient, damping, iterations
        )
        return step.where(is_left == 0, left)

    def state_dict(self) -> dict[str, Any]:
        names = ("calls", "sizes", "places", "factors")
        return {name: getattr(self, f"_{name}") for name in names}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._calls, self._sizes, self._places = state["calls"], state["sizes"], state["places"]
        self._factors, self._damping = state["factors"], None


def _moment(rows: Tensor, shares: Tensor) -> Tensor:
    rows = at_least_float32(rows).where(shares > 0, 0.0)
    return ranks.total(rows.mT @ (shares.to(rows) * rows))
