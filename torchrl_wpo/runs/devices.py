"""Choosing the device on which a run learns."""

import logging
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch

from torchrl_wpo._errors import RunError
from torchrl_wpo.config.schema import Config

_log = logging.getLogger(__name__)


def _fault(name: str) -> str | None:
    """Why torch cannot compute on a GPU that it can count."""
    if not torch.cuda.is_available():
        return "CUDA does not start, so the driver may be too old"
    try:
        torch.ones(1, device=name).add(1).item()
    except (RuntimeError, AssertionError) as error:
        return str(error).partition("\n")[0].rstrip(".")
    return None


def find_device(cfg: Config) -> torch.device:
    name, count = cfg.device, torch.cuda.device_count()
    present = ["cpu"]
    if count:
        present += ["cuda", *(f"cuda:{index}" for index in range(count))]
    if name == "auto":
        name = "cuda" if count else "cpu"
    if name not in present:
        raise RunError(f"device={name} is not on this machine: use auto or {', '.join(present)}.")
    if name != "cpu" and (fault := _fault(name)):
        if cfg.device != "auto":
            raise RunError(f"device={name} cannot be used: {fault}. Use device=cpu.")
        _log.warning(f"The GPU cannot be used, so this run takes the CPU: {fault}.")
        name = "cpu"
    if name == "cpu" and cfg.update.cuda_graph is True:
        raise RunError("update.cuda_graph=true needs a CUDA device: use update.cuda_graph=auto.")
    return torch.device(f"cuda:{torch.cuda.current_device()}" if name == "cuda" else name)


def current(device: torch.device) -> AbstractContextManager[Any]:
    """Makes a GPU the current one, since streams and captured graphs belong to that."""
    return torch.cuda.device(device) if device.type == "cuda" else nullcontext()
