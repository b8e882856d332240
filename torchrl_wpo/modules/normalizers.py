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
        reward = self._counted(reward, mask)
        shape = (*reward.shape[:-2], 1)
        if reward.numel() and self.running.shape != shape:  # other environments than before
            self.running = reward.new_zeros(shape)
        self.running = self.running.to(reward.device)
        reach, returns = torch.zeros_like(self.scale), []
        if reward.numel():  # with no rows, it still takes part in the ranks' exchange
            steps = zip(reward.unbind(-2), terminated.unbind(-2), strict=True)
            for time, (earned, ended) in enumerate(steps):
                latest = self.gamma * self.running + earned
                running = latest.masked_fill(ended, 0)
                if mask is not None:
                    latest = latest.where(mask[..., time, None], self.origin())
                    running = running.where(mask[..., time, None], self.running)
                returns.append(latest)
                self.running = running
            reach = (torch.stack(returns) - self.origin()).abs().max().to(self.scale)
        with ranks.together():
            self.scale.clamp_(min=ranks.largest(reach))

    def origin(self) -> Tensor | float:
        """The return from which ``scale`` is measured."""
        return 0.0

    def _counted(self, reward: Tensor, mask: Tensor | None) -> Tensor:
        return reward


class ReturnRange(RewardScaler):
    """A range for a categorical critic that neither an offset nor one freak reward can blur.

    The returns lie within ``scale`` of ``center``. If all rewards have one sign, no return is
    nearer to 0 than the reward that is nearest, so that reward is the centre. Otherwise 0 is. The
    highest reward so far counts as the second highest, and the lowest as the second lowest.

    Examples:
        >>> returns = ReturnRange()
        >>> reward = torch.tensor([[100.0], [100.0], [102.0], [102.0], [1e6]])
        >>> returns.update(reward, terminated=torch.ones(5, 1, dtype=torch.bool))
        >>> returns.center, returns.scale
        (tensor(100.), tensor(2.))
    """

    center: Tensor
    extremes: Tensor

    def __init__(self, gamma: float = 0.99, *, min_scale: float | None = None) -> None:
        super().__init__(gamma, min_scale=min_scale)
        self.register_buffer("center", torch.zeros(()))
        # The two highest of the rewards' negatives, and the two highest of the rewards.
        self.register_buffer("extremes", torch.full((2, 2), torch.finfo(torch.float32).min))

    def origin(self) -> Tensor:
        return self.center

    def _counted(self, reward: Tensor, mask: Tensor | None) -> Tensor:
        with ranks.together():
            seen = ranks.gathered((reward if mask is None else reward[mask]).flatten()).to(
                self.extremes
            )
        candidates = torch.cat([self.extremes, torch.stack([-seen, seen])], 1)
        second = self.extremes.copy_(candidates.topk(2).values)[:, 1]
        low, high = torch.where(second.sum() >= 0, second, 0.0)  # else fewer than three are known
        center = torch.zeros_like(low).clamp(-low, high)
        # What the range has reached stays in it. Its bins must also stay apart in float32.
        moved = torch.where(self.center == 0, 0.0, (self.center - center).abs())
        self.scale.add_(moved).clamp_(min=1e-4 * center.abs())
        self.center.copy_(center)
        return reward.clamp(-low, high)
