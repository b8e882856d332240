"""Numbers that show why a run fails. They never wait for a GPU, so a graph can hold them."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor

from torchrl_wpo.objectives.value_range import ScalarRange


def norm_of(tensors: Iterable[Tensor | None]) -> Tensor:
    foreach = False if torch.compiler.is_compiling() else None
    return torch.nn.utils.get_total_norm([x for x in tensors if x is not None], foreach=foreach)


def gradient_norms(loss: Any) -> dict[str, Tensor]:
    """Those of the loss's actor and critics, as far as they have a gradient."""
    networks = {"actor": ("actor_network",), "critic": ("qvalue_network", "critic_network")}
    found = {
        f"{name}_grad_norm": [
            weight.grad
            for key, weight in loss.named_parameters()
            if key.startswith(prefixes) and weight.grad is not None
        ]
        for name, prefixes in networks.items()
    }
    return {name: norm_of(gradients) for name, gradients in found.items() if gradients}


@contextmanager
def watching_critics(loss: Any, found: dict[str, Tensor]) -> Iterator[None]:
    """Within it, a loss of ours leaves in ``found`` how its critics' Q compares with its target."""

    @torch.no_grad()
    def note(objective: Any, given: tuple[Tensor, Tensor], _: Tensor) -> None:
        q, target = objective.value(given[0]), given[1]
        found.update(q=q.mean(), td_error=(q - target).abs().mean())
        if isinstance(objective, ScalarRange):
            is_outside = (target - objective.center).abs() > objective.radius
            found["targets_outside"] = is_outside.float().mean()

    objective = getattr(loss, "critic_objective", None)
    with nullcontext() if objective is None else objective.register_forward_hook(note):
        yield
