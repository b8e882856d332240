"""Environments, and the translation between their spaces and the policy's tensors."""

from torchrl_wpo.envs.tabular import FiniteMDPEnv

__all__ = ["FiniteMDPEnv"]
