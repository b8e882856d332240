"""Choosing the device on which a run learns."""

import torch

from torchrl_wpo._errors import RunError
from torchrl_wpo.builders.schema import Config


def find_device(cfg: Config) -> torch.device:
    name, count = cfg.device, torch.cuda.device_count()
    if name == "auto":
        name = "cuda" if count else "cpu"
    present = ["cpu"] + ["cuda"] * bool(count) + [f"cuda:{index}" for index in range(count)]
    if name not in present:
        raise RunError(f"device={name} is not on this machine: use auto or {', '.join(present)}.")
    if name == "cpu" and cfg.update.cuda_graph is True:
        raise RunError("update.cuda_graph=true needs a CUDA device: use update.cuda_graph=auto.")
    return torch.device(name)
