"""Heads, distributions and policies for use with any TorchRL loss."""

from torchrl_wpo.modules.distributions import (
    GaussianMixture,
    TanhGaussianMixture,
    TanhMultivariateNormal,
)
from torchrl_wpo.modules.heads import CholeskyHead, MixtureHead

__all__ = [
    "CholeskyHead",
    "GaussianMixture",
    "MixtureHead",
    "TanhGaussianMixture",
    "TanhMultivariateNormal",
]
