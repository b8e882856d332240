"""Holding the images of a replay buffer, each once."""

import itertools
from collections.abc import Mapping
from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor

from torchrl_wpo.data.replay import Replay


class ImagePool:
    """Keeps each distinct channel of an image once, in the host's memory, under a number.

    A frame recurs as a next observation and in every stack that holds it, whoever stacked it.
    """

    def __init__(self, height: int, width: int, dtype: torch.dtype) -> None:
        self._shape, self._dtype = (height, width), dtype
        self._numbers: dict[bytes, int] = {}
        self._planes: dict[int, bytes] = {}
        self._unused = itertools.count()

    def __len__(self) -> int:
        return len(self._planes)

    def _number(self, plane: bytes) -> int:
        if (number := self._numbers.get(plane)) is None:
            number = self._numbers[plane] = next(self._unused)
            self._planes[number] = plane
        return number

    def put(self, images: Tensor) -> Tensor:
        """The numbers, ``[..., channels]``, of ``[..., channels, height, width]``."""
        planes = images.reshape(-1, *self._shape).numpy(force=True)
        numbers = [self._number(plane.tobytes()) for plane in planes]
        return torch.tensor(numbers, device=images.device).reshape(images.shape[:-2])

    def get(self, numbers: Tensor) -> Tensor:
        joined = bytearray().join(map(self._planes.__getitem__, numbers.flatten().tolist()))
        images = torch.frombuffer(joined, dtype=self._dtype)
        return images.reshape(*numbers.shape, *self._shape).to(numbers.device)

    def keep(self, numbers: Tensor) -> None:
        """Forget every channel but these."""
        for number in self._planes.keys() - set(numbers.unique().tolist()):
            del self._numbers[self._planes.pop(number)]

    def state_dict(self) -> dict[str, Any]:
        numbers = torch.tensor(list(self._planes))
        return {"numbers": numbers, "planes": self.get(numbers)} if self._planes else {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        pairs = (
            zip(state["numbers"].tolist(), state["planes"].numpy(), strict=True) if state else ()
        )
        self._planes = {number: plane.tobytes() for number, plane in pairs}
        self._numbers = {plane: number for number, plane in self._planes.items()}
        self._unused = itertools.count(max(self._planes, default=-1) + 1)


class ReplayImages:
    """Lets the rows of ``replay`` hold numbers in place of their images.

    Args:
        replay: the buffer.
        pools: a pool for each key at which the rows and their ``"next"`` have an image.
    """

    def __init__(self, replay: Replay, pools: Mapping[str, ImagePool]) -> None:
        self._replay, self.pools, self._tidied = replay, dict(pools), 0

    def pack(self, rows: TensorDictBase) -> None:
        """Put numbers in place of the images, for rows that the buffer is about to take."""
        # Rows that have been overwritten leave their images behind.
        written = self._replay.write_count
        if written - max(self._tidied, len(self._replay)) > len(self._replay) // 10:
            self._tidied = written
            for key, pool in self.pools.items():
                pool.keep(torch.cat([self._replay.column(k) for k in (key, ("next", key))]))
        for side in (rows, rows.get("next")):
            side.update({key: pool.put(side.get(key)) for key, pool in self.pools.items()})

    def unpack(self, rows: TensorDictBase) -> TensorDictBase:
        rows = rows.copy()
        for side in (rows, rows.get("next")):
            side.update({key: pool.get(side.get(key)) for key, pool in self.pools.items()})
        return rows

    def state_dict(self) -> dict[str, Any]:
        return {key: pool.state_dict() for key, pool in self.pools.items()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for key, pool in self.pools.items():
            pool.load_state_dict(state[key])
