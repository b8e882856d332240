"""The states that follow a batch's, as the networks must see them."""

from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor

from torchrl_wpo.geometry.shapes import align, sum_to


def next_states(loss: Any, batch: TensorDictBase) -> TensorDictBase:
    """``batch["next"]``, for the bootstrap of ``loss``."""
    states = batch.get("next")
    networks = (loss.actor_network, loss.qvalue_network, getattr(loss, "value_network", None))
    read = {key: None for network in networks if network is not None for key in network.in_keys}
    has_starts = "is_init" in read and batch.ndim
    if loss.skip_done_states or has_starts:
        states = states.copy()
    if loss.skip_done_states:
        _replace_ended(batch, states, read, loss.tensor_keys)
    if has_starts:
        _mark_episode_starts(batch, states)
    return states


def _replace_ended(batch: TensorDictBase, states: TensorDictBase, read: Any, keys: Any) -> None:
    """Let the state before stand in for one that follows a termination, which may be invalid.

    Its value is multiplied by zero, so any valid state serves. That spares the host sync of
    indexing by a mask. The same stands in where a time limit left values that are not finite, and
    the target then bootstraps from the episode's latest state.
    """
    done = states.get(keys.done)
    terminated = states.get(keys.terminated, done)
    for key in read:
        before, after = batch.get(key, None), states.get(key, None)
        if before is not None and after is not None and key != "is_init":
            lost = _rows(done, after, batch)
            lost = lost & (sum_to(~after.isfinite(), lost.ndim) > 0)
            replaced = align(_rows(terminated, after, batch) | lost, after)
            states.set(key, torch.where(replaced, before, after))


def _rows(flag: Tensor, entry: Tensor, batch: TensorDictBase) -> Tensor:
    """A flag for each row of ``entry``. One that all agents read ends when they all have."""
    mask = flag.squeeze(-1)
    if entry.ndim < flag.ndim or entry.shape[: mask.ndim] != mask.shape:
        return flag.reshape(*batch.shape, -1).all(-1)
    return mask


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
