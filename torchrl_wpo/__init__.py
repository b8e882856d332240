"""Wasserstein Policy Optimization and natural policy gradients for TorchRL."""

from torchrl_wpo.objectives import WPOLoss

__version__ = "0.1.0"
__all__ = ["WPOLoss"]
