"""What a critic's output means, and how it is fitted."""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torchrl.objectives import distance_loss

from torchrl_wpo._checks import check_choice, check_count
from torchrl_wpo.modules.normalizers import RewardScaler

_LABEL_WIDTH = 0.75  # in bins: narrower, and the label's mean would stray from the target
_REACH = 1.25  # a better policy takes Q past the returns seen so far
LONGEST_HORIZON = 1000


class CriticObjective(nn.Module):
    """Regression of a scalar Q. For another kind of critic, override both methods.

    Args:
        loss_function: ``"l1"``, ``"l2"`` or ``"smooth_l1"``.
    """

    def __init__(self, loss_function: str = "smooth_l1") -> None:
        super().__init__()
        check_choice("loss_function", loss_function, "l1", "l2", "smooth_l1")
        self.loss_function = loss_function

    def value(self, prediction: Tensor) -> Tensor:
        """Return Q, ``[...]``, from a critic's output, ``[..., features]``. WPO climbs it."""
        if prediction.shape[-1] != 1:
            raise ValueError(
                f"The critic's output must have shape [*batch, 1], but its last dimension is "
                f"{prediction.shape[-1]}. Other outputs need their own critic_objective."
            )
        return prediction.squeeze(-1)

    def forward(self, prediction: Tensor, target: Tensor) -> Tensor:
        """Return the loss of each prediction, ``[...]``, against a scalar ``target``, ``[...]``."""
        return distance_loss(self.value(prediction), target, loss_function=self.loss_function)


class CategoricalObjective(CriticObjective):
    """Classification of Q among evenly spaced values (HL-Gauss; Imani and White, 2018).

    The critic gives one logit for each value, and Q is their mean under the softmax. The label is
    a Gaussian about the scalar target, so the loss's gradient is bounded whatever the error.

    Args:
        support: the least and greatest value, or a :class:`~torchrl_wpo.modules.RewardScaler`
            that you update. The values then span 1.25 times its scale on either side of 0, which
            fits the critic as scaled rewards would, and leaves Q and α in the rewards' own units.
            Unless the scaler has a ``min_scale``, the loss adds room for its entropy bonus.
            A target beyond the support counts as its end.
        bins: the number of logits.

    Examples:
        >>> objective = CategoricalObjective((0, 4), bins=5)
        >>> objective.value(torch.tensor([0.0, 0.0, 0.5, 0.0, 0.5]).log())
        tensor(3.)
    """

    bonus: Tensor | None

    def __init__(self, support: tuple[float, float] | RewardScaler, bins: int = 51) -> None:
        super().__init__()
        check_count(bins=bins)
        if bins < 2:
            raise ValueError(f"bins must be 2 or more, got {bins}.")
        self.bins = bins
        self.scaler = support if isinstance(support, RewardScaler) else None
        self.low, self.high = (-_REACH, _REACH) if isinstance(support, RewardScaler) else support
        if not -math.inf < self.low < self.high < math.inf:
            raise ValueError(f"support must be a finite (low, high), low first: got {support}.")
        # The temperature, and the largest size of the entropy so far.
        follows = self.scaler is not None and not self.scaler.has_min_scale
        self.register_buffer("bonus", torch.zeros(2) if follows else None)
        self.register_load_state_dict_pre_hook(_keep_stored_range)

    def make_room(self, alpha: Tensor, entropy: Tensor) -> None:
        """Widen the range by the discounted sum of the entropy bonus, which Q includes.

        The room follows α as it falls too, since a range that stayed wide would be too coarse.

        Args:
            alpha: each temperature.
            entropy: the mean entropy that each one multiplies.
        """
        if self.bonus is not None:
            size = ((alpha * entropy.abs()).sum() / alpha.sum()).nan_to_num(0.0, 0.0)
            self.bonus.copy_(torch.stack([alpha.sum(), size.maximum(self.bonus[1])]))

    def _values(self, prediction: Tensor) -> Tensor:
        if prediction.shape[-1] != self.bins:
            raise ValueError(
                f"The critic must give {self.bins} logits, one for each bin, but its last "
                f"dimension is {prediction.shape[-1]}."
            )
        values = torch.linspace(
            self.low, self.high, self.bins, dtype=prediction.dtype, device=prediction.device
        )
        if self.scaler is None:
            return values
        if self.bonus is None:
            return values * self.scaler.scale
        horizon = 1 / max(1 - self.scaler.gamma, 1 / LONGEST_HORIZON)
        return values * (self.scaler.scale + horizon * self.bonus.prod())

    def value(self, prediction: Tensor) -> Tensor:
        return (prediction.softmax(-1) * self._values(prediction)).sum(-1)

    def forward(self, prediction: Tensor, target: Tensor) -> Tensor:
        values = self._values(prediction)
        gap = values[1] - values[0]
        distance = (values - target.clamp(values[0], values[-1]).unsqueeze(-1)) / gap
        return -(label_logits(distance).softmax(-1) * prediction.log_softmax(-1)).sum(-1)


def label_logits(distance: Tensor, width: float = 0) -> Tensor:
    """A Gaussian of the distance in bins. Without a floor, the tails would fall for ever."""
    return (-0.5 * (distance / max(width, _LABEL_WIDTH)).square()).clamp_min(-15)


def _keep_stored_range(objective: Any, state: dict[str, Any], prefix: str, *_: Any) -> None:
    """Keep the values that a stored critic's bins had, with room for the bonus or without it."""
    if objective.scaler is not None and f"{prefix}scaler.scale" in state:
        if f"{prefix}bonus" not in state:
            objective.bonus = None
        elif objective.bonus is None:
            objective.bonus = objective.scaler.scale.new_zeros(2)
