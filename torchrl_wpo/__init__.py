"""Wasserstein Policy Optimization and natural policy gradients for TorchRL."""

from torchrl_wpo.objectives import NPGLoss, WPOLoss

__version__ = "0.3.0"
__all__ = ["NPGLoss", "WPOLoss"]
