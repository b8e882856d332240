"""Where each tensor is meant to be, and what has happened between the devices."""

import torch
from torch._C import _functorch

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
    downloads: the number of elements in each copy from a GPU to the host.
    """

    def __init__(self):
        self.current, self.graph, self.replays, self.downloads = 0, None, 0, []

    def resolve(self, device):
        device = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
        if device.type != "cuda":
            return torch.device(device.type)
        return torch.device("cuda", self.current if device.index is None else device.index)

    def outside_capture(self, action):
        if self.graph is not None:
            raise RuntimeError(f"{action} is not permitted while a graph is captured.")

    def transfer(self, tensor, target):
        self.outside_capture("A copy between devices")
        if target == HOST:
            self.downloads.append(tensor.numel())
