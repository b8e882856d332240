"""Where each tensor is meant to be, and what has happened between the devices."""

from contextlib import contextmanager

import torch
from torch._C import _functorch
from torch.utils._python_dispatch import _disable_current_modes

HOST = torch.device("cpu")


def tensors_in(*values):
    """It runs for every operator, and torch's own walk of containers is several times slower."""
    tensors = []
    for value in values:
        if isinstance(value, torch.Tensor):
            tensors.append(value)
        elif isinstance(value, list | tuple):
            tensors += tensors_in(*value)
        elif isinstance(value, dict):
            tensors += tensors_in(*value.values())
    return tensors


def memory(tensor):
    """The storage, which a tensor shares with its views and with its wrappers under ``vmap``."""
    while _functorch.is_functorch_wrapped_tensor(tensor):
        tensor = _functorch.get_unwrapped(tensor)
    with torch._C.DisableTorchFunction():
        return tensor.untyped_storage()


def place(tensor):
    """``None`` marks a constant that torch made internally, on the device that needed it."""
    return getattr(memory(tensor), "place", HOST)


def on_gpu(tensor):
    return place(tensor) not in (None, HOST)


def put(value, device):
    for tensor in tensors_in(value):
        memory(tensor).place = device
    return value


class Machine:
    """Attributes:
    current: the index of the current GPU.
    graph: the graph that is being captured.
    replays: how many times any graph has been replayed.
    waits: how many times the host has waited for a GPU, or copied to it.
    sync_debug_mode: 2 if such a wait is an error.
    making: the device that the call in progress has asked for, if any.
    generator: the state of the GPUs' random generator, which is not the host's.
    downloads: the number of elements in each copy from a GPU to the host.
    """

    def __init__(self):
        self.current, self.graph, self.replays, self.downloads = 0, None, 0, []
        self.waits, self.sync_debug_mode, self.making = 0, 0, None
        self.seed(67280421310721)

    def seed(self, seed):
        self.generator = torch._C.Generator().manual_seed(seed ^ 0x5BD1E995).get_state()

    @contextmanager
    def drawing(self):
        """Within it, torch draws from the GPUs' generator."""
        with _disable_current_modes(), torch._C.DisableTorchFunction():
            hosts = torch.get_rng_state()
            torch.set_rng_state(self.generator)
        try:
            yield
        finally:
            with _disable_current_modes(), torch._C.DisableTorchFunction():
                self.generator = torch.get_rng_state()
                torch.set_rng_state(hosts)

    def resolve(self, device):
        device = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
        if device.type != "cuda":
            return torch.device(device.type)
        return torch.device("cuda", self.current if device.index is None else device.index)

    def outside_capture(self, action):
        if self.graph is not None:
            raise RuntimeError(f"{action} is not permitted while a graph is captured.")
        if self.sync_debug_mode == 2:
            raise RuntimeError("called a synchronizing CUDA operation")
        self.waits += 1

    def transfer(self, tensor, target):
        self.outside_capture("A copy between devices")
        if target == HOST:
            self.downloads.append(tensor.numel())
