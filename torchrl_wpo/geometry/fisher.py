"""Products and solves with Fisher matrices, and the size of a step under one."""

from collections.abc import Sequence

import torch
from torch import Tensor

from torchrl_wpo.geometry.shapes import Tensors, align, peak


def size_to_kl(direction: Tensor, product: Tensor, max_kl: float) -> Tensor:
    """Scale ``x`` so that ``½ xᵀF x = max_kl``, given ``x`` and ``F x``. Zero stays zero."""
    scale = peak(direction)
    unit = direction / scale
    return unit * length_for_kl(unit @ (product / scale), max_kl)


def length_for_kl(curvature: Tensor, max_kl: float) -> Tensor:
    """Return the multiple of ``x`` that has that KL, given ``xᵀF x``, or 0 if that is 0."""
    return torch.where(curvature > 0, (2 * max_kl / curvature).sqrt(), 0.0)


def kronecker_inverses(factors: Sequence[Tensor], damping: float) -> list[Tensor]:
    """Return the inverses of one factor or two, among which ``damping`` is shared by their sizes.

    With sizes ``x`` and ``d``, the means of their diagonals, the first gets ``√(damping·x/d)`` and
    the second ``√(damping·d/x)``. So the damping is absolute, as a layer with tiny scores needs.
    """
    sizes = torch.stack([x.diagonal().mean() for x in factors]).double().clamp_min(1e-12)
    ridges = sizes * (damping / sizes.prod()) ** (1 / len(factors))
    inverses = []
    for factor, size, ridge in zip(factors, sizes, ridges, strict=True):
        damped = factor.to(torch.float64, copy=True)
        # A factor may be singular, and rounding may then make it indefinite.
        damped.diagonal().add_(ridge + len(factor) * torch.finfo(factor.dtype).eps * size)
        inverses.append(torch.linalg.inv_ex(damped).inverse.to(factor.dtype))
    return inverses


def sampled_solve(scores: Tensor, vectors: Tensor, damping: float) -> Tensor:
    """Return ``(F + damping·I)⁻¹ x``, where ``F`` is the mean outer product of ``scores``.

    The solve is in float64: a narrow policy's scores are large enough for float32 to round
    the damping away, and ``F`` alone is singular when parameters are redundant, as logits are.

    Args:
        scores: ``[fisher_samples, *states, P]``.
        vectors: ``[samples, *states, P]``.
        damping: added to the diagonal.
    """
    columns = scores.double().movedim(0, -1)
    identity = torch.eye(scores.shape[-1], dtype=columns.dtype, device=columns.device)
    fisher = columns @ columns.mT / scores.shape[0] + damping * identity
    factor = torch.linalg.cholesky_ex(fisher).L  # the plain cholesky syncs the host
    half = torch.linalg.solve_triangular(factor, vectors.double().movedim(0, -1), upper=False)
    solution = torch.linalg.solve_triangular(factor.mT, half, upper=True)
    return solution.movedim(-1, 0).to(vectors.dtype)


def sampled_product(scores: Tensor, vector: Tensor) -> Tensor:
    """Return ``F x``, ``[*states, P]``, where ``F`` is the mean outer product of ``scores``."""
    return (scores * (scores * vector).sum(-1, keepdim=True)).mean(0)


def categorical_product(probs: Tensor, vector: Tensor) -> Tensor:
    """Return ``(diag p − ppᵀ) x``: the Fisher matrix of logits, applied to ``x``."""
    return probs * (vector - (probs * vector).sum(-1, keepdim=True))


def _beta_matrix(params: Tensors) -> Tensors:
    """Return the entries of Beta(α, β)'s Fisher matrix, ``[[first, −joint], [−joint, second]]``.

    They are in float64, as the determinant cancels at large α and β.
    """
    alpha, beta = (p.double() for p in params)
    joint = torch.polygamma(1, alpha + beta)
    return torch.polygamma(1, alpha) - joint, torch.polygamma(1, beta) - joint, joint


def beta_product(params: Tensors, vectors: Tensors) -> Tensors:
    """Return ``F x`` for Beta(α, β)."""
    (first, second, joint), (x, y) = _beta_matrix(params), vectors
    return (first * x - joint * y).to(x.dtype), (second * y - joint * x).to(y.dtype)


def beta_solve(params: Tensors, vectors: Tensors) -> Tensors:
    """Return ``F⁻¹ x`` for Beta(α, β)."""
    (first, second, joint), (x, y) = _beta_matrix(params), vectors
    determinant = first * second - joint**2
    return (
        ((second * x + joint * y) / determinant).to(x.dtype),
        ((first * y + joint * x) / determinant).to(y.dtype),
    )


def mixture_block_solve(params: Tensors, vectors: Tensors, damping: float) -> Tensors:
    """Return ``F⁻¹ x`` under a Gaussian mixture's Fisher matrix of the pair (component, action).

    That matrix is each component's own, times its weight, so the solve is elementwise. It is
    close to the mixture's when the components are far apart. ``damping`` joins the weights.

    Args:
        params: logits ``[*states, K]``, then means and scales ``[*states, K, ...]``.
        vectors: the same shapes, after a leading dimension of samples.
        damping: keeps the step of a component with almost no weight finite.
    """
    logits, _, scale = params
    weight = logits.softmax(-1) + damping
    logit_step = vectors[0] / weight
    variance = scale.square() / align(weight, scale)
    return (
        logit_step - logit_step.mean(-1, keepdim=True),
        variance * vectors[1],
        variance * vectors[2] / 2,
    )
