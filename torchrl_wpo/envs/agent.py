"""The policy as the environment meets it."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from tensordict.nn import (
    ProbabilisticTensorDictModule,
    ProbabilisticTensorDictSequential,
    TensorDictModule,
)
from torch import Tensor, nn
from torchrl.modules import MaskedCategorical

from torchrl_wpo.envs.interface import ActionWriter, ObservationReader
from torchrl_wpo.modules import Normalizer

MASK = "action_mask"


def _masked(make: Callable[..., Any], action_mask: Tensor, **params: Tensor) -> MaskedCategorical:
    return MaskedCategorical(logits=make(**params).logits, mask=action_mask)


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
        spaces = observations.spaces
        self.normalizer: nn.Module = nn.Identity()
        if normalize:
            self.normalizer = Normalizer(observations.size, epsilon=spaces.variance_floor)
        self.network, self._names = network, list(parameters)
        self._masks = [] if spaces.mask is None else [MASK]
        self._distribution = partial(_masked, distribution) if self._masks else distribution

    def inputs(self, observation: Tensor) -> dict[str, Tensor]:
        """What :meth:`actor` reads, from a flat observation that is not yet normalised."""
        masks: Any = dict.fromkeys(self._masks, self.observations.mask(observation))
        return {"observation": self.normalizer(observation), **masks}

    def distribution(self, observation: Tensor) -> Any:
        """The policy, given a flat observation that is not yet normalised."""
        inputs = self.inputs(observation)
        params = self.network(inputs.pop("observation"))
        params = (params,) if isinstance(params, Tensor) else params
        return self._distribution(**dict(zip(self._names, params, strict=True)), **inputs)

    def act(self, observation: Tensor) -> Tensor:
        """The environment's action, given a flat observation that is not yet normalised."""
        dist = self.distribution(observation)
        if self.actions.discrete:
            return self.actions(dist.logits.argmax(-1))
        action = getattr(dist, "deterministic_sample", None)
        return self.actions(dist.mode if action is None else action)

    def forward(self, *observations: Tensor) -> Tensor:
        return self.act(self.observations(*observations))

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
        """The same network as the losses take it, over the keys of :meth:`inputs`."""
        return ProbabilisticTensorDictSequential(
            TensorDictModule(self.network, ["observation"], self._names),
            ProbabilisticTensorDictModule(
                self._names + self._masks,
                ["action"],
                distribution_class=self._distribution,
                return_log_prob=True,
            ),
        )
