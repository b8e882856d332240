"""Metrics that show whether a policy uses its covariance."""

from typing import Any

import torch
from torch import Tensor


def _covariance(distribution: Any) -> Tensor | None:
    """That of the Gaussian under any squash, unless it is diagonal by construction."""
    distribution = getattr(distribution, "vector", distribution)
    distribution = getattr(distribution, "base_dist", distribution)
    return getattr(distribution, "covariance_matrix", None)


def covariance_metrics(distribution: Any) -> dict[str, Tensor]:
    """Means over the states, or nothing if the policy has no covariance between actions.

    ``policy_correlation`` is the largest size of a correlation between two actions.
    ``policy_condition`` is the scale in the widest direction over that in the narrowest.
    """
    if (covariance := _covariance(distribution)) is None:
        return {}
    covariance = covariance.double().cpu()
    scale = covariance.diagonal(dim1=-2, dim2=-1).sqrt()
    correlation = (covariance / scale.unsqueeze(-1) / scale.unsqueeze(-2)).tril(-1)
    spectrum = torch.linalg.eigvalsh(covariance)
    return {
        "policy_correlation": correlation.abs().amax((-2, -1)).mean(),
        "policy_condition": (spectrum[..., -1] / spectrum[..., 0]).sqrt().mean(),
    }
