"""Turning rows from replay into the features that an off-policy loss reads."""

from contextlib import nullcontext

import torch
from tensordict import TensorDictBase
from torch import Tensor, nn

from torchrl_wpo.agent.agent import MEMORY, RESTART, Agent
from torchrl_wpo.modules.encoders import Encoder, random_shift
from torchrl_wpo.objectives.adapters.deterministic import deterministic_mode

CRITIC_FEATURES = "critic_observation"


class Encoding(nn.Module):
    """Runs each encoder once in an update, where the loss would run it for every critic and term.

    If the actor and the critics read the same arrays, they share the agent's encoder, and only
    the critics' loss trains it, as in DrQ (Kostrikov et al.).

    Args:
        agent: the policy.
        critic_encoder: the critics' encoder, if they have one. It may be the agent's.
        shift: the most pixels by which each image is moved at random.
        trained: the steps of each sequence to learn from, or ``None`` if rows come singly.
        joint_batch: whether the critics normalise states and next states together. The gradient
            must then pass through both. Otherwise it would keep pushing the two apart, though one
            encoder makes them, until the features were all alike.
    """

    def __init__(
        self,
        agent: Agent,
        critic_encoder: Encoder | None,
        shift: int,
        trained: slice | None,
        joint_batch: bool,
    ) -> None:
        super().__init__()
        self.actor, self.critic = agent.encoder, critic_encoder
        self._keys = [view.keys for view in agent.views]
        self._shift, self._trained, self.joint_batch = shift, trained, joint_batch
        self.train()

    def _embed(self, encoder: Encoder, keys: list[str], rows: TensorDictBase) -> Tensor:
        flat, *images = (rows.get(key) for key in keys)
        if self._shift:
            images = [random_shift(image, self._shift) for image in images]
        return encoder.embed(flat, *images)

    def _encode(
        self, encoder: Encoder | None, keys: list[str], batch: TensorDictBase, rows: TensorDictBase
    ) -> tuple[Tensor, Tensor]:
        """The features of ``rows``, the trained part of ``batch``, and of their next states."""
        if encoder is None:
            return rows.get(keys[0]), rows.get(("next", keys[0]))
        embedded = self._embed(encoder, keys, batch)
        with torch.set_grad_enabled(self.joint_batch):
            after = self._embed(encoder, keys, rows.get("next"))
        if self._trained is None:
            return embedded, after
        stored = batch.get(MEMORY)
        if encoder is not self.actor:  # only the actor's memory was there as the rows were made
            stored = torch.zeros_like(stored)
        memories = encoder.unroll(embedded, stored, batch.get(RESTART))
        with torch.set_grad_enabled(self.joint_batch):
            # A next state follows the last step of its n-step return.
            positions = torch.arange(self._trained.start, self._trained.stop, device=after.device)
            last = positions + rows.get("steps_to_next_obs").reshape(rows.shape).long() - 1
            after = encoder.step(after, memories.take_along_dim(last.unsqueeze(-1), 1))[0]
        return encoder.features(embedded, memories)[:, self._trained], after

    def as_they_are(self, rows: TensorDictBase) -> TensorDictBase:
        """The features of single states, with no shift and no memory."""
        features = []
        for encoder, keys in zip((self.actor, self.critic), self._keys, strict=False):
            inputs = [rows.get(key) for key in keys]
            with nullcontext() if encoder is None else deterministic_mode(encoder):
                features.append(inputs[0] if encoder is None else encoder.embed(*inputs))
        return rows.update({"observation": features[0], CRITIC_FEATURES: features[-1]})

    def forward(self, batch: TensorDictBase) -> TensorDictBase:
        rows = batch.copy() if self._trained is None else batch[:, self._trained]
        actor = critic = self._encode(self.actor, self._keys[0], batch, rows)
        if len(self._keys) > 1:
            critic = self._encode(self.critic, self._keys[1], batch, rows)
        else:
            actor = actor[0].detach(), actor[1].detach()
        for side, own, critics in zip((rows, rows.get("next")), actor, critic, strict=True):
            side.exclude(*(key for keys in self._keys for key in keys), inplace=True)
            side.update({"observation": own, CRITIC_FEATURES: critics})
        return rows.exclude(MEMORY, RESTART).reshape(-1)
