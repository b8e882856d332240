"""Modules that split a network's output into a distribution's parameters."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from torchrl_wpo._checks import check_count, check_ratio

_RAW_LIMIT = 1e4
_MIN_SCALE = 1e-4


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


class CholeskyHead(Head):
    """Gives ``loc`` and ``scale_tril`` of a Gaussian with a state-dependent full covariance.

    WPO's step for the factor ``L`` holds ``L⁻¹``, so one ill-conditioned state would dominate
    a batch. This head writes ``L = diag(σ)(I + N)``, with ``N`` strictly lower triangular, and
    softly holds the condition number of each factor to ``√max_condition``.

    Args:
        action_dim: the number of action dimensions, ``d``.
        max_condition: the limit on the condition number of ``L``, whatever the input.

    Examples:
        >>> head = CholeskyHead(3)
        >>> loc, scale_tril = nn.Sequential(nn.Linear(5, head.in_features), head)(torch.ones(5))
        >>> loc.shape, scale_tril.shape
        (torch.Size([3]), torch.Size([3, 3]))
    """

    def __init__(self, action_dim: int, *, max_condition: float = 100.0) -> None:
        check_count(action_dim=action_dim)
        check_ratio(max_condition=max_condition)
        super().__init__(action_dim, action_dim * (action_dim + 1) // 2)
        self.action_dim = action_dim
        self.max_condition = max_condition
        share = math.sqrt(max_condition)
        # The singular values of I + N multiply to 1, and their squares sum to d + ‖N‖². By the
        # AM-GM inequality, its condition number κ then obeys (κ + 1/κ)/2 ≤ (1 + ‖N‖²/d)^(d/2).
        self._max_square_norm = action_dim * (((share + 1 / share) / 2) ** (2 / action_dim) - 1)

    def forward(self, output: Tensor) -> tuple[Tensor, Tensor]:
        loc, raw = self._split(output)
        d = self.action_dim
        raw = raw.clamp(-_RAW_LIMIT, _RAW_LIMIT)
        # Each entry lands once in the lower triangle, without the cost of a scatter.
        square = torch.cat([raw[..., d:], raw.flip(-1)], -1).unflatten(-1, (d, d))

        log_scale = _scale(square.diagonal(dim1=-2, dim2=-1)).log()
        scale = _within_ratio(log_scale, math.sqrt(self.max_condition), -1).exp()

        # Over √d, the noise that a row's entries send to the network does not grow with d.
        lower = square.tril(-1) / math.sqrt(d)
        fullness = lower.square().sum((-2, -1), keepdim=True) / self._max_square_norm
        unit = lower * (1 + fullness).rsqrt() + torch.eye(d, dtype=raw.dtype, device=raw.device)
        return loc, scale.unsqueeze(-1) * unit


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
    """Gives a Beta's two concentrations. Above 2, the cross term has a finite variance."""

    def __init__(self, action_dim: int) -> None:
        super().__init__(action_dim, action_dim)

    def forward(self, output: Tensor) -> tuple[Tensor, Tensor]:
        first, second = self._split(output)
        return 2 + _scale(first), 2 + _scale(second)


class LogitsHead(Head):
    """Gives a categorical distribution's ``logits``."""

    def forward(self, output: Tensor) -> tuple[Tensor]:
        return (output,)
