"""Categorical policies, for ``NPGLoss``."""

from typing import Any

import tensordict.nn
import torch
from torch import Tensor
from torch import distributions as D
from torch.nn.functional import one_hot
from torchrl.modules import MaskedOneHotCategorical, OneHotCategorical

from torchrl_wpo.geometry.fisher import categorical_product
from torchrl_wpo.geometry.shapes import Tensors, sum_to
from torchrl_wpo.objectives.families.base import Draw, Family
from torchrl_wpo.objectives.utils import require_shape

_ONE_HOT = (
    OneHotCategorical,
    MaskedOneHotCategorical,
    D.OneHotCategorical,
    tensordict.nn.OneHotCategorical,
)


class CategoricalFamily(Family):
    """Indices, one-hot or masked. The parameters are the log-probabilities."""

    def __init__(self, dist: Any) -> None:
        self._one_hot = isinstance(dist, _ONE_HOT)
        # A mask given as indices leaves logits for those actions alone.
        sparse = getattr(dist, "_sparse_mask", False)
        self._choices = (
            dist._mask if sparse else torch.arange(dist.logits.shape[-1], device=dist.logits.device)
        )
        self._count = getattr(dist, "num_samples", dist.logits.shape[-1])
        # Masked actions have logits of −∞, which would make 0·∞ in the sums below.
        self.params = (
            dist.logits.clamp_min(torch.finfo(dist.logits.dtype).min / 4).log_softmax(-1),
        )
        self._probs = self.frozen[0].exp()

    def indicator(self, action: Tensor) -> Tensor:
        """Which of the logits each action is, as booleans."""
        if self._one_hot:
            action = action.long().argmax(-1)
        elif action.ndim == self._probs.ndim:
            action = action.squeeze(-1)
        require_shape("action", action, self._probs.shape[:-1])
        return action.unsqueeze(-1) == self._choices

    def draw(self, count: int, antithetic: bool = False) -> Draw:
        """The samples are indicators, as :meth:`indicator` gives them."""
        log_probs = self.frozen[0]
        # The Gumbel-max trick: torch.multinomial checks its input on the host.
        uniform = torch.rand_like(log_probs.expand(count, *log_probs.shape))
        index = (log_probs - (-uniform.log()).log()).argmax(-1, keepdim=True)
        chosen = index == torch.arange(log_probs.shape[-1], device=index.device)
        return Draw(chosen, torch.where(chosen, log_probs, 0.0).sum(-1))

    def action(self, latent: Tensor) -> Tensor:
        index = (latent * self._choices).sum(-1)
        return one_hot(index, self._count) if self._one_hot else index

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
