"""Heads, distributions, policies and critics, for your own TorchRL pipeline."""

from torchrl_wpo.modules.critics import BatchNormCritic, project_weights
from torchrl_wpo.modules.distributions import (
    GaussianMixture,
    LowRankNormal,
    TanhGaussianMixture,
    TanhLowRankNormal,
    TanhMultivariateNormal,
)
from torchrl_wpo.modules.heads import BetaHead, CholeskyHead, LowRankHead, MixtureHead
from torchrl_wpo.modules.log_linear import FourierFeatures, LogLinearPolicy, OneHotFeatures
from torchrl_wpo.modules.normalizers import Normalizer, RewardScaler

__all__ = [
    "BatchNormCritic",
    "BetaHead",
    "CholeskyHead",
    "FourierFeatures",
    "GaussianMixture",
    "LogLinearPolicy",
    "LowRankHead",
    "LowRankNormal",
    "MixtureHead",
    "Normalizer",
    "OneHotFeatures",
    "RewardScaler",
    "TanhGaussianMixture",
    "TanhLowRankNormal",
    "TanhMultivariateNormal",
    "project_weights",
]
