"""Holding the images of a replay buffer, each once."""

import hashlib
import itertools
from collections.abc import Iterable, Iterator, Mapping
from operator import itemgetter
from typing import Any

import numpy as np
import torch
from tensordict import TensorDictBase
from torch import Tensor

from torchrl_wpo.data.replay import Replay

_SLAB_BYTES = 2**24  # the pool grows by this much at a time, and never moves what it holds


class ImagePool:
    """Keeps each distinct channel of an image once, in the host's memory, under a number.

    A frame recurs as a next observation and in every stack that holds it, whoever stacked it.
    """

    def __init__(self, height: int, width: int, dtype: torch.dtype) -> None:
        self._shape, self._dtype = (height, width), dtype
        self._slab_size = max(_SLAB_BYTES // (height * width * dtype.itemsize), 1)
        self._slabs: list[np.ndarray] = []
        self._numbers: dict[bytes, int] = {}  # by each channel's digest
        self._free: list[int] = []

    def __len__(self) -> int:
        return len(self._numbers)

    def _plane(self, number: int) -> np.ndarray:
        slab, index = divmod(number, self._slab_size)
        while slab >= len(self._slabs):
            self._slabs.append(
                torch.zeros(self._slab_size, *self._shape, dtype=self._dtype).numpy()
            )
        return self._slabs[slab][index]

    def _number(self, plane: np.ndarray) -> int:
        if (number := self._numbers.get(digest := _digest(plane))) is None:
            number = self._numbers[digest] = self._free.pop() if self._free else len(self)
            self._plane(number)[:] = plane
        return number

    def put(self, images: Tensor) -> Tensor:
        """The numbers, ``[..., channels]``, of ``[..., channels, height, width]``."""
        numbers = list(map(self._number, images.reshape(-1, *self._shape).numpy(force=True)))
        return torch.tensor(numbers, device=images.device).reshape(images.shape[:-2])

    def get(self, numbers: Tensor) -> Tensor:
        images = torch.from_numpy(np.stack(list(map(self._plane, numbers.flatten().tolist()))))
        return images.reshape(*numbers.shape, *self._shape).to(numbers.device)

    def keep(self, numbers: Tensor) -> None:
        """Forget every channel but these."""
        kept = set(numbers.unique().tolist())
        self._free += [number for number in self._numbers.values() if number not in kept]
        self._numbers = {key: number for key, number in self._numbers.items() if number in kept}

    def state_dict(self) -> dict[str, Any]:
        """It shares the pool's memory."""
        used, size = len(self) + len(self._free), self._slab_size
        slabs = [torch.from_numpy(slab[: used - i * size]) for i, slab in enumerate(self._slabs)]
        return {"slabs": slabs, "free": list(self._free)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        planes = itertools.chain.from_iterable(slab.numpy() for slab in state["slabs"])
        self._slabs, self._numbers, self._free = [], {}, list(state["free"])
        free = set(self._free)
        for number, plane in enumerate(planes):
            self._plane(number)[:] = plane
            if number not in free:
                self._numbers[_digest(plane)] = number


def _digest(plane: np.ndarray) -> bytes:
    return hashlib.sha256(plane.tobytes()).digest()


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
            self._tidied, stored = written, self._replay.storage[:]
            for key, pool in self.pools.items():
                pool.keep(torch.cat([stored[key], stored["next", key]]))
        for side in (rows, rows.get("next")):
            side.update({key: pool.put(side.get(key)) for key, pool in self.pools.items()})

    def unpack(self, rows: TensorDictBase) -> TensorDictBase:
        rows = rows.copy()
        for side in (rows, rows.get("next")):
            side.update({key: pool.get(side.get(key)) for key, pool in self.pools.items()})
        return rows

    def state_pieces(self) -> Iterator[dict[str, Any]]:
        return image_pieces({key: pool.state_dict() for key, pool in self.pools.items()})

    def load_pieces(self, pieces: Iterable[dict[str, Any]]) -> None:
        for key, own in itertools.groupby(pieces, itemgetter("key")):
            free = next(own)["free"]
            self.pools[key].load_state_dict({"free": free, "slabs": map(itemgetter("slab"), own)})  # noqa: B031


def image_pieces(pools: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    """The states of some pools, by their keys, in pieces of one slab."""
    for key, state in pools.items():
        yield {"key": key, "free": state["free"]}
        yield from ({"key": key, "slab": slab} for slab in state["slabs"])
