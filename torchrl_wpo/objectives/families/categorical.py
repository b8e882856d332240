"""Categorical policies, for ``NPGLoss``."""

from typing import Any

import torch
from torch import Tensor

from torchrl_wpo.geometry.fisher import categorical_product
from torchrl_wpo.geometry.shapes import Tensors, sum_to
from torchrl_wpo.objectives.families.base import Draw, Family


class CategoricalFamily(Family):
    """Indices, one-hot or masked. The parameters are the log-probabilities."""

    def __init__(self, dist: Any) -> None:
        self._dist = dist
        # Masked actions have logits of −∞, which would make 0·∞ in the sums below.
        self.params = (
            dist.logits.clamp_min(torch.finfo(dist.logits.dtype).min / 4).log_softmax(-1),
        )
        self._probs = self.frozen[0].exp()

    def stored_log_prob(self, action: Tensor, ndim: int) -> Tensor:
        return sum_to(self._dist.log_prob(action), ndim)

    def fisher_product(self, vectors: Tensors) -> Tensors:
        return (categorical_product(self._probs, vectors[0]),)

    def kl(self, params: Tensors) -> Tensor:
        return self._probs * (self.frozen[0] - params[0])

    def entropy(self, draw: Draw | None, ndim: int) -> Tensor:
        log_probs = self.params[0]
        return -sum_to(log_probs.exp() * torch.where(self._probs > 0, log_probs, 0.0), ndim)
