"""A CUDA graph: operators that run again on the same memory, without the Python around them."""

from contextlib import contextmanager

import torch
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_map_only

from stand_in.machine import HOST, memory, on_gpu, place, tensors_in


@contextmanager
def _unwatched():
    with _disable_current_modes(), torch._C.DisableTorchFunction(), torch.no_grad():
        yield


def _as_launched(tensor):
    """A kernel holds a GPU tensor by its address, and a host scalar by its value."""
    return tensor.clone() if place(tensor) == HOST else tensor.detach()


class Graph:
    def __init__(self, machine):
        self._machine, self._launches, self._originals = machine, [], {}

    @contextmanager
    def recording(self):
        """A real capture computes nothing, so what this one computes is taken back."""
        generator, self._machine.graph = self._machine.generator, self
        try:
            yield
        finally:
            self._machine.graph = None
            with _unwatched():
                for storage, original in self._originals.items():
                    storage.copy_(original)
            self._originals.clear()
            self._machine.generator = generator

    def protect(self, inputs):
        for tensor in filter(on_gpu, inputs):
            if place(tensor).index != self._machine.current:
                raise RuntimeError(f"The graph is not captured on {place(tensor)}.")
            if (storage := memory(tensor)) not in self._originals:
                self._originals[storage] = storage.clone()

    def add(self, operator, args, kwargs, created):
        """``created`` has each output, or ``None`` where that is a view of an input."""
        held = tree_map_only(torch.Tensor, _as_launched, (args, kwargs, created))
        self._launches.append((operator, *held))

    def replay(self):
        self._machine.replays += 1
        with self._machine.drawing(), _unwatched():
            for operator, args, kwargs, created in self._launches:
                outputs = tensors_in(operator(*args, **kwargs))
                for kept, output in zip(created, outputs, strict=True):
                    if kept is not None:
                        kept.copy_(output)
