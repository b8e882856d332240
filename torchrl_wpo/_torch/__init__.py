"""Plumbing for autograd and ``torch.distributed``."""
