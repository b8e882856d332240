"""The critic's side of ``NPGLoss``."""

from functools import partial
from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor
from torchrl.modules import set_recurrent_mode

from torchrl_wpo.objectives import chunks
from torchrl_wpo.objectives.states import States


def value_terms(loss: Any, batch: TensorDictBase) -> dict[str, Tensor]:
    """``PPOLoss``'s ``loss_critic``, and its diagnostics, which are averaged over the chunks."""
    rows = chunks.cut(batch, loss.chunk_size, loss.critic_network)
    if len(rows) == 1:
        parts = [loss.loss_critic(batch)]
    else:
        parts = [chunks.forgetful(partial(_on_chunk, loss, batch[part])) for part in rows]
    errors, *extras = zip(*parts, strict=True)
    error = errors[0] if len(rows) == 1 else torch.cat(errors)
    terms = {"loss_critic": _reduced(loss, batch, error)}
    for name, values in zip(("value_clip_fraction", "explained_variance"), extras, strict=True):
        if values[0] is not None:
            terms[name] = (values[0] if len(rows) == 1 else torch.stack(values)).mean()
    return terms


def _reduced(loss: Any, batch: TensorDictBase, error: Any) -> Any:
    """A critic that gives several values has a TensorDict of errors."""
    if isinstance(error, TensorDictBase):
        return error.apply(partial(_reduced, loss, batch), batch_size=[])
    return States(loss, batch, error).reduce(error).squeeze(-1)


def _on_chunk(loss: Any, rows: TensorDictBase) -> Any:
    with set_recurrent_mode(True):  # a chunk runs again after the loss has returned
        return loss.loss_critic(rows.copy())
