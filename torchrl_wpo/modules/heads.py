"""Modules that split a network's output into a distribution's parameters."""

import math
from collections.abc import Sequence
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from torchrl_wpo._checks import check_choice, check_count, check_ratio
from torchrl_wpo.modules.distributions import FORBIDDEN
from torchrl_wpo.modules.stored_limits import LIMITS, StoresLimits

_RAW_LIMIT = 1e4
_MIN_SCALE = 1e-4
# The least eigenvalue, as a share of their sum, that a Cholesky factorisation surely survives.
_FLOAT32_FLOOR, _FLOAT64_FLOOR = 5e-5, 1e-12


def _scale(raw: Tensor) -> Tensor:
    """A positive scale that is about 1 at 0."""
    return F.softplus(raw + math.log(math.e - 1)) + _MIN_SCALE


def _soft_limit(logs: Tensor, ratio: float) -> Tensor:
    """Hold logarithms softly within ``±log(ratio)/2``."""
    limit = math.log(ratio) / 2
    return limit * (logs / limit).tanh()


def _within_ratio(logs: Tensor, ratio: float, dim: int) -> Tensor:
    """Draw logarithms softly towards their mean, so that none differ by over ``log(ratio)``."""
    centre = logs.mean(dim, keepdim=True)
    return centre + _soft_limit(logs - centre, ratio)


class Head(nn.Module):
    """A head. The network before it must have ``in_features`` outputs."""

    def __init__(self, *sizes: int) -> None:
        super().__init__()
        self._sizes = list(sizes)
        self.in_features = sum(sizes)

    def _split(self, output: Tensor) -> tuple[Tensor, ...]:
        if output.shape[-1] != self.in_features:
            raise ValueError(
                f"{type(self).__name__} needs {self.in_features} features (its in_features), "
                f"but the network gave {output.shape[-1]}."
            )
        return output.to(torch.promote_types(output.dtype, torch.float32)).split(self._sizes, -1)


class CholeskyHead(Head, StoresLimits):
    """Gives ``loc`` and ``scale_tril`` of a Gaussian with a state-dependent full covariance.

    WPO's step for the factor ``L`` holds ``L⁻¹``, so one ill-conditioned state would dominate
    a batch. This head holds the condition number of ``L`` below ``max_condition``, whatever its
    input. The network gives ``A = diag(σ)(I + N)``, where ``N`` is strictly lower triangular.

    Both keywords decide what the network's weights mean, so they are part of the state dict, and
    loading one replaces them. One that lacks them, as those of version 0.3 do, means ``"entries"``
    and 100, except for a keyword that you give.

    Args:
        action_dim: the number of action dimensions, ``d``.

    Keyword Args:
        max_condition: the limit κ on the condition number of ``L``. It defaults to 30, or to 100
            with ``limit="entries"``.
        limit: how that limit is kept. The default, ``"spectrum"``, adds about ``‖A‖²/κ²`` to each
            eigenvalue of ``AAᵀ``, and so reaches any covariance that is well within the limit.
            ``"entries"`` takes ``L = A`` and bounds σ's spread and ``N``'s norm, which leaves a
            large covariance almost diagonal.

    Examples:
        >>> head = CholeskyHead(3)
        >>> loc, scale_tril = nn.Sequential(nn.Linear(5, head.in_features), head)(torch.ones(5))
        >>> loc.shape, scale_tril.shape
        (torch.Size([3]), torch.Size([3, 3]))
    """

    max_condition: float
    limit: str

    def __init__(
        self,
        action_dim: int,
        *,
        max_condition: float | None = None,
        limit: Literal["entries", "spectrum"] | None = None,
    ) -> None:
        check_count(action_dim=action_dim)
        super().__init__(action_dim, action_dim * (action_dim + 1) // 2)
        self.action_dim = action_dim
        given = {"max_condition": max_condition, "limit": limit}
        named = {name: value for name, value in given.items() if value is not None}
        limits: dict[str, Any] = {"max_condition": 100.0 if limit == "entries" else 30.0}
        limits |= {"limit": "spectrum"} | named
        check_ratio(max_condition=limits["max_condition"])
        check_choice("limit", limits["limit"], *LIMITS)
        self._store_limits(named, **limits)

    def forward(self, output: Tensor) -> tuple[Tensor, Tensor]:
        self._follow_buffers()
        loc, raw = self._split(output)
        d = self.action_dim
        raw = raw.clamp(-_RAW_LIMIT, _RAW_LIMIT)
        # Each entry lands once in the lower triangle, without the cost of a scatter.
        square = torch.cat([raw[..., d:], raw.flip(-1)], -1).unflatten(-1, (d, d))
        scale = _scale(square.diagonal(dim1=-2, dim2=-1))
        # Over √d, the noise that a row's entries send to the network does not grow with d.
        lower = square.tril(-1) / math.sqrt(d)
        identity = torch.eye(d, dtype=raw.dtype, device=raw.device)
        if self.limit == "spectrum":
            return loc, self._floored(scale.unsqueeze(-1) * (lower + identity), identity)
        share = math.sqrt(self.max_condition)
        scale = _within_ratio(scale.log(), share, -1).exp()
        # The singular values of I + N multiply to 1, and their squares sum to d + ‖N‖². By the
        # AM-GM inequality, its condition number κ then obeys (κ + 1/κ)/2 ≤ (1 + ‖N‖²/d)^(d/2).
        max_square_norm = d * (((share + 1 / share) / 2) ** (2 / d) - 1)
        fullness = lower.square().sum((-2, -1), keepdim=True) / max_square_norm
        return loc, scale.unsqueeze(-1) * (lower * (1 + fullness).rsqrt() + identity)

    def _floored(self, factor: Tensor, identity: Tensor) -> Tensor:
        """The Cholesky factor of ``AAᵀ``, once a floor is under its eigenvalues.

        ``AAᵀ/‖A‖²`` has eigenvalues between 0 and 1, so a floor of ``1/(κ² − 1)`` is enough. It
        is raised by 2% to cover rounding.
        """
        floor = max(1.02 / (self.max_condition**2 - 1), _FLOAT64_FLOOR)
        norm = factor.square().sum((-2, -1), keepdim=True).sqrt()
        unit = factor / norm
        unit = unit if floor >= _FLOAT32_FLOOR else unit.double()
        with torch.autocast(unit.device.type, enabled=False):
            # The plain cholesky would make the host wait for a GPU.
            root = torch.linalg.cholesky_ex(unit @ unit.mT + floor * identity.to(unit.dtype)).L
        # A floor that is large, as it is for κ near 1, must not make the policy wide.
        return root.to(factor.dtype) * (norm / math.sqrt(1 + floor * self.action_dim))


class LowRankHead(Head, StoresLimits):
    """Gives ``loc``, ``scale`` and ``factor`` of a :class:`LowRankNormal`.

    Its covariance is a diagonal plus rank ``r``, so its cost grows only linearly with the number
    of actions. The factor is ``U = diag(σ)W``, and the norm of ``W`` is held softly.

    Args:
        action_dim: the number of action dimensions, ``d``.
        rank: ``r``, the number of directions in which the actions vary together.

    Keyword Args:
        max_condition: the limit on how much wider the policy is in such a direction than the
            diagonal alone would make it. It is part of the state dict, and loading one replaces it.

    Examples:
        >>> head = LowRankHead(5, rank=2)
        >>> [tuple(x.shape) for x in head(torch.zeros(head.in_features))]
        [(5,), (5,), (5, 2)]
    """

    max_condition: float

    def __init__(self, action_dim: int, rank: int, *, max_condition: float = 100.0) -> None:
        check_count(action_dim=action_dim, rank=rank)
        check_ratio(max_condition=max_condition)
        if rank > action_dim:
            raise ValueError(
                f"rank must be at most the number of actions, {action_dim}, got {rank}."
            )
        super().__init__(action_dim, action_dim, action_dim * rank)
        self.action_dim, self.rank = action_dim, rank
        self._store_limits(["max_condition"], max_condition=max_condition)

    def forward(self, output: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        self._follow_buffers()
        loc, raw, entries = self._split(output)
        scale = _scale(raw.clamp(-_RAW_LIMIT, _RAW_LIMIT))
        entries = entries.clamp(-_RAW_LIMIT, _RAW_LIMIT) / math.sqrt(self.rank)
        fullness = entries.square().sum(-1, keepdim=True) / (self.max_condition**2 - 1)
        # Each column is stored whole, which suits a processor's vector instructions.
        columns = entries.unflatten(-1, (self.rank, self.action_dim))
        return loc, scale, (columns * (scale * (1 + fullness).rsqrt()).unsqueeze(-2)).mT


class MixtureHead(Head):
    """Gives ``logits``, ``loc`` and ``scale`` of a mixture of diagonal Gaussians.

    Where a narrow component overlaps a wide one, the noise of WPO's step grows as ``1/σ²``. And a
    component with no weight is never sampled, so nothing stops it from narrowing. This head
    softly holds both the weights and the scales within a ratio.

    Args:
        action_dim: the number of action dimensions.
        num_components: the number of Gaussians.
        max_odds: the largest ratio between two components' weights.
        max_scale_ratio: the largest ratio between their scales, in each action dimension.

    Examples:
        >>> head = MixtureHead(3, num_components=2)
        >>> [tuple(x.shape) for x in head(torch.zeros(head.in_features))]
        [(2,), (2, 3), (2, 3)]
    """

    def __init__(
        self,
        action_dim: int,
        *,
        num_components: int = 4,
        max_odds: float = 50.0,
        max_scale_ratio: float = 4.0,
    ) -> None:
        check_count(action_dim=action_dim, num_components=num_components)
        check_ratio(max_odds=max_odds, max_scale_ratio=max_scale_ratio)
        super().__init__(num_components, *[num_components * action_dim] * 2)
        self.num_components = num_components
        self.max_odds, self.max_scale_ratio = max_odds, max_scale_ratio
        self._shape = (num_components, action_dim)

    def forward(self, output: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        logits, loc, raw = self._split(output)
        logits = _soft_limit(logits, self.max_odds)
        log_scale = _scale(raw).log().unflatten(-1, self._shape)
        scale = _within_ratio(log_scale, self.max_scale_ratio, -2).exp()
        return logits, loc.unflatten(-1, self._shape), scale


class GaussianHead(Head):
    """Gives ``loc`` and ``scale``, both from the network."""

    def __init__(self, action_dim: int) -> None:
        super().__init__(action_dim, action_dim)

    def forward(self, output: Tensor) -> tuple[Tensor, Tensor]:
        loc, raw = self._split(output)
        return loc, _scale(raw)


class SharedScaleHead(Head):
    """Gives ``loc`` from the network, and a learned ``scale`` that is the same in every state."""

    def __init__(self, action_dim: int, log_scale: float) -> None:
        super().__init__(action_dim)
        self.log_scale = nn.Parameter(torch.full((action_dim,), log_scale))

    def forward(self, output: Tensor) -> tuple[Tensor, Tensor]:
        return output, self.log_scale.exp().expand_as(output)


class BetaHead(Head):
    """Gives ``concentration1`` and ``concentration0`` of a ``Beta``.

    Both stay above 2, where WPO's projected step has a finite variance.

    Args:
        action_dim: the number of action dimensions.

    Examples:
        >>> head = BetaHead(3)
        >>> torch.distributions.Beta(*head(torch.zeros(head.in_features))).mean
        tensor([0.5000, 0.5000, 0.5000])
    """

    def __init__(self, action_dim: int) -> None:
        check_count(action_dim=action_dim)
        super().__init__(action_dim, action_dim)

    def forward(self, output: Tensor) -> tuple[Tensor, Tensor]:
        first, second = self._split(output)
        return 2 + _scale(first), 2 + _scale(second)


class LogitsHead(Head):
    """Gives a categorical distribution's ``logits``."""

    def forward(self, output: Tensor) -> tuple[Tensor]:
        return (output,)


class ChoicesHead(Head):
    """Gives the ``logits`` of several choices as one matrix, whose short rows are padded."""

    places: Tensor
    padding: Tensor

    def __init__(self, classes: Sequence[int]) -> None:
        super().__init__(sum(classes))
        counts, column = torch.tensor(classes).unsqueeze(-1), torch.arange(max(classes))
        places = counts.cumsum(0) - counts + column.minimum(counts - 1)
        self.register_buffer("places", places, persistent=False)
        self.register_buffer("padding", column >= counts, persistent=False)

    def padded(self, values: Tensor) -> Tensor:
        """``[..., choices, most classes]``, from a logit or flag for each class of each choice."""
        rows = values.index_select(-1, self.places.flatten()).unflatten(-1, self.places.shape)
        if rows.dtype == torch.bool:  # ONNX cannot fill booleans
            return rows & ~self.padding
        return rows.masked_fill(self.padding, FORBIDDEN)

    def forward(self, output: Tensor) -> tuple[Tensor]:
        return (self.padded(self._split(output)[0]),)


class JoinedHead(Head):
    """Gives each of several heads its share of the input, and returns all their outputs."""

    def __init__(self, *heads: Any) -> None:
        super().__init__(*(head.in_features for head in heads))
        self.heads = nn.ModuleList(heads)

    def forward(self, output: Tensor) -> tuple[Tensor, ...]:
        given = [head(x) for head, x in zip(self.heads, self._split(output), strict=True)]
        return tuple(x for own in given for x in ((own,) if isinstance(own, Tensor) else own))
