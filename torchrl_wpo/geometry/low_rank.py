"""A covariance ``Σ = diag(σ²) + UUᵀ``, at a cost that is linear in its dimension."""

import math

import torch
from torch import Tensor


def _rows_times(left: Tensor, right: Tensor) -> Tensor:
    """Return ``left @ right.mT``. Elementwise operations fuse, and stay in float32."""
    return (left.unsqueeze(-2) * right.unsqueeze(-3)).sum(-1)


def _combined(weights: Tensor, rows: Tensor) -> Tensor:
    """Return ``weights @ rows``. Elementwise operations fuse, and stay in float32."""
    return (weights.unsqueeze(-1) * rows.unsqueeze(-3)).sum(-2)


class LowRank:
    """Works through Woodbury's identity, with ``W = U/σ`` and the ``r × r`` matrix ``I + WᵀW``.

    Args:
        scale: σ, ``[..., d]``.
        factor: ``U``, ``[..., d, r]``.
    """

    def __init__(self, scale: Tensor, factor: Tensor) -> None:
        self._scale, self._columns = scale, factor.mT
        self._parts: tuple[Tensor, Tensor] | None = None

    def split(self, noise: Tensor) -> tuple[Tensor, ...]:
        """Return ε and ξ, from standard noise with ``d + r`` numbers in its last dimension."""
        return noise.split([self._scale.shape[-1], self._columns.shape[-2]], -1)

    def colour(self, noise: Tensor) -> Tensor:
        """Return ``σ∘ε + Uξ``."""
        own, shared = self.split(noise)
        return self._scale * own + (shared.unsqueeze(-1) * self._columns).sum(-2)

    def _factorised(self) -> tuple[Tensor, Tensor]:
        """Return ``Wᵀ``, and the Cholesky factor of ``I + WᵀW``."""
        if self._parts is None:
            rows = self._columns / self._scale.unsqueeze(-2)
            identity = torch.eye(rows.shape[-2], dtype=rows.dtype, device=rows.device)
            self._parts = rows, torch.linalg.cholesky_ex(identity + _rows_times(rows, rows)).L
        return self._parts

    def _least_noise(self, vectors: Tensor) -> tuple[Tensor, Tensor]:
        """Return the shortest ε and ξ that give each row of ``vectors``. Then ``Σ⁻¹x = ε/σ``."""
        (rows, root), scaled = self._factorised(), vectors / self._scale.unsqueeze(-2)
        half = torch.linalg.solve_triangular(root, _rows_times(rows, scaled), upper=False)
        shared = torch.linalg.solve_triangular(root.mT, half, upper=True).mT
        return scaled - _combined(shared, rows), shared

    def _solve_rows(self, vectors: Tensor) -> Tensor:
        return self._least_noise(vectors)[0] / self._scale.unsqueeze(-2)

    def solve(self, vector: Tensor) -> Tensor:
        """Return ``Σ⁻¹x``."""
        return self._solve_rows(vector.unsqueeze(-2)).squeeze(-2)

    def _square_distance(self, vectors: Tensor) -> Tensor:
        """Return ``xᵀΣ⁻¹x``, summed over the rows. A sum of squares suffers no cancellation."""
        own, shared = self._least_noise(vectors)
        return own.square().sum((-2, -1)) + shared.square().sum((-2, -1))

    def entropy(self) -> Tensor:
        """Return the entropy of a Gaussian with this covariance."""
        diagonal = self._factorised()[1].diagonal(dim1=-2, dim2=-1)
        constant = math.log(2 * math.pi * math.e) / 2
        return (self._scale.log() + constant).sum(-1) + diagonal.log().sum(-1)

    def log_density(self, offset: Tensor) -> Tensor:
        """Return the log-density of a Gaussian with this covariance, ``offset`` from its mean."""
        return (offset.shape[-1] - self._square_distance(offset.unsqueeze(-2))) / 2 - self.entropy()

    def _precision(self) -> tuple[Tensor, Tensor]:
        """Return ``p`` and ``Bᵀ``, where ``Σ⁻¹ = diag(p) − BBᵀ``."""
        rows, root = self._factorised()
        half = torch.linalg.solve_triangular(root, rows, upper=False)
        return self._scale**-2, half / self._scale.unsqueeze(-2)

    def kl(self, shift: Tensor, other: "LowRank") -> Tensor:
        """Return the KL divergence to a Gaussian with another covariance and a shifted mean."""
        diagonal, rows = other._precision()
        trace = (self._scale.square() * (diagonal - rows.square().sum(-2))).sum(-1)
        rest = other._square_distance(torch.cat([self._columns, shift.unsqueeze(-2)], -2))
        return (trace + rest - shift.shape[-1]) / 2 + other.entropy() - self.entropy()

    def fisher_product(self, scale_change: Tensor, factor_change: Tensor) -> tuple[Tensor, Tensor]:
        """Return the Fisher matrix of σ and ``U``, applied to a change of them.

        With ``G = Σ⁻¹ δΣ Σ⁻¹``, the product is ``σ∘diag(G)`` and ``GU``.
        """
        (diagonal, rows), columns, change = self._precision(), self._columns, factor_change.mT
        stretch = 2 * self._scale * scale_change  # δΣ is diag(stretch) + δU Uᵀ + U δUᵀ
        solved, across = self._solve_rows(columns), stretch.unsqueeze(-2)
        of_diagonal = stretch * diagonal * (diagonal - 2 * rows.square().sum(-2))
        coupled = _combined(_rows_times(rows * across, rows), rows)
        of_diagonal = of_diagonal + (coupled * rows).sum(-2)
        of_factor = 2 * (solved * self._solve_rows(change)).sum(-2)
        moved = across * solved + _combined(_rows_times(solved, columns), change)
        moved = moved + _combined(_rows_times(solved, change), columns)
        return self._scale * (of_diagonal + of_factor), self._solve_rows(moved).mT
