"""The policy as the environment meets it."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from tensordict.nn import (
    ProbabilisticTensorDictModule,
    ProbabilisticTensorDictSequential,
    TensorDictModule,
)
from torch import Tensor, nn
from torch import distributions as D
from torchrl.modules import MaskedCategorical

from torchrl_wpo.agent.observations import ObservationReader
from torchrl_wpo.agent.view import View
from torchrl_wpo.envs.actions import ActionWriter
from torchrl_wpo.modules.distributions import FORBIDDEN, Hybrid, likeliest
from torchrl_wpo.modules.encoders import Encoder
from torchrl_wpo.modules.heads import ChoicesHead

MASK = "action_mask"
MEMORY = "memory"
"""The key of what the actor remembered before a step."""
RESTART = "is_init"
"""The key that marks the steps of a sequence at which memory starts from its stored value."""


VECTOR, CHOICES = "action_vector", "action_choices"
"""The keys under which our losses meet the two parts of a hybrid action."""
CHOICE_LOGITS = "choice_logits"


def _masked(make: Callable[..., Any], action_mask: Tensor, **params: Tensor) -> MaskedCategorical:
    return MaskedCategorical(logits=make(**params).logits, mask=action_mask)


def several_choices(choice_logits: Tensor, action_mask: Tensor | None = None) -> Any:
    """Independent choices, from padded logits and a mask of their shape."""
    if action_mask is not None:
        choice_logits = choice_logits.masked_fill(~action_mask, FORBIDDEN)
    choices = D.Categorical(logits=choice_logits, validate_args=False)
    return D.Independent(choices, 1, validate_args=False)


def _hybrid(make: Callable[..., Any], choice_logits: Tensor, **params: Tensor) -> Hybrid:
    choices = several_choices(choice_logits, params.pop(MASK, None))
    return Hybrid(make(**params), choices)


class Agent(View):
    """Maps an environment's raw observations to its deterministic action, with torch alone.

    Args:
        observations: flattens the observations.
        actions: scales the action.
        normalize: standardise the observations.
        network: maps features to the distribution's parameters.
        parameters: the names of those.
        distribution: makes the distribution from them, by name. For a hybrid action it makes only
            the vector's, and the last parameter is the logits of the choices.
        encoder: makes the features. With ``None``, they are the standardised vector.

    Attributes:
        privileged: the critic's view, if it is not the actor's.
        memory_size: the length of the vector that it remembers from step to step. It may be 0.
        action_keys: the keys under which our losses meet the action.
    """

    def __init__(
        self,
        observations: ObservationReader,
        actions: ActionWriter,
        normalize: bool,
        network: nn.Module,
        parameters: Sequence[str],
        distribution: Callable[..., Any],
        encoder: Encoder | None = None,
    ) -> None:
        super().__init__(observations, normalize)
        spaces = observations.spaces
        self.actions, self.network, self._names = actions, network, list(parameters)
        self.encoder = encoder and encoder.eval()
        self.memory_size = encoder.memory_size if encoder else 0
        self.privileged: View | None = None
        if spaces.is_asymmetric:
            own = ObservationReader(spaces, critic=True)
            self.privileged = View(own, normalize, "critic_observation")
        self._masks = [] if spaces.mask is None else [MASK]
        self._own_distribution = self._distribution = distribution
        self.action_keys = ["action"]
        if actions.kind == "hybrid":
            self._distribution, self.action_keys = partial(_hybrid, distribution), [VECTOR, CHOICES]
        elif self._masks and actions.discrete:
            self._distribution = partial(_masked, distribution)
        self._layout = None if actions.discrete or not self._masks else ChoicesHead(actions.classes)

    def _mask(self, flat: Tensor) -> dict[str, Any]:
        """The mask by its key, shaped like the logits, if there is one."""
        mask = self.observations.mask(flat)
        if mask is not None and self._layout is not None:
            mask = self._layout.padded(mask)
        return dict.fromkeys(self._masks, mask)

    @property
    def critic_view(self) -> View:
        return self.privileged or self

    @property
    def views(self) -> list[View]:
        return [self, self.privileged] if self.privileged else [self]

    def inputs(self, rows: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """What the actor and the critic read, from rows that are not yet standardised."""
        inputs = self._mask(rows["observation"])
        if len(self.action_keys) > 1 and "action" in rows:
            parts = Hybrid.split(rows["action"], len(self.actions.classes))
            inputs |= zip(self.action_keys, parts, strict=True)
        for view in self.views:
            inputs |= view.standardized(rows)
        return inputs

    def think(
        self, flat: Tensor, images: Sequence[Tensor] = (), memory: Tensor | None = None
    ) -> tuple[Any, Tensor | None]:
        """The policy and the new memory, from a vector and images that are not yet standardised.

        ``memory`` is ``None`` at the start of an episode.
        """
        features, *images = self.standardize(flat, images)
        if self.encoder is not None:
            features, memory = self.encoder.step(self.encoder.embed(features, *images), memory)
        params = self.network(features)
        params = (params,) if isinstance(params, Tensor) else params
        named = dict(zip(self._names, params, strict=True))
        return self._distribution(**named, **self._mask(flat)), memory

    def distribution(self, flat: Tensor) -> Any:
        """The policy of an agent that has no images and no memory."""
        return self.think(flat)[0]

    def likeliest(self, distribution: Any) -> Tensor:
        """The deterministic action, in the environment's units."""
        if self.actions.discrete:  # a custom distribution need only have logits
            return self.actions(distribution.logits.argmax(-1))
        return self.actions(likeliest(distribution))

    def act(
        self, arrays: Sequence[Tensor], memory: Tensor | None = None
    ) -> tuple[Tensor, Tensor | None]:
        """The deterministic action and the new memory, from the actor's raw arrays."""
        read = self.observations
        distribution, memory = self.think(read(*arrays), read.images(*arrays), memory)
        return self.likeliest(distribution), memory

    def forward(self, *observations: Tensor) -> Tensor:
        return self.act(observations)[0]

    @torch.no_grad()
    def approach(self, other: "Agent", share: float) -> None:
        """Move the weights by ``share`` of the way to ``other``'s, and take its statistics."""
        for weight, goal in zip(self.parameters(), other.parameters(), strict=True):
            weight.lerp_(goal, share)
        for buffer, latest in zip(self.buffers(), other.buffers(), strict=True):
            buffer.copy_(latest)

    def actor(
        self, *, encodes: bool = True, whole: bool = False
    ) -> ProbabilisticTensorDictSequential:
        """The same network as the losses take it, over the keys of :meth:`inputs`.

        Without ``encodes``, it reads features that are already under ``"observation"``. With
        ``whole``, a hybrid action is one tensor, and not the two of ``action_keys``.
        """
        key, front = "observation", []
        if self.encoder is not None and encodes:
            key = "features"
            front = [encoding(self.encoder, self, MEMORY, key)]
        heads = [(self._names + self._masks, "action", self._distribution)]
        if len(self.action_keys) > 1 and not whole:
            heads = [
                (self._names[:-1], VECTOR, self._own_distribution),
                (self._names[-1:] + self._masks, CHOICES, several_choices),
            ]
        return ProbabilisticTensorDictSequential(
            *front,
            TensorDictModule(self.network, [key], self._names),
            *(
                ProbabilisticTensorDictModule(
                    names, [action], distribution_class=make, return_log_prob=True
                )
                for names, action, make in heads
            ),
        )


def encoding(encoder: Encoder, view: View, memory_key: str, out_key: str) -> TensorDictModule:
    """An encoder over standardised rows. If it has memory, they are ``[sequences, steps]``."""
    carried = [memory_key, RESTART] if encoder.memory_size else []
    return TensorDictModule(encoder, view.keys + carried, [out_key])
