"""Critics: one that is batch-normalised, and the wrappers for clipped and discrete actions."""

import re
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from torchrl_wpo._checks import check_count
from torchrl_wpo.modules.networks import Mlp, Relu, one_hots


class BatchNormCritic(Mlp):
    """A perceptron over its joined inputs, with batch normalisation before each ReLU.

    ``WPOLoss`` gives it the current and the next pairs as one batch. XQC (Palenicek et al.) also
    applies :func:`project_weights` after each step.

    Args:
        in_features: the sizes of the observation and the action, added.
        out_features: 1, or the bins of a ``CategoricalObjective``.
        hidden: the widths of the hidden layers.

    Examples:
        >>> critic = BatchNormCritic(3 + 2, 51)
        >>> critic(torch.randn(8, 3), torch.randn(8, 2)).shape
        torch.Size([8, 51])
    """

    def __init__(
        self, in_features: int, out_features: int = 1, *, hidden: Sequence[int] = (256, 256)
    ) -> None:
        check_count(in_features=in_features, out_features=out_features)
        super().__init__([in_features, *hidden, out_features], Relu, "batch")

    def forward(self, *inputs: Tensor) -> Tensor:
        output = super().forward(*(x.reshape(-1, x.shape[-1]) for x in inputs))
        return output.reshape(*inputs[0].shape[:-1], -1)


class ClipsAction(nn.Module):
    """Gives a critic of (features, action) the action within ``[-1, 1]``, as the task got it."""

    def __init__(self, critic: nn.Module) -> None:
        super().__init__()
        self.critic = critic

    def forward(self, features: Tensor, action: Tensor) -> Tensor:
        return self.critic(features, action.clamp(-1, 1))


class ReadsChoices(nn.Module):
    """Gives a critic of (features, action) any vector of the action, then its choices' one-hots."""

    def __init__(self, critic: nn.Module, classes: Sequence[int]) -> None:
        super().__init__()
        self.critic, self._classes = critic, tuple(classes)

    def forward(self, features: Tensor, *action: Tensor) -> Tensor:
        *vector, indices = action
        indices = indices.reshape(*features.shape[:-1], len(self._classes))
        choices = one_hots(indices, self._classes).to(features.dtype)
        return self.critic(features, torch.cat([*vector, choices], -1))


class EveryChoice(nn.Module):
    """Splits the output of a critic of the features alone into one row for each class."""

    def __init__(self, critic: nn.Module, classes: int) -> None:
        super().__init__()
        self.critic, self._classes = critic, classes

    def forward(self, features: Tensor) -> Tensor:
        return self.critic(features).unflatten(-1, (self._classes, -1))


@torch.no_grad()
def project_weights(critics: nn.Module) -> None:
    """Give unit norm to the weights of each unit that a :class:`BatchNormCritic` normalises.

    Q does not depend on that norm, but the norm grows, and so lowers the effective learning rate.

    Args:
        critics: a loss's ``qvalue_network_params``, or a module that holds such critics.
    """
    weights, buffers = dict(critics.named_parameters()), dict(critics.named_buffers())
    chosen = []
    for name, weight in weights.items():  # a loss keeps only names and shapes, and no modules
        if layer := re.fullmatch(r"((?:.*\.)?hidden\.)(\d+)\.weight", name):
            # Only a batch normalisation of each unit keeps such a variance. LayerNorm keeps none.
            variance = buffers.get(f"{layer[1]}{int(layer[2]) + 1}.running_var")
            unbiased = f"{layer[1]}{layer[2]}.bias" not in weights
            if unbiased and variance is not None and variance.shape == weight.shape[:-1]:
                chosen.append(weight)
    if not chosen:
        raise ValueError(f"This {type(critics).__name__} holds no weights of a BatchNormCritic.")
    for weight in chosen:
        F.normalize(weight, dim=-1, out=weight)
