"""The policy as the environment meets it."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from tensordict.nn import (
    ProbabilisticTensorDictModule,
    ProbabilisticTensorDictSequential,
    TensorDictModule,
)
from torch import Tensor, nn

from torchrl_wpo.envs.interface import ActionWriter, ObservationReader
from torchrl_wpo.modules import Normalizer


class Agent(nn.Module):
    """Maps an environment's raw observations to its deterministic action, with torch alone.

    Args:
        observations: flattens the observations.
        actions: scales the action.
        normalize: standardise the observations.
        network: maps them to the distribution's parameters.
        parameters: the names of those.
        distribution: makes the distribution from them, by name.
    """

    def __init__(
        self,
        observations: ObservationReader,
        actions: ActionWriter,
        normalize: bool,
        network: nn.Module,
        parameters: Sequence[str],
        distribution: Callable[..., Any],
    ) -> None:
        super().__init__()
        self.observations, self.actions = observations, actions
        self.normalizer = Normalizer(observations.size) if normalize else nn.Identity()
        self.network = network
        self._names, self._distribution = list(parameters), distribution

    def distribution(self, observation: Tensor) -> Any:
        """The policy, given a flat observation that is not yet normalised."""
        params = self.network(self.normalizer(observation))
        params = (params,) if isinstance(params, Tensor) else params
        return self._distribution(**dict(zip(self._names, params, strict=True)))

    def forward(self, *observations: Tensor) -> Tensor:
        dist = self.distribution(self.observations(*observations))
        if self.actions.discrete:
            return self.actions(dist.logits.argmax(-1))
        action = getattr(dist, "deterministic_sample", None)
        return self.actions(dist.mode if action is None else action)

    def observe(self, observation: Tensor) -> None:
        """Add flat observations to the normaliser's moments."""
        if isinstance(self.normalizer, Normalizer):
            self.normalizer.update(observation)

    @torch.no_grad()
    def approach(self, other: "Agent", share: float) -> None:
        """Move the weights by ``share`` of the way to ``other``'s, and take its statistics."""
        for weight, goal in zip(self.parameters(), other.parameters(), strict=True):
            weight.lerp_(goal, share)
        for buffer, latest in zip(self.buffers(), other.buffers(), strict=True):
            buffer.copy_(latest)

    def actor(self) -> ProbabilisticTensorDictSequential:
        """The same network as the losses take it, over a normalised ``"observation"``."""
        return ProbabilisticTensorDictSequential(
            TensorDictModule(self.network, ["observation"], self._names),
            ProbabilisticTensorDictModule(
                self._names, ["action"], distribution_class=self._distribution, return_log_prob=True
            ),
        )
