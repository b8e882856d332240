"""Heads, distributions and policies for use with any TorchRL loss."""

from torchrl_wpo.modules.distributions import (
    GaussianMixture,
    TanhGaussianMixture,
    TanhMultivariateNormal,
)
from torchrl_wpo.modules.heads import CholeskyHead, MixtureHead
from torchrl_wpo.modules.log_linear import FourierFeatures, LogLinearPolicy, OneHotFeatures

__all__ = [
    "CholeskyHead",
    "FourierFeatures",
    "GaussianMixture",
    "LogLinearPolicy",
    "MixtureHead",
    "OneHotFeatures",
    "TanhGaussianMixture",
    "TanhMultivariateNormal",
]
