"""Terminations in the n-step rows of TorchRL's ``MultiStep`` and ``MultiStepTransform``.

By default those give a row the last state of its n steps, but the flags of the first. A row that
reaches a termination then looks as if the episode went on, and its target bootstraps from there.
"""

from collections.abc import Iterable

import torch
from tensordict import NestedKey, TensorDictBase
from torch import Tensor

from torchrl_wpo._torch.autodiff import may_read
from torchrl_wpo._torch.fallbacks import Fallbacks

_REMEMBERED_ENDS, _ENDS_BEFORE_A_WARNING = 4096, 200
_CURE = "Set MultiStep's done_keys = ['done'], or give MultiStepTransform that keyword."


def _fingerprints(batch: TensorDictBase, keys: Iterable[NestedKey]) -> Tensor:
    """One integer for each row, which is the same for rows that agree under ``keys``."""
    tensors = batch.select(*keys, strict=False).values(True, True, sort=True)
    bits = torch.cat([x.reshape(*batch.shape, -1).float() for x in tensors], -1).view(torch.int32)
    factors = torch.arange(1, bits.shape[-1] + 1, device=bits.device) * 2654435761
    return (bits * (factors * factors * factors | 1)).sum(-1)


class MultiStepRows:
    """Marks the rows that reach a termination, or refuses rows that are known to lack that mark.

    Args:
        fallbacks: those of the loss, through which it warns.

    Attributes:
        marked: whether the rows are known to come with the mark, so that nothing needs doing.
    """

    def __init__(self, fallbacks: Fallbacks) -> None:
        self.marked, self._fallbacks = False, fallbacks
        self._ends = torch.zeros(0, dtype=torch.int64)

    def mend(
        self, batch: TensorDictBase, steps: Tensor, key: NestedKey, observed: list[NestedKey]
    ) -> TensorDictBase:
        """The batch, in which every row that reaches a termination says so.

        Args:
            batch: the rows.
            steps: the number of steps in each row.
            key: that of the flag of termination, below ``"next"``.
            observed: the keys of a state.
        """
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
            self._check(batch, (steps > 1) & ~reaches, states, observed, ended.sum() * steps.max())
        reaches = reaches.reshape(*batch.shape, *[1] * (flags.ndim - batch.ndim))
        return batch.clone(False).set(("next", key), flags | reaches)

    def _check(
        self,
        batch: TensorDictBase,
        unsure: Tensor,
        states: Tensor,
        observed: list[NestedKey],
        explained: Tensor,
    ) -> None:
        """Refuse shuffled rows of several steps whose last state was seen to end an episode.

        Args:
            batch: the rows.
            unsure: those that span several steps, and are not known to reach a termination.
            states: the fingerprints of their last states.
            observed: the keys of a state.
            explained: the number of rows that the batch's own terminations could account for.
        """
        unmarked = unsure & torch.isin(states, self._ends)
        if unmarked.sum() >= explained and unmarked.any():
            # Among a few observations, one that ends an episode may also let another go on.
            acted_in = _fingerprints(batch, observed)
            unmarked &= ~torch.isin(_fingerprints(batch.get("next"), observed), acted_in)
        if unmarked.any():
            raise ValueError(
                "These n-step rows reach a termination and do not say so, so their targets would "
                f"bootstrap from it. {_CURE}"
            )
        if len(self._ends) >= _ENDS_BEFORE_A_WARNING and unsure.any():
            self._fallbacks.tell(
                f"Only rows of one step have terminated, so longer ones seem to hide it. {_CURE}"
            )
