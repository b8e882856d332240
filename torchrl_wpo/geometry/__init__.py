"""The equations, as functions of tensors. ``docs/method.md`` sets each beside its formula."""

from torchrl_wpo.geometry.cholesky import cholesky_step, cholesky_update

__all__ = ["cholesky_step", "cholesky_update"]
