"""A policy over an environment's raw observations."""

from collections.abc import Callable, Mapping, Sequence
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

from torchrl_wpo.agent.actions import ActionWriter
from torchrl_wpo.agent.observations import ObservationReader, View
from torchrl_wpo.envs.spaces import MASK
from torchrl_wpo.envs.statistics import Statistics
from torchrl_wpo.modules.distributions import FORBIDDEN, likeliest
from torchrl_wpo.modules.encoders import Encoder
from torchrl_wpo.modules.heads import ChoicesHead

MEMORY = "memory"
"""The key of what the actor remembered before a step."""
RESTART = "is_init"
"""The key that marks the steps of a sequence at which memory starts from its stored value."""
ActionPart = tuple[Sequence[str], Callable[..., Any]]
"""The names of a distribution's parameters, and what makes it from them."""


def _masked_choice(logits: Tensor, action_mask: Tensor) -> MaskedCategorical:
    return MaskedCategorical(logits=D.Categorical(logits=logits).logits, mask=action_mask)


def _several_choices(choice_logits: Tensor, action_mask: Tensor | None = None) -> Any:
    """Independent choices, from padded logits and a mask of their shape."""
    if action_mask is not None:
        choice_logits = choice_logits.masked_fill(~action_mask, FORBIDDEN)
    choices = D.Categorical(logits=choice_logits, validate_args=False)
    return D.Independent(choices, 1, validate_args=False)


class Agent(View):
    """Maps an environment's raw observations to its deterministic action, with torch alone.

    An action has one or two *parts*, each with its own distribution: a vector, and some choices.

    Args:
        observations: flattens the observations.
        actions: scales the action.
        normalize: standardise the observations.
        network: maps features to the parameters of any vector, and then to any choices' logits.
        vector: the vector's distribution, or ``None`` if the action has only choices.
        encoder: makes the features. With ``None``, they are the standardised vector.
        prefix: what the keys of its observation and its action start with.

    Attributes:
        privileged: the critic's view, if it is not the actor's.
        memory_size: the length of the vector that it remembers from step to step. It may be 0.
        has_past: whether it has such a memory, or reads stacks of observations.
        statistics: those of the wrappers through which it has seen its observations in training.
        action_key: the key of the policy's action, as one tensor, among a learner's rows.
        action_keys: the key of each part of the action, for the losses.
        log_prob_keys: the key of each part's log-probability, for the losses.
    """

    def __init__(
        self,
        observations: ObservationReader,
        actions: ActionWriter,
        normalize: bool,
        network: nn.Module,
        vector: ActionPart | None = None,
        encoder: Encoder | None = None,
        prefix: str = "",
    ) -> None:
        super().__init__(observations, normalize, f"{prefix}observation")
        spaces = observations.spaces
        self.actions, self.network = actions, network
        self.statistics: Statistics = {}
        self.encoder = encoder and encoder.eval()
        self.memory_size = encoder.memory_size if encoder else 0
        self.has_past = bool(self.memory_size) or any(field.stack > 1 for field in spaces.fields)
        self.privileged: View | None = None
        if spaces.is_asymmetric:
            reader = ObservationReader(spaces, critic=True)
            self.privileged = View(reader, normalize, f"{prefix}critic_observation")
        self._parts = [] if vector is None else [vector]
        masks = [] if spaces.mask is None else [MASK]
        if actions.discrete:
            self._parts.append((["logits", *masks], _masked_choice if masks else D.Categorical))
        elif actions.classes:
            self._parts.append((["choice_logits", *masks], _several_choices))
        self._outputs = [name for names, _ in self._parts for name in names if name != MASK]
        hybrid, self._mask_key = actions.kind == "hybrid", prefix + MASK
        self.action_key = key = f"{prefix}action"
        self.action_keys = [f"{key}_vector", f"{key}_choices"] if hybrid else [key]
        self.log_prob_keys = [f"{key}_log_prob" for key in self.action_keys]
        self._layout = ChoicesHead(actions.classes) if masks and not actions.discrete else None

    def _mask(self, flat: Tensor) -> dict[str, Any]:
        """The mask by its key, shaped like the logits, if there is one."""
        if (mask := self.observations.mask(flat)) is None:
            return {}
        return {MASK: mask if self._layout is None else self._layout.padded(mask)}

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    @property
    def critic_view(self) -> View:
        return self.privileged or self

    @property
    def views(self) -> list[View]:
        return [self, self.privileged] if self.privileged else [self]

    def inputs(self, rows: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """What the actor and the critic read, from rows that are not yet standardised."""
        mask = self._mask(rows[self.keys[0]])
        inputs = {self._mask_key: mask[MASK]} if mask else {}
        if self.action_key in rows:
            inputs |= zip(self.action_keys, self.actions.split(rows[self.action_key]), strict=True)
        for view in self.views:
            inputs |= view.standardized(rows)
        return inputs

    def distributions(
        self, flat: Tensor, images: Sequence[Tensor] = (), memory: Tensor | None = None
    ) -> tuple[list[Any], Tensor | None]:
        """The distribution of each part of the action, and the new memory.

        The vector and the images are not yet standardised. ``memory`` is ``None`` at the start of
        an episode.
        """
        features, *images = self.standardize(flat, images)
        if self.encoder is not None:
            features, memory = self.encoder.step(self.encoder.embed(features, *images), memory)
        params = self.network(features)
        params = (params,) if isinstance(params, Tensor) else params
        named = dict(zip(self._outputs, params, strict=True)) | self._mask(flat)
        return [make(**{key: named[key] for key in keys}) for keys, make in self._parts], memory

    def distribution(self, flat: Tensor) -> Any:
        """The policy of an agent that has no images, no memory and an action of one part."""
        (only,), _ = self.distributions(flat)
        return only

    def sample(self, distributions: Sequence[Any]) -> Tensor:
        """A random action of the policy's, which ``actions`` turns into the environment's."""
        # ``Normal.sample`` would check its scale on the host.
        draws = [part.rsample() if part.has_rsample else part.sample() for part in distributions]
        return self.actions.join(draws).detach()

    def log_probs(self, distributions: Sequence[Any], action: Tensor) -> dict[str, Tensor]:
        """The log-probability of each part of the policy's action, by its key."""
        parts = zip(self.log_prob_keys, distributions, self.actions.split(action), strict=True)
        return {key: distribution.log_prob(value) for key, distribution, value in parts}

    def likeliest(self, distributions: Sequence[Any]) -> Tensor:
        """The deterministic action, in the environment's units."""
        return self.actions(self.actions.join([likeliest(part) for part in distributions]))

    def act(
        self, arrays: Sequence[Tensor], memory: Tensor | None = None
    ) -> tuple[Tensor, Tensor | None]:
        """The deterministic action and the new memory, from the actor's raw arrays."""
        read = self.observations
        distributions, memory = self.distributions(
            self.unrounded(read(*arrays)), read.images(*arrays), memory
        )
        return self.likeliest(distributions), memory

    def forward(self, *observations: Tensor) -> Tensor:
        return self.act(observations)[0]

    @torch.no_grad()
    def approach(self, other: "Agent", share: float) -> None:
        """Move the weights by ``share`` of the way to ``other``'s, and take its statistics."""
        for weight, goal in zip(self.parameters(), other.parameters(), strict=True):
            weight.lerp_(goal, share)
        for buffer, latest in zip(self.buffers(), other.buffers(), strict=True):
            buffer.copy_(latest)

    def actor(self, *, encodes: bool = True) -> ProbabilisticTensorDictSequential:
        """This policy as the losses take it, over the keys of :meth:`inputs`.

        Without ``encodes``, it reads features that are already under the vector's key. An encoder
        that has memory reads ``[sequences, steps]``.
        """
        key, layers = self.keys[0], []
        if self.encoder is not None and encodes:
            key, carried = "features", [MEMORY, RESTART] if self.memory_size else []
            layers.append(TensorDictModule(self.encoder, self.keys + carried, [key]))
        layers.append(TensorDictModule(self.network, [key], self._outputs))
        for (names, make), action_key in zip(self._parts, self.action_keys, strict=True):
            keys = {name: self._mask_key if name == MASK else name for name in names}
            layers.append(
                ProbabilisticTensorDictModule(
                    keys, [action_key], distribution_class=make, return_log_prob=True
                )
            )
        return ProbabilisticTensorDictSequential(*layers)
