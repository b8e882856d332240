"""Running scales of observations and rewards, so that one config suits every task.

Under ``torch.distributed``, each update takes in the rows of every rank.
"""

from typing import Any

import torch
from torch import Tensor, nn

from torchrl_wpo._checks import check_positive
from torchrl_wpo._torch import ranks
from torchrl_wpo.modules.stored_limits import StoresLimits

LEAST_SCALE = 1e-8
_LINEAR_UP_TO = 10.0
_LARGEST_EXCESS = 1e37  # a score may overflow
_POWERS = 64  # of 4, centred on 1, among which distances are counted
# Shares of the readings. They differ, so that a feature near one does not keep starting again.
_BULK, _NEARLY_ALL = 0.9, 0.95


def _power_of(distance: Tensor) -> Tensor:
    """The index of the least power of 4 that is above ``distance``."""
    exponent = distance.float().frexp().exponent.long()
    return ((exponent + 1 + _POWERS) // 2).clamp(0, _POWERS - 1)


class Normalizer(StoresLimits):
    """Standardises features by the moments of the bulk of what :meth:`update` has been given.

    Store raw observations, and standardise them as they are drawn from the replay. A feature that
    has not varied is 0, whatever its value. Beyond 10 standard deviations, the result grows ever
    more slowly, so that a feature which has hardly moved does not swamp the others when it does.

    The moments leave out a reading that is many times further from the feature's first median than
    nine tenths of those that differ from that median. So a faulty reading does not shrink the
    others to nothing, and a flag that is seldom set still has a scale.

    Args:
        size: the number of features, in the last dimension.

    Keyword Args:
        epsilon: added to each variance. A feature whose own is far smaller is lost.
        clips: hold the result at ±10, in place of that logarithm. It is part of the state dict, and
            one that lacks it, as those of version 0.3 do, means ``True`` unless you give it.

    Examples:
        >>> normalizer = Normalizer(1)
        >>> normalizer.update(torch.tensor([[1.0], [5.0]]))
        >>> normalizer(torch.tensor([7.0]))
        tensor([2.])
    """

    count: Tensor
    mean: Tensor
    variance: Tensor
    origin: Tensor
    distances: Tensor
    flattens: Tensor
    stored_clips: Tensor

    def __init__(self, size: int, *, epsilon: float = 1e-8, clips: bool | None = None) -> None:
        super().__init__()
        check_positive(epsilon=epsilon)
        self.epsilon = epsilon
        self.register_buffer("count", torch.zeros((), dtype=torch.float64))
        self.register_buffer("mean", torch.zeros(size, dtype=torch.float64))
        self.register_buffer("variance", torch.ones(size, dtype=torch.float64))
        self._store_limits([] if clips is None else ["clips"], clips=bool(clips))
        self._add_later_buffers()
        self.flattens.fill_(1)

    def _add_later_buffers(self) -> None:
        for name, value in later_buffers(dict(self.named_buffers()), "").items():
            self.register_buffer(name, value)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if not hasattr(self, "distances"):  # it was pickled before they were counted
            self._add_later_buffers()

    def take_limits(self, state: dict[str, Any], prefix: str, buffers: dict[str, Tensor]) -> None:
        super().take_limits(state, prefix, buffers)
        if f"{prefix}variance" in state and f"{prefix}distances" not in state:
            state |= later_buffers(state, prefix)

    @property
    def scale(self) -> Tensor:
        return (self.variance + self.epsilon).sqrt().float()

    def forward(self, x: Tensor) -> Tensor:
        mean = self.mean.to(torch.promote_types(x.dtype, torch.float32))
        scores = torch.where(self.variance > 0, (x - mean) / self.scale, 0.0)
        excess = (scores.abs() / _LINEAR_UP_TO).clamp(1.0, _LARGEST_EXCESS).log()
        growth = (1 - self.stored_clips) * torch.where(
            self.flattens > 0, (1 + excess).log(), excess
        )
        return scores.clamp(-_LINEAR_UP_TO, _LINEAR_UP_TO) * (1 + growth)

    @torch.no_grad()
    def update(self, x: Tensor, *, outliers: bool = False) -> None:
        """Take more observations, ``[..., size]``. With ``outliers``, none is left out."""
        if x.shape[-1:] != self.mean.shape:
            raise ValueError(f"It has {len(self.mean)} features, and got shape {list(x.shape)}.")
        x = x.reshape(-1, len(self.mean)).to(self.mean.dtype)
        rows: Any = len(x)
        with ranks.together():
            if not rows and ranks.count() == 1:
                return
            x, is_spoiled = (x, None) if outliers else self._bulk_of(x)
            if ranks.count() > 1:  # some ranks may have no rows
                rows = ranks.total(self.count.new_full((), len(x)))
                mean = ranks.total(x.sum(0)) / rows.clamp_min(1)
                variance = ranks.total((x - mean).square().sum(0)) / rows.clamp_min(1)
            else:
                variance, mean = torch.var_mean(x, 0, correction=0)
        self.count += rows
        share, shift = rows / self.count.clamp_min(1), mean - self.mean
        if is_spoiled is not None:
            share = share.where(~is_spoiled, 1)
        self.variance.lerp_(variance + (1 - share) * shift.square(), share)
        self.mean.lerp_(mean, share)

    def _bulk_of(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """``x`` with the origin in place of each outlier, and the features that must start again.

        Those took in outliers while the readings were too few to tell them from the bulk.
        """
        median = x.median(0).values if len(x) else torch.full_like(self.mean, -torch.inf)
        self.origin.copy_(self.origin.where(self.count > 0, ranks.largest(median)))
        distance = (x - self.origin).abs()
        new = torch.zeros_like(self.distances)
        new.scatter_add_(1, _power_of(distance).T, (distance > 0).T.to(new.dtype))
        self.distances += ranks.total(new)
        deviation = self.variance.sqrt() * (self.count > 0)
        is_spoiled = deviation > _LINEAR_UP_TO * self._fence(_NEARLY_ALL)
        is_near = (x - self.mean).abs() <= _LINEAR_UP_TO * deviation.masked_fill(is_spoiled, 0)
        return x.where(is_near | ~(distance > self._fence(_BULK)), self.origin), is_spoiled

    def _fence(self, share: float) -> Tensor:
        """4 to 16 times the distance within which that share of the counted readings lie."""
        within = self.distances.cumsum(-1)
        power = (within < share * within[:, -1:]).sum(-1) + 1
        is_known = (within[:, -1] > 0) & (power < _POWERS)
        return torch.where(is_known, 4.0 ** (power - _POWERS // 2).double(), torch.inf)


def later_buffers(state: dict[str, Tensor], prefix: str) -> dict[str, Tensor]:
    """What a normaliser's state lacks before version 0.5, given its moments.

    ``distances`` counts the readings by their distance from ``origin``. ``flattens`` says whether a
    far result grows as the logarithm of a logarithm, and not as a plain one.
    """
    count, mean, variance = (state[prefix + name] for name in ("count", "mean", "variance"))
    readings = (count.unsqueeze(-1) * (variance > 0)).unsqueeze(-1).float()
    powers = nn.functional.one_hot(_power_of(variance.sqrt()), _POWERS)
    flattens = torch.zeros_like(count, dtype=torch.float32)
    buffers = {"origin": mean.clone(), "distances": readings * powers, "flattens": flattens}
    return {prefix + name: value for name, value in buffers.items()}


class RewardScaler(nn.Module):
    """Divides rewards by the largest discounted return so far, which puts Q near ``[−1, 1]``.

    Store raw rewards, and scale them as they are drawn from the replay, since the scale grows. Or
    give the scaler to a ``CategoricalObjective``, and leave the rewards as they are.

    Args:
        gamma: the discount.
        min_scale: the scale until a return exceeds it. Without it, a ``CategoricalObjective`` adds
            room for the entropy bonus to the scale. With it, the scale alone sets the range.

    Examples:
        >>> scaler = RewardScaler(gamma=0.5)
        >>> scaler.update(torch.tensor([[2.0], [3.0], [1.0]]), torch.tensor([[False]] * 3))
        >>> scaler(torch.tensor([2.0]))  # the largest return was 2/2 + 3
        tensor([0.5000])
    """

    scale: Tensor

    def __init__(self, gamma: float = 0.99, *, min_scale: float | None = None) -> None:
        super().__init__()
        if not 0 <= gamma <= 1:
            raise ValueError(f"gamma must be between 0 and 1, got {gamma}.")
        self.gamma, self.has_min_scale = gamma, min_scale is not None
        min_scale = LEAST_SCALE if min_scale is None else min_scale
        check_positive(min_scale=min_scale)
        self.register_buffer("scale", torch.tensor(float(min_scale)))
        self.running = torch.zeros(())  # each environment's return; no state dict holds it

    def forward(self, reward: Tensor) -> Tensor:
        return reward / self.scale

    @torch.no_grad()
    def update(self, reward: Tensor, terminated: Tensor, mask: Tensor | None = None) -> None:
        """Take a collector's next batch. Both are ``[*environments, time, 1]``.

        Do not pass ``done``: Q goes on through a time limit, so the return must too. Steps at which
        ``mask``, ``[*environments, time]``, is false are passed over.
        """
        if reward.ndim < 2 or reward.shape[-1] != 1 or reward.shape != terminated.shape:
            raise ValueError(
                "reward and terminated must both have shape [*environments, time, 1], got "
                f"{list(reward.shape)} and {list(terminated.shape)}."
            )
        shape = (*reward.shape[:-2], 1)
        reach = torch.zeros_like(self.scale)
        if reward.numel():  # with no rows, it still takes part in the ranks' exchange
            if self.running.shape != shape:  # other environments than before
                self.running = reward.new_zeros(shape)
            self.running, returns = self.running.to(reward.device), []
            taken = torch.ones_like(terminated) if mask is None else mask.unsqueeze(-1)
            for time in range(reward.shape[-2]):
                latest, is_taken = (
                    self.gamma * self.running + reward[..., time, :],
                    taken[..., time, :],
                )
                returns.append(latest.where(is_taken, 0.0))
                running = latest.masked_fill(terminated[..., time, :], 0)
                self.running = running.where(is_taken, self.running)
            reach = torch.stack(returns).abs().max().to(self.scale)
        with ranks.together():
            self.scale.clamp_(min=ranks.largest(reach))
