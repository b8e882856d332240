"""The range of a categorical critic, which neither an offset nor freak rewards can blur."""

import torch
from torch import Tensor

from torchrl_wpo.modules.normalizers import RewardScaler

_RECENT_REWARDS = 1024
_RECURRENCES = 5
_LEAST_FENCE = 10  # in spreads of the rewards


class ReturnRange(RewardScaler):
    """Follows the least and the greatest return. ``center`` is their mean and ``scale`` their gap.

    Until an episode terminates, each return begins at the value of earning the median reward for
    ever. So an offset of the rewards moves the centre, and changes nothing else.

    A reward is an *outlier* if it lies further from the median than the rewards' spread could add
    up to in an episode. The outliers on one side count once five have come in the latest half of
    the run, or once a high one ends an episode of several steps, as a goal does. They count until
    that half holds none. Otherwise a target that holds one counts as that end of the range.

    Attributes:
        counts_outliers: whether they always count, as they must where nothing else is paid.

    Examples:
        >>> returns = ReturnRange()
        >>> reward = torch.tensor([[100.0], [100.0], [102.0], [102.0], [1e6]])
        >>> returns.update(reward, terminated=torch.ones(5, 1, dtype=torch.bool))
        >>> returns.center, returns.scale
        (tensor(101.), tensor(2.))
    """

    center: Tensor
    recent: Tensor
    count: Tensor
    terminations: Tensor
    fence: Tensor
    assumed: Tensor
    bounds: Tensor
    outliers_at: Tensor

    def __init__(self, gamma: float = 0.99, *, min_scale: float | None = None) -> None:
        super().__init__(gamma, min_scale=min_scale)
        self._min_scale, self.counts_outliers = float(self.scale), False
        self.register_buffer("center", torch.zeros(()))
        shapes = {
            "recent": (_RECENT_REWARDS,),
            "count": (),  # of the rewards so far
            "terminations": (),
            "fence": (),  # the distance from the median beyond which a reward is an outlier
            "assumed": (),  # what the running returns still hold of the value that they began at
            "bounds": (2, 2),  # the least and the greatest return, without outliers and with them
            "outliers_at": (2, _RECURRENCES),  # the count at the latest low ones and high ones
        }
        for name, shape in shapes.items():
            self.register_buffer(name, torch.zeros(shape, dtype=torch.float64))

    def origin(self) -> Tensor:
        return self.center

    @torch.no_grad()
    def update(self, reward: Tensor, terminated: Tensor, mask: Tensor | None = None) -> None:
        reward = reward.double()
        taken = torch.ones_like(terminated) if mask is None else mask.unsqueeze(-1)
        seen, ends = reward[taken], (terminated & taken).sum()
        if not len(seen):
            return
        is_new = not self.count or bool(ends and not self.terminations)
        self.count += len(seen)
        self.terminations += ends
        self.recent.copy_(torch.cat([self.recent, seen])[-_RECENT_REWARDS:])
        low, median, high = self._quartiles()
        is_new |= self._move_fence(high - low if high > low else median.abs())
        is_outlier = ((reward - median).abs() > self.fence) & (self.fence > 0)

        horizon = 0 if self.terminations or self.gamma == 1 else 1 / (1 - self.gamma)
        rewards = torch.stack([reward.where(~is_outlier, median), reward])
        if self.running.shape != (shape := (*rewards.shape[:-2], 1)):
            self.assumed.copy_(horizon * median)
            self.running = self.assumed.expand(shape).clone()
        elif is_new:
            self.running = self.running[:1].to(reward.device).expand(shape) - self.assumed
            self.running += self.assumed.copy_(horizon * median)
        self.assumed *= self.gamma ** reward.shape[-2]
        returns = self._follow(rewards, terminated, mask)[:, taken]
        if horizon:  # a running return lags behind a policy that improves
            returns = torch.cat([returns, horizon * torch.stack([low, high]).expand(2, 2)], 1)
        if not is_new:
            returns = torch.cat([returns, self.bounds], 1)
        self.bounds.copy_(torch.stack(returns.aminmax(dim=1), 1))

        low, high = (is_outlier & taken & side for side in (reward < median, reward > median))
        found_goal = bool((high & terminated).any() & (self.count > self.terminations))
        ends_of_range = self._count_outliers(int(low.sum()), int(high.sum()), found_goal)
        self.center.copy_(ends_of_range.mean())
        self.scale.copy_(ends_of_range.diff().squeeze().clamp_min(self._min_scale))
        self.scale.clamp_(min=1e-4 * self.center.abs())  # the bins must stay apart in float32

    def _quartiles(self) -> Tensor:
        known = self.recent[-int(self.count.clamp_max(_RECENT_REWARDS)) :].sort().values
        quarter = len(known) // 4
        return known[[quarter, (len(known) - 1) // 2, -1 - quarter]]

    def _move_fence(self, spread: Tensor) -> bool:
        """Return whether it shrank so far that the first few rewards must have held an outlier."""
        steps = (self.count / (self.terminations + 1)).clamp_max(1 / max(1 - self.gamma, 1e-3))
        before, fence = self.fence.clone(), spread * steps.clamp_min(_LEAST_FENCE)
        # Later, rewards that vary less are the work of a better policy.
        self.fence.copy_(fence if self.count <= _RECENT_REWARDS else fence.maximum(before))
        return bool(self.fence < before / 100)

    def _count_outliers(self, lows: int, highs: int, found_goal: bool) -> Tensor:
        """Note a batch's outliers, and return the least and the greatest return that count."""
        news = lows, _RECURRENCES if found_goal else highs
        for times, new in zip(self.outliers_at, news, strict=True):
            was_counted = times[0] > self.count / 2
            times.copy_(torch.cat([times, self.count.expand(new)])[-_RECURRENCES:])
            if was_counted or times[0] > self.count / 2:  # the latest one alone keeps them counted
                times.fill_(times[-1].clone())
        counted = (self.outliers_at > self.count / 2) | self.counts_outliers
        ordinary, whole = self.bounds
        whole.copy_(whole.where(counted[:, -1], ordinary))  # a side that has gone quiet forgets
        return whole.where(counted[:, 0], ordinary)
