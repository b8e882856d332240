"""Log-linear policies (Yuan, Du, Gower, Lazaric and Xiao, 2023), and feature maps for them."""

import math
from collections.abc import Callable

import torch
from torch import Tensor, nn

from torchrl_wpo._checks import check_count, check_positive


class LogLinearPolicy(nn.Module):
    """The logits ``φ(s, a)ᵀθ``. It starts uniform.

    θ is in float64, since growing step sizes soon make logits too large for float32 to tell apart.

    Args:
        features: maps observations to ``φ(s, a)``, ``[*batch, actions, num_features]``. One-hot
            observations are their own features: pass ``torch.nn.Identity()`` and ``num_actions``.
        num_features: the size of the last dimension of ``features``' output.
        num_actions: if given, ``features`` describes the state alone, ``[*batch, num_features]``,
            and each action has its own weights.

    Examples:
        >>> policy = LogLinearPolicy(FourierFeatures(4, 64), 64, num_actions=2)
        >>> policy(torch.randn(5, 4)).shape
        torch.Size([5, 2])
    """

    def __init__(
        self, features: Callable[..., Tensor], num_features: int, *, num_actions: int | None = None
    ) -> None:
        super().__init__()
        check_count(num_features=num_features)
        if num_actions is not None:
            check_count(num_actions=num_actions)
        self.features = features
        shape = (num_features,) if num_actions is None else (num_features, num_actions)
        self.weight = nn.Parameter(torch.zeros(shape, dtype=torch.float64))

    def forward(self, *observations: Tensor) -> Tensor:
        features = self.features(*observations)
        if features.shape[-1] != len(self.weight):
            raise ValueError(
                f"num_features is {len(self.weight)}, but the features' last dimension is "
                f"{features.shape[-1]}."
            )
        return features.to(self.weight.dtype) @ self.weight


class OneHotFeatures(nn.Module):
    """One feature for each state, from its index, ``[*batch]``: the tabular policy."""

    def __init__(self, num_states: int) -> None:
        super().__init__()
        check_count(num_states=num_states)
        self.num_states = num_states

    def forward(self, state: Tensor) -> Tensor:
        return (state.unsqueeze(-1) == torch.arange(self.num_states, device=state.device)).float()


class TableFeatures(nn.Module):
    """Looks up ``[states, actions, d]`` by a one-hot state. The table is in the ``state_dict``."""

    table: Tensor

    def __init__(self, table: Tensor) -> None:
        super().__init__()
        self.register_buffer("table", table.clone())

    def forward(self, state: Tensor) -> Tensor:
        rows = self.table.index_select(0, state.argmax(-1).reshape(-1))
        return rows.reshape(*state.shape[:-1], *self.table.shape[1:])


class FourierFeatures(nn.Module):
    """Random features whose inner product approaches ``exp(−‖x − y‖² / 2·bandwidth²)``.

    They are drawn once, and are part of the ``state_dict``.
    """

    frequency: Tensor
    phase: Tensor

    def __init__(self, in_features: int, num_features: int, *, bandwidth: float = 1.0) -> None:
        super().__init__()
        check_count(in_features=in_features, num_features=num_features)
        check_positive(bandwidth=bandwidth)
        self.register_buffer("frequency", torch.randn(in_features, num_features) / bandwidth)
        self.register_buffer("phase", 2 * math.pi * torch.rand(num_features))

    def forward(self, observation: Tensor) -> Tensor:
        angle = observation.to(self.phase.dtype) @ self.frequency + self.phase
        return math.sqrt(2 / len(self.phase)) * angle.cos()
