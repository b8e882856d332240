"""Matrix-free solves of positive semi-definite systems."""

from collections.abc import Callable

import torch
from torch import Tensor

from torchrl_wpo.geometry.shapes import peak


def conjugate_gradient(
    product: Callable[[Tensor], Tensor],
    target: Tensor,
    damping: float,
    iterations: int,
    *,
    preconditioner: Tensor | None = None,
    stop_early: bool = False,
) -> tuple[Tensor, Tensor]:
    """Approach the solution of ``(A + damping·I) x = target`` from zero, by conjugate gradients.

    It returns ``x``, and ``A x``, which costs no further product. Its memory is linear in ``x``.

    Args:
        product: ``x ↦ A x``, for a positive semi-definite ``A``.
        target: a vector.
        damping: added to the diagonal.
        iterations: the number of products.
        preconditioner: the inverse of that diagonal, if it is known.
        stop_early: leave the loop once converged, which syncs the host. Otherwise the
            remaining iterations run and change nothing.
    """
    # At unit scale the squared norms stay finite, however large or small the target is.
    scale = peak(target)
    residual = target / scale
    solution = mapped = torch.zeros_like(target)
    direction = residual if preconditioner is None else preconditioner * residual
    error = residual @ direction
    # Below rounding error, a singular system would send the iterates along its null space.
    floor = error * (32 * torch.finfo(target.dtype).eps) ** 2
    for _ in range(iterations):
        undamped = product(direction)
        image = undamped + damping * direction
        curvature = direction @ image
        active = (error > floor) & (curvature > 0)
        if stop_early and not active:
            break
        size = torch.where(active, error / curvature, 0.0)
        solution = solution + size * direction
        mapped = mapped + size * undamped
        residual = residual - size * image
        search = residual if preconditioner is None else preconditioner * residual
        previous, error = error, residual @ search
        direction = search + torch.where(active, error / previous, 0.0) * direction
    return solution * scale, mapped * scale
