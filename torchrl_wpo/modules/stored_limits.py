"""The limits of a head or a normaliser, stored beside the weights whose meaning they decide.

TorchRL's losses and collectors copy a network's tensors, and never ask the network itself to save
or to load. So each limit is a buffer. A loss that holds one gets a hook, which supplies the limits
that an older state dict lacks. Only torch's hook on new submodules can tell when a loss takes one,
so that is set once the first such module exists, and it passes over whatever holds none.
"""

from collections.abc import Collection
from functools import cache
from typing import Any

import torch
from tensordict.nn import TensorDictParams
from torch import Tensor, nn

from torchrl_wpo import _private
from torchrl_wpo._checks import check_ratio
from torchrl_wpo._torch.autodiff import may_read

LIMITS = ("entries", "spectrum")
_BEFORE_THEY_WERE_STORED: dict[str, Any] = {
    "limit": "entries",
    "max_condition": 100.0,
    "clips": True,
}


def _encode(name: str, value: Any) -> float:
    return LIMITS.index(value) if name == "limit" else value


def _decode(name: str, stored: Tensor) -> Any:
    """Rounding undoes that of float32, and that of a mean over several checkpoints."""
    number = float(f"{float(stored.flatten()[0]):.6g}")
    if name == "limit":
        return LIMITS[round(number)]
    if name == "clips":
        return bool(round(number))
    check_ratio(stored_max_condition=number)
    return number


class StoresLimits(nn.Module):
    """A module that keeps its limits in its state dict, and takes them from one that it loads."""

    _if_absent: dict[str, Any]

    def _store_limits(self, named: Collection[str], **limits: Any) -> None:
        """Set the ``limits``. Those that the user ``named`` also hold for a state that has none."""
        _watch_for_losses()
        self._if_absent = {}
        for name, value in limits.items():
            self._if_absent[name] = value if name in named else _BEFORE_THEY_WERE_STORED[name]
            self.register_buffer(f"stored_{name}", torch.zeros(()))
            setattr(self, name, value)
        self.register_load_state_dict_pre_hook(_load_into_head)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in vars(self).get("_if_absent", ()):
            self.get_buffer(f"stored_{name}").copy_(torch.tensor(_encode(name, value)))
        super().__setattr__(name, value)

    def _follow_buffers(self) -> None:
        """Take limits that were copied in with the weights, as a collector's workers get them.

        On a GPU that would make the host wait, so there only loading a state dict changes them.
        """
        for name in self._if_absent:
            stored = getattr(self, f"stored_{name}")
            if may_read(stored) and stored.is_cpu and not _private.is_batched(stored):
                own = torch.tensor(_encode(name, getattr(self, name))).to(stored.dtype)
                if not torch.equal(stored, own):
                    vars(self)[name] = _decode(name, stored)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        _watch_for_losses()
        if "_if_absent" not in state:  # pickled before the limits were stored
            limits = {"max_condition": state.get("max_condition")}
            if "epsilon" in state:
                limits = {"clips": True}
            elif "rank" not in state:
                limits["limit"] = state.get("limit", "entries")
            self._store_limits(limits, **limits)

    def take_limits(self, state: dict[str, Any], prefix: str, buffers: dict[str, Tensor]) -> None:
        """Take the limits from ``state``, and add any that it lacks, shaped as in ``buffers``."""
        for name, value in self._if_absent.items():
            key = f"{prefix}stored_{name}"
            if key in state:
                value = _decode(name, state[key])
            else:
                state[key] = torch.full_like(buffers[key], _encode(name, value))
            setattr(self, name, value)


def _load_into_head(
    head: StoresLimits,
    state: dict[str, Any],
    prefix: str,
    metadata: Any,
    strict: bool,
    missing: list[str],
    *_: Any,
) -> None:
    # A partial load may leave out the layers before the head, whose limits must then stay.
    path = prefix.split(".")[:-1]
    while path and path.pop() == "module":
        pass
    parent = "".join(f"{name}." for name in path)
    if state or not any(key.startswith(parent) for key in missing):
        head.take_limits(state, prefix, head.state_dict(prefix=prefix))


def load_into_loss(loss: nn.Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
    """Give each head in a loss's networks the limits of the weights that ``state`` holds for it."""
    for name, params in loss.named_children():
        network = vars(loss).get(name.removeprefix("target_").removesuffix("_params"))
        start = f"{prefix}{name}."
        if isinstance(network, nn.Module) and any(key.startswith(start) for key in state):
            for path, head in network.named_modules(remove_duplicate=False):
                if isinstance(head, StoresLimits):
                    head.take_limits(state, f"{start}{path}.", params.state_dict(prefix=start))


def _hook_loss(owner: nn.Module, name: str, child: nn.Module | None) -> None:
    if not isinstance(child, TensorDictParams) or "_loads_limits" in vars(owner):
        return
    if any(
        key.endswith((".stored_max_condition", ".stored_clips")) for key, _ in child.named_buffers()
    ):
        vars(owner)["_loads_limits"] = True
        owner.register_load_state_dict_pre_hook(load_into_loss)


@cache
def _watch_for_losses() -> None:
    nn.modules.module.register_module_module_registration_hook(_hook_loss)
