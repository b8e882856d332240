"""Categorical policies, for ``NPGLoss``."""

import torch
from torch import Tensor
from torch.nn.functional import one_hot

from torchrl_wpo.geometry.fisher import categorical_product
from torchrl_wpo.geometry.shapes import Tensors, sum_to
from torchrl_wpo.modules.distributions import with_gumbel_noise
from torchrl_wpo.objectives.families.base import Draw, Family
from torchrl_wpo.objectives.utils import require_shape


class CategoricalFamily(Family):
    """A choice among a few actions. The parameters are the log-probabilities.

    Args:
        logits: ``[*states, ..., choices]``.
        choices: the action that each logit stands for, if not its own index.
        width: the length of a one-hot action, or ``None`` if actions are indices.
    """

    def __init__(self, logits: Tensor, choices: Tensor | None, width: int | None) -> None:
        self._width, self._sparse = width, choices is not None
        self._choices = (
            torch.arange(logits.shape[-1], device=logits.device) if choices is None else choices
        )
        # Masked actions have logits of −∞, which would make 0·∞ in the sums below.
        self.params = (logits.clamp_min(torch.finfo(logits.dtype).min / 4).log_softmax(-1),)
        self._probs = self.frozen[0].exp()

    def indicator(self, action: Tensor) -> Tensor:
        """Which of the logits each action is, as booleans."""
        if self._width is not None:
            action = action.float().argmax(-1)
        elif action.ndim == self._probs.ndim:
            action = action.squeeze(-1)
        require_shape("action", action, self._probs.shape[:-1])
        match = action.unsqueeze(-1) == self._choices
        # A list of choices may be padded with the index of a real action.
        return match & (match.cumsum(-1) == 1) if self._sparse else match

    def draw(self, count: int, antithetic: bool = False) -> Draw:
        """The samples are indicators, as :meth:`indicator` gives them."""
        log_probs = self.frozen[0]
        index = with_gumbel_noise(log_probs, [count]).argmax(-1, keepdim=True)
        chosen = index == torch.arange(log_probs.shape[-1], device=index.device)
        return Draw(chosen, torch.where(chosen, log_probs, 0.0).sum(-1))

    def action(self, latent: Tensor) -> Tensor:
        index = (latent * self._choices).sum(-1)
        return index if self._width is None else one_hot(index, self._width)

    def every_action(self) -> Tensor:
        """``[choices, *states, ...]``."""
        count = self._probs.shape[-1]
        chosen = torch.eye(count, dtype=torch.bool, device=self._probs.device)
        return self.action(chosen.expand(*self._probs.shape, count).movedim(-2, 0))

    def score(self, draw: Draw) -> Tensors:
        return (draw.latent.to(self._probs.dtype) - self._probs,)

    def natural_score(self, draw: Draw) -> Tensors:
        """It is defined up to a constant, as logits are. This one has mean zero under π."""
        return (torch.where(draw.latent, 1 / self._probs, 0.0) - 1,)

    def stored_log_prob(self, action: Tensor, ndim: int) -> Tensor:
        return sum_to(torch.where(self.indicator(action), self.params[0], 0.0), ndim)

    def fisher_product(self, vectors: Tensors) -> Tensors:
        return (categorical_product(self._probs, vectors[0]),)

    def kl(self, params: Tensors) -> Tensor:
        return self._probs * (self.frozen[0] - params[0])

    def entropy(self, draw: Draw | None, ndim: int) -> Tensor:
        log_probs = self.params[0]
        return -sum_to(log_probs.exp() * torch.where(self._probs > 0, log_probs, 0.0), ndim)
