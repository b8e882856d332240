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


class Normalizer(StoresLimits):
    """Standardises features by the moments of all that :meth:`update` has been given.

    Store raw observations, and standardise them as they are drawn from the replay. A feature that
    has not varied is 0, whatever its value. Beyond 10 standard deviations, the result grows only
    as a logarithm, so that a feature which has hardly moved does not swamp the others when it does.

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
    stored_clips: Tensor

    def __init__(self, size: int, *, epsilon: float = 1e-8, clips: bool | None = None) -> None:
        super().__init__()
        check_positive(epsilon=epsilon)
        self.epsilon = epsilon
        self.register_buffer("count", torch.zeros((), dtype=torch.float64))
        self.register_buffer("mean", torch.zeros(size, dtype=torch.float64))
        self.register_buffer("variance", torch.ones(size, dtype=torch.float64))
        self._store_limits([] if clips is None else ["clips"], clips=bool(clips))

    @property
    def scale(self) -> Tensor:
        return (self.variance + self.epsilon).sqrt().float()

    def forward(self, x: Tensor) -> Tensor:
        mean = self.mean.to(torch.promote_types(x.dtype, torch.float32))
        scores = torch.where(self.variance > 0, (x - mean) / self.scale, 0.0)
        excess = (scores.abs() / _LINEAR_UP_TO).clamp(1.0, _LARGEST_EXCESS).log()
        return scores.clamp(-_LINEAR_UP_TO, _LINEAR_UP_TO) * (1 + (1 - self.stored_clips) * excess)

    @torch.no_grad()
    def update(self, x: Tensor) -> None:
        """Take more observations, ``[..., size]``."""
        if x.shape[-1:] != self.mean.shape:
            raise ValueError(f"It has {len(self.mean)} features, and got shape {list(x.shape)}.")
        x = x.reshape(-1, len(self.mean)).to(self.mean.dtype)
        rows: Any = len(x)
        with ranks.together():
            if ranks.count() > 1:  # some ranks may have no rows
                rows = ranks.total(self.count.new_full((), len(x)))
                mean = ranks.total(x.sum(0)) / rows.clamp_min(1)
                variance = ranks.total((x - mean).square().sum(0)) / rows.clamp_min(1)
            elif rows:
                variance, mean = torch.var_mean(x, 0, correction=0)
            else:
                return
        self.count += rows
        share, shift = rows / self.count.clamp_min(1), mean - self.mean
        self.variance.lerp_(variance + (1 - share) * shift.square(), share)
        self.mean.lerp_(mean, share)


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
            distances = (self._follow(reward, terminated, mask) - self.origin()).abs()
            distances = distances if mask is None else distances.where(mask.unsqueeze(-1), 0.0)
            reach = distances.max().to(self.scale)
        with ranks.together():
            self.scale.clamp_(min=ranks.largest(reach))

    def _follow(self, reward: Tensor, terminated: Tensor, mask: Tensor | None) -> Tensor:
        """Add the rewards to the running returns, and give those as they stand after each step."""
        self.running, returns = self.running.to(reward.device), []
        for time in range(reward.shape[-2]):
            returns.append(self.gamma * self.running + reward[..., time, :])
            running = returns[-1].masked_fill(terminated[..., time, :], 0)
            self.running = (
                running if mask is None else running.where(mask[..., time, None], self.running)
            )
        return torch.stack(returns, -2)

    def origin(self) -> Tensor | float:
        """The return from which ``scale`` is measured."""
        return 0.0
