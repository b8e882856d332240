"""Moving the Cholesky factor ``L`` of a covariance ``Σ = LLᵀ``."""

import torch
from torch import Tensor


def lower_half(matrix: Tensor) -> Tensor:
    """Return Φ of a matrix: its lower triangle, with the diagonal halved."""
    return (matrix.tril() + matrix.tril(-1)) / 2


def outer(x: Tensor, y: Tensor) -> Tensor:
    """Return ``xyᵀ``, batched."""
    return x.unsqueeze(-1) * y.unsqueeze(-2)


def whiten(scale_tril: Tensor, x: Tensor, *, transpose: bool = False) -> Tensor:
    """Return ``L⁻¹x`` or ``L⁻ᵀx`` for ``L`` ``[*states, d, d]`` and ``x`` ``[n, *states, d]``."""
    matrix = scale_tril.mT if transpose else scale_tril
    return torch.linalg.solve_triangular(matrix, x.movedim(0, -1), upper=transpose).movedim(-1, 0)


def cholesky_step(scale_tril: Tensor, noise: Tensor, velocity: Tensor) -> Tensor:
    """Return WPO's ``ΔL`` for each sample. Their mean is the step.

    It is the lower-triangular solution of the Sylvester equation ``L ΔLᵀ + ΔL Lᵀ = M + Mᵀ``,
    with ``M = v (Lε)ᵀ``: ``ΔL = L Φ(wεᵀ + εwᵀ)``, where ``w = L⁻¹v``.

    Args:
        scale_tril: ``L``, ``[*states, d, d]``.
        noise: the ``ε`` of the actions ``μ + Lε``, ``[samples, *states, d]``.
        velocity: ``v`` at those actions, ``[samples, *states, d]``.

    Returns:
        ``[samples, *states, d, d]``.
    """
    moment = outer(whiten(scale_tril, velocity), noise)
    return scale_tril @ lower_half(moment + moment.mT)


def cholesky_update(scale_tril: Tensor, step: Tensor, step_size: float) -> Tensor:
    """Return ``L + ηΔL``, with η halved, for each matrix apart, until the diagonal is positive.

    The covariance changes by ``ηΔΣ`` to first order only. A matrix for which 32 halvings are
    not enough, or whose step is not finite, comes back unchanged.

    Args:
        scale_tril: ``L``, ``[..., d, d]``.
        step: ``ΔL``, of the same shape.
        step_size: the first η to try.
    """
    sizes = step_size * 0.5 ** torch.arange(33, dtype=step.dtype, device=step.device)
    diagonal, slope = (x.diagonal(dim1=-2, dim2=-1).unsqueeze(-1) for x in (scale_tril, step))
    positive = (diagonal + sizes * slope > 0).all(-2)
    size = (sizes * positive).amax(-1)[..., None, None]
    updated = scale_tril + size * step
    return torch.where(updated.isfinite().all((-2, -1), keepdim=True), updated, scale_tril)
