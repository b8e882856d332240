"""A one-state problem with a known Q, which the picture examples share."""

from collections.abc import Callable
from typing import Any

import torch
from tensordict import TensorDict
from tensordict.nn import TensorDictModule
from torch import Tensor, nn
from torchrl.modules import ProbabilisticActor, ValueOperator

from torchrl_wpo import WPOLoss


class Parameters(nn.Module):
    """A "network" whose weights are the distribution's parameters themselves."""

    def __init__(self, *values: Any) -> None:
        super().__init__()
        self.values = nn.ParameterList(torch.tensor(value) for value in values)

    def forward(self, observation: Tensor) -> tuple[Tensor, ...]:
        return tuple(value.expand(len(observation), *value.shape) for value in self.values)


class KnownQ(nn.Module):
    def __init__(self, q: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.q = q
        self.offset = nn.Parameter(torch.zeros(()))

    def forward(self, action: Tensor) -> Tensor:
        return self.q(action).reshape(-1, 1) + self.offset


class Bandit:
    """A policy of class ``kind`` that starts from ``start``, under ``WPOLoss(**options)``."""

    def __init__(
        self, q: Callable[[Tensor], Tensor], kind: type, start: dict[str, Any], **options: Any
    ) -> None:
        network = Parameters(*start.values())
        self.params = list(network.values)
        actor = ProbabilisticActor(
            TensorDictModule(network, ["observation"], list(start)),
            in_keys=list(start),
            distribution_class=kind,
        )
        critic = ValueOperator(KnownQ(q), ["action"])
        self.loss = WPOLoss(actor, [critic], num_qvalue_nets=1, entropy_bonus=False, **options)

    def step(self, copies: int = 1) -> list[Tensor]:
        """WPO's step for each parameter, averaged over ``copies`` of the state."""
        batch = TensorDict(observation=torch.zeros(copies, 1), batch_size=[copies])
        value, _ = self.loss.actor_loss(batch)
        return [-gradient for gradient in torch.autograd.grad(value, self.params)]
