"""The states that follow a batch's, as the networks must see them."""

from typing import Any

import torch
from tensordict import TensorDictBase

from torchrl_wpo.geometry.shapes import align


def next_states(loss: Any, batch: TensorDictBase) -> TensorDictBase:
    """``batch["next"]``, for the bootstrap of ``loss``."""
    states = batch.get("next")
    read = (*loss.actor_network.in_keys, *loss.qvalue_network.in_keys)
    has_starts = "is_init" in read and batch.ndim
    if loss.skip_done_states or has_starts:
        states = states.copy()
    if loss.skip_done_states:
        keys = loss.tensor_keys
        _replace_ended(batch, states, read, states.get(keys.terminated, states.get(keys.done)))
    if has_starts:
        _mark_episode_starts(batch, states)
    return states


def _replace_ended(batch: TensorDictBase, states: TensorDictBase, keys: Any, ended: Any) -> None:
    """What follows a termination may be invalid.

    Its value is multiplied by zero, so any valid state can stand in. That spares the host sync of
    indexing by a mask.
    """
    for key in keys:
        before, after = batch.get(key, None), states.get(key, None)
        if before is not None and after is not None and key != "is_init":
            mask = ended.squeeze(-1)
            if after.ndim < ended.ndim or after.shape[: mask.ndim] != mask.shape:
                mask = ended.reshape(*batch.shape, -1).all(-1)  # all agents read this one
            states.set(key, torch.where(align(mask, after), before, after))


def _mark_episode_starts(batch: TensorDictBase, states: TensorDictBase) -> None:
    """Reset a network's memory among the next states wherever an episode or a slice begins.

    A collector marks no next state as a start, so memory would flow from one episode to the next.
    """
    starts, time = batch.get("is_init", None), batch.ndim - 1
    if starts is None:
        return
    marked = states.get("is_init", torch.zeros_like(starts))
    just_marked = torch.cat([torch.zeros_like(marked.narrow(time, 0, 1)), marked], time)
    states.set("is_init", marked | (starts & ~just_marked.narrow(time, 0, batch.shape[time])))
