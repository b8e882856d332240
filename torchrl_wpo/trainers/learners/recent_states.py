"""The states of recent batches, on which a natural step must also stay small."""

from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase

_SPAN = 256  # the steps of each copy over which the sample is renewed


class RecentStates:
    """A random sample of the rows of recent batches.

    Copies that began together are all in one phase of their episodes, so a batch may hold only a
    narrow set of states. A step whose KL divergence is measured on those alone can wreck the policy
    in the other phases.

    Args:
        share: the size of the sample, over that of a batch.
    """

    def __init__(self, share: float) -> None:
        self._share = share
        self.rows: TensorDictBase | None = None

    def add(self, rows: TensorDictBase, steps: int) -> None:
        """Take a batch, which spans ``steps`` of each copy."""
        size = max(round(self._share * len(rows)), 1)
        new = size if self.rows is None else max(round(size * steps / (steps + _SPAN)), 1)
        parts = [_sample(rows, new)]
        if self.rows is not None:
            parts.append(_sample(self.rows.to(rows.device), size - new))
        self.rows = torch.cat(parts)  # type: ignore[arg-type]

    def state_dict(self) -> dict[str, Any]:
        return {} if self.rows is None else self.rows.to_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.rows = TensorDict(state_dict, len(state_dict["action"])) if state_dict else None


def _sample(rows: TensorDictBase, count: int) -> TensorDictBase:
    return rows[torch.randperm(len(rows), device=rows.device)[:count]]
