"""Environments, and the translation between their spaces and the policy's tensors."""

from torchrl_wpo.envs.finite_mdp import FiniteMDPEnv

__all__ = ["FiniteMDPEnv"]
