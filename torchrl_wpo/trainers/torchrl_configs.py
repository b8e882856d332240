"""The targets of ``conf/torchrl/loss``, which take the keys of TorchRL's own configs of a loss."""

from typing import Any

from torchrl_wpo._checks import check_choice
from torchrl_wpo.objectives import NPGLoss, WPOLoss

_OF_THE_KL_PENALTY = ("dtarg", "beta", "increment", "decrement", "samples_mc_kl")


def make_wpo_loss(gamma: float | None = None, discrete: bool = False, **keywords: Any) -> WPOLoss:
    """``discrete`` chooses between TorchRL's two classes, and ``WPOLoss`` stands in for both."""
    if discrete:
        keywords.pop("value_network", None)
    return _discounted(WPOLoss(**keywords), gamma)


def make_npg_loss(gamma: float | None = None, loss_type: str = "clip", **keywords: Any) -> NPGLoss:
    """``loss_type`` says how PPO limits a step. ``NPGLoss`` does so by its own means."""
    check_choice("loss_type", loss_type, "clip", "kl", "ppo")
    kept = {name: value for name, value in keywords.items() if name not in _OF_THE_KL_PENALTY}
    return _discounted(NPGLoss(**kept), gamma)


def _discounted(loss: Any, gamma: float | None) -> Any:
    if gamma is not None:
        loss.make_value_estimator(gamma=gamma)
    return loss
