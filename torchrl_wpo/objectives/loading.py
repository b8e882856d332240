"""Hooks that let each loss load the state dict of the TorchRL loss that it replaces."""

import math
from typing import Any

import torch
from torch import nn

from torchrl_wpo.modules.stored_limits import load_into_loss

_SIDES = ("clip_epsilon_low", "clip_epsilon_high")


def _keep_if_absent(loss: nn.Module, state: dict[str, Any], prefix: str, *children: str) -> None:
    """Let each child that the state says nothing about stay as it is."""
    for name, child in loss.named_children():
        start = f"{prefix}{name}."
        if name.lstrip("_") in children and not any(key.startswith(start) for key in state):
            state.update(child.state_dict(prefix=start))


def _copy_entries(state: dict[str, Any], source: str, target: str) -> None:
    if not any(key.startswith(target) for key in state):
        entries = {key: value for key, value in state.items() if key.startswith(source)}
        state.update({target + key.removeprefix(source): value for key, value in entries.items()})


def accept_sac_state(loss: Any, state: dict[str, Any], prefix: str, *_: Any) -> None:
    """Fill in what ``SACLoss``'s state lacks: KL duals, a control variate, and some targets."""
    if f"{prefix}target_entropy" in state:  # DiscreteSACLoss's name for it
        state[f"{prefix}_target_entropy"] = state.pop(f"{prefix}target_entropy")
    if loss.delay_qvalue:  # CrossQLoss has no targets
        _copy_entries(state, f"{prefix}qvalue_network_", f"{prefix}target_qvalue_network_")
    if loss.delay_actor:
        _copy_entries(state, f"{prefix}actor_network_", f"{prefix}target_actor_network_")
    _keep_if_absent(loss, state, prefix, "kl_penalty", "control_variate", "value_estimator")


def accept_ppo_state(loss: Any, state: dict[str, Any], prefix: str, *_: Any) -> None:
    """Accept ``ClipPPOLoss``'s state, which always has a clipping range, perhaps in two keys."""
    for name in ("actor_network", "critic_network"):  # its names with functional=False
        _copy_entries(state, f"{prefix}{name}.", f"{prefix}{name}_params.")
        for key in [key for key in state if key.startswith(f"{prefix}{name}.")]:
            del state[key]
    load_into_loss(loss, state, prefix)  # its own hook ran before the keys had these names
    if loss.delay_actor:
        _copy_entries(state, f"{prefix}actor_network_", f"{prefix}target_actor_network_")
    _keep_if_absent(loss, state, prefix, "value_estimator")
    if all(prefix + side in state for side in _SIDES):
        state[prefix + "clip_epsilon"] = torch.stack([state.pop(prefix + side) for side in _SIDES])
    if prefix + "clip_epsilon" in state:  # the stored range may have another shape
        loss.clip_epsilon = state[prefix + "clip_epsilon"].tolist()
    state.setdefault(prefix + "clip_epsilon", loss.clip_epsilon.clone())


def omit_unused_clip(loss: Any, state: dict[str, Any], prefix: str, *_: Any) -> None:
    """Leave the clipping range out of the state, unless the user chose one."""
    if (loss.chosen_clip() == math.inf).all():
        del state[prefix + "clip_epsilon"]
