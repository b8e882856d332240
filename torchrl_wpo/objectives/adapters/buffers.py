"""Statistics that the user updates in a critic, of which TorchRL's losses hold only copies."""

from typing import Any, NamedTuple

import torch
from torch import nn

from torchrl_wpo.modules.normalizers import Normalizer


class Followed(NamedTuple):
    """A buffer of one critic, or of all, by its key among their weights and by its own module."""

    critic: int | slice
    key: tuple[str, ...]
    owner: nn.Module
    in_actor: bool


def normalises_the_batch(layer: nn.Module) -> bool:
    """Know such a layer by the name that torch, TorchRL and most users give to its mean."""
    is_per_sample = isinstance(layer, nn.InstanceNorm1d | nn.InstanceNorm2d | nn.InstanceNorm3d)
    return hasattr(layer, "running_mean") and not is_per_sample


def followed_buffers(actor: nn.Module, critics: Any) -> list[Followed]:
    """Return those of each ``Normalizer``, and of each layer that the actor has too.

    Batch normalisation is left out, since each critic updates its own as it runs.
    """
    shared, found = set(actor.modules()), []
    is_list = isinstance(critics, list | tuple)
    for index, critic in enumerate(critics) if is_list else [(slice(None), critics)]:
        for path, _ in critic.named_buffers(remove_duplicate=False):
            owner = critic.get_submodule(path.rpartition(".")[0])
            is_frozen = not any(True for _ in owner.parameters(recurse=False))
            is_shared = owner in shared and is_frozen and not normalises_the_batch(owner)
            if is_shared or isinstance(owner, Normalizer):
                found.append(Followed(index, tuple(path.split(".")), owner, owner in shared))
    return found


@torch.no_grad()
def copy_into_loss(loss: Any, *_: Any) -> None:
    for critic, key, owner, _in_actor in loss._followed:
        for params in (loss.qvalue_network_params, loss.target_qvalue_network_params):
            # Through .data, since a graph that waits for its backward pass may hold the copy.
            params.get(key).data[critic].copy_(getattr(owner, key[-1]))


@torch.no_grad()
def copy_from_loss(loss: Any, *_: Any) -> None:
    """After loading, the user's modules take what was loaded. The actor's have done so."""
    for critic, key, owner, in_actor in loss._followed:
        if not in_actor:
            index = critic if isinstance(critic, int) else 0
            getattr(owner, key[-1]).copy_(loss.qvalue_network_params.get(key)[index])
