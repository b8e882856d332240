"""Environments, and the translation between their spaces and the policy's tensors."""
