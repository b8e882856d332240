"""What a critic's output means, and how it is fitted."""

from torch import Tensor, nn
from torchrl.objectives import distance_loss

from torchrl_wpo._checks import check_choice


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
        """Q, ``[...]``, from the critic's output, ``[..., features]``. WPO follows its gradient."""
        if prediction.shape[-1] != 1:
            raise ValueError(
                f"The critic's output must have shape [*batch, 1], but its last dimension is "
                f"{prediction.shape[-1]}. Other outputs need their own critic_objective."
            )
        return prediction.squeeze(-1)

    def forward(self, prediction: Tensor, target: Tensor) -> Tensor:
        """The loss of each prediction, ``[...]``, against a scalar ``target``, ``[...]``."""
        return distance_loss(self.value(prediction), target, loss_function=self.loss_function)
