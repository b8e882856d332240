"""The targets of ``conf/torchrl/loss``. Like TorchRL's own, they also take ``gamma``."""

from typing import Any

from torchrl_wpo.objectives import NPGLoss, WPOLoss


def make_wpo_loss(gamma: float | None = None, **keywords: Any) -> WPOLoss:
    return _discounted(WPOLoss(**keywords), gamma)


def make_npg_loss(gamma: float | None = None, **keywords: Any) -> NPGLoss:
    return _discounted(NPGLoss(**keywords), gamma)


def _discounted(loss: Any, gamma: float | None) -> Any:
    if gamma is not None:
        loss.make_value_estimator(gamma=gamma)
    return loss
