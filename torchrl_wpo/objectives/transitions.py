"""A batch's next states and terminations, as a bootstrap must see them."""

from collections.abc import Iterable
from typing import Any

import torch
from tensordict import NestedKey, TensorDictBase
from torch import Tensor

from torchrl_wpo._torch.autodiff import may_read
from torchrl_wpo.geometry.shapes import align, sum_to

_REMEMBERED_ENDS, _ENDS_BEFORE_A_WARNING = 4096, 200
_CURE = "Set MultiStep's done_keys = ['done'], or give MultiStepTransform that keyword."


def next_states(loss: Any, batch: TensorDictBase) -> TensorDictBase:
    """Return ``batch["next"]``, as the bootstrap of ``loss`` is to read it."""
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
    """Return a flag for each row of ``entry``. One that all agents read ends when all have."""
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


def _fingerprints(batch: TensorDictBase, keys: Iterable[NestedKey]) -> Tensor:
    """Return one integer for each row, which is the same for rows that agree under ``keys``."""
    tensors = batch.select(*keys, strict=False).values(True, True, sort=True)
    bits = torch.cat([x.reshape(*batch.shape, -1).float() for x in tensors], -1).view(torch.int32)
    factors = torch.arange(1, bits.shape[-1] + 1, device=bits.device) * 2654435761
    return (bits * (factors * factors * factors | 1)).sum(-1)


class MultiStepRows:
    """Marks the rows that reach a termination, or refuses rows that are known to lack that mark.

    By default, TorchRL's ``MultiStep`` gives a row the last state of its n steps, but the flags of
    the first. A row that reaches a termination then looks as if the episode went on.

    Attributes:
        marked: whether the rows are known to come with the mark, so that nothing needs doing.
    """

    def __init__(self) -> None:
        self.marked = False
        self._ends = torch.zeros(0, dtype=torch.int64)

    def mend(self, loss: Any, batch: TensorDictBase) -> TensorDictBase:
        """Return a batch for ``loss`` in which every row that reaches a termination says so."""
        steps = batch.get(loss.value_estimator.tensor_keys.steps_to_next_obs, None)
        if steps is None or self.marked or not batch.ndim:
            return batch
        key, observed = loss.tensor_keys.terminated, loss.actor_network.in_keys
        if batch.get(("next", key), None) is None:
            key = loss.tensor_keys.done
        flags = batch.get(("next", key))
        ended = flags.reshape(*batch.shape, -1).all(-1)
        steps, checks = steps.reshape(*batch.shape, -1)[..., 0], may_read(flags)
        if checks and not (len(self._ends) or ended.any()):
            return batch
        if checks and (ended & (steps > 1)).any():
            self.marked = True
            return batch
        keys = [("collector", "traj_ids"), *(("next", name) for name in ("step_count", *observed))]
        states, length = _fingerprints(batch, keys), batch.shape[-1]
        # Where the rows are still in order, a row's last step is a later row.
        last = torch.arange(length, device=steps.device) + steps - 1
        within = last.clamp_max(length - 1)
        reaches = ended.gather(-1, within) & (states.gather(-1, within) == states)
        if checks and not ((last < length).all() and (steps.diff() >= -1).all()):
            self._ends = torch.cat([self._ends.to(states), states[ended]])[-_REMEMBERED_ENDS:]
            unsure = (steps > 1) & ~reaches
            unmarked = unsure & torch.isin(states, self._ends)
            _refuse_unmarked(batch, unmarked, observed, explained=ended.sum() * steps.max())
            if len(self._ends) >= _ENDS_BEFORE_A_WARNING and unsure.any():
                doubt = "Only rows of one step have terminated, so longer ones seem to hide it."
                loss._reader.fallbacks.warn_once(f"{doubt} {_CURE}")
        reaches = reaches.reshape(*batch.shape, *[1] * (flags.ndim - batch.ndim))
        return batch.clone(False).set(("next", key), flags | reaches)


def _refuse_unmarked(
    batch: TensorDictBase, unmarked: Tensor, observed: list[NestedKey], explained: Tensor
) -> None:
    """Refuse the ``unmarked`` rows, which are shuffled and end in a state seen to terminate.

    ``explained`` is the number of rows that the batch's own terminations could account for.
    """
    if unmarked.sum() >= explained and unmarked.any():
        # Among a few observations, one that ends an episode may also let another go on.
        acted_in = _fingerprints(batch, observed)
        unmarked = unmarked & ~torch.isin(_fingerprints(batch.get("next"), observed), acted_in)
    if unmarked.any():
        raise ValueError(
            "These n-step rows reach a termination and do not say so, so their targets would "
            f"bootstrap from it. {_CURE}"
        )
