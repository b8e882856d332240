"""Compatible function approximation."""

import torch
from torch import Tensor

from torchrl_wpo.geometry.conjugate_gradient import conjugate_gradient

_MAX_ITERATIONS = 1000
_RIDGE_THAT_HIDES_ROUNDING = 1e-8


def _is_rounded(features: Tensor) -> bool:
    """Return whether the features have only float32's digits, and are not exact whole numbers."""
    return bool((features.float() == features).all() and (features.round() != features).any())


def _without_rounding(features: Tensor, sizes: Tensor) -> Tensor:
    """Return ``features``, ``[N, K]``, less the directions within float32's rounding of them.

    Columns that depend on each other are independent once rounded, and a solve in float64 would
    fit that noise with huge weights. ``sizes`` holds the norm against which each was rounded.
    """
    scaled = features / sizes.clamp_min(torch.finfo(sizes.dtype).tiny)
    squares, directions = torch.linalg.eigh(scaled.mT @ scaled)
    noise = directions[:, squares < len(sizes) * (4 * torch.finfo(torch.float32).eps) ** 2]
    return features - (scaled @ noise @ noise.mT) * sizes


def compatible_fit(
    features: Tensor, mix: Tensor, target: Tensor, weight: Tensor, ridge: float
) -> tuple[Tensor, Tensor]:
    """Minimise ``Σ weight · (wᵀx − target)² + ridge·‖w‖²``, where ``x = Σₐ mixₐ φ(s, a)``.

    NPG's ``mix`` is the action's indicator less the policy, which centres the features. Q-NPG's
    is the indicator. The solve is in float64, and never forms the features of every pair.

    Args:
        features: ``φ(s, a)``, ``[N, A, K]``, or ``[N, K]`` if each action has its own weights.
        mix: ``[N, A]``.
        target: ``[N]``.
        weight: ``[N]``, summing to 1.
        ridge: 0 leaves ``w`` at zero for a feature that never occurs.

    Returns:
        ``w``, ``[K]`` or ``[K, A]``, and the weighted mean of the squared residuals.
    """
    features, mix, target, weight = (x.double() for x in (features, mix, target, weight))
    joint = features.ndim == 3
    rounded, sizes = ridge < _RIDGE_THAT_HIDES_ROUNDING and _is_rounded(features), features
    if joint:
        sizes = (mix.abs().unsqueeze(-1) * features.abs()).sum(1) if rounded else sizes
        features, mix = (mix.unsqueeze(-1) * features).sum(1), mix.new_ones(len(mix), 1)
    if rounded:
        features = _without_rounding(features, sizes.norm(dim=0))

    def predict(w: Tensor) -> Tensor:
        return (features @ w.view(-1, mix.shape[1]) * mix).sum(-1)

    def pull(values: Tensor) -> Tensor:
        return (features.mT @ (mix * (weight * values).unsqueeze(-1))).flatten()

    # States' weights span many orders of magnitude. Scaled by the diagonal, rare states are
    # fitted as well as common ones, and a tabular Q-NPG takes one iteration.
    diagonal = (features.square().mT @ (mix.square() * weight.unsqueeze(-1))).flatten() + ridge
    seen = diagonal > diagonal.max() * torch.finfo(diagonal.dtype).eps
    w, _ = conjugate_gradient(
        lambda x: pull(predict(x)),
        pull(target),
        ridge,
        min(4 * len(diagonal), _MAX_ITERATIONS),
        preconditioner=torch.where(seen, 1 / diagonal, 0.0),
        stop_early=True,
    )
    return w if joint else w.view(-1, mix.shape[1]), weight @ (predict(w) - target).square()


def dual_coefficients(gram: Tensor, target: Tensor, weight: Tensor, ridge: float) -> Tensor:
    """Return the ``c`` for which ``w = Σ weight·c·x`` solves the same fit on any features ``x``.

    The system is ``(gram·diag(weight) + ridge·I) c = target``, with ``gram`` holding the inner
    products of the rows' features. It is as large as the batch, however many features there are.
    """
    root = weight.double().sqrt()
    system = (gram * root).mul_(root.unsqueeze(-1))
    system.diagonal().add_(ridge)
    factor = torch.linalg.cholesky_ex(system).L
    solution = torch.cholesky_solve((root * target).unsqueeze(-1), factor).squeeze(-1)
    return torch.where(root > 0, solution / root, 0.0).to(gram.dtype)
