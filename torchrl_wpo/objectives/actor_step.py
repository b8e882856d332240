"""The step over the actor's weights, which both losses take."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from tensordict import TensorDictBase
from torch import Tensor

from torchrl_wpo.geometry.shapes import Tensors
from torchrl_wpo.geometry.weight_space import WeightSpace, size_to_kl
from torchrl_wpo.objectives.actor_weights import ActorWeights
from torchrl_wpo.objectives.policy import Policy

Metric = Callable[[Policy, Tensors], Tensors]
"""Applies each state's metric to tensors that are shaped like the policy's parameters φ."""


@dataclass
class ActorStep:
    """Solves ``(JᵀMJ + damping·I) Δθ = Jᵀg``, where ``J = ∂φ/∂θ`` and ``M`` is the metric."""

    actor: ActorWeights
    metric: Metric
    damping: float
    iterations: int
    max_kl: float | None = None
    fraction: float = 1.0

    def _space(self, batch: TensorDictBase, policy: Policy, shares: Tensor) -> WeightSpace:
        return self.actor.space(batch, partial(self.metric, policy), shares)

    def solve(
        self, batch: TensorDictBase, policy: Policy, shares: Tensor, gradient: Tensors
    ) -> Tensor:
        space = whole = self._space(batch, policy, shares)
        if self.fraction < 1 and batch.ndim:
            count = math.ceil(self.fraction * len(batch))
            rows = torch.randperm(len(batch), device=shares.device)[:count]
            batch, shares = batch[rows], shares[rows]
            shares = shares / shares.sum().clamp_min(torch.finfo(shares.dtype).tiny)
            space = self._space(batch, self.actor.policy(batch.copy()), shares)
        step = space.solve(whole.pull(gradient), self.damping, self.iterations)
        return step if self.max_kl is None else size_to_kl(step, space.curvature, self.max_kl)

    def sized(self, batch: TensorDictBase, policy: Policy, shares: Tensor, step: Tensor) -> Tensor:
        if self.max_kl is None:
            return step
        return size_to_kl(step, self._space(batch, policy, shares).curvature, self.max_kl)
