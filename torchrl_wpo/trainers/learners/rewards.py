"""What the rewards in replay say of a task before any critic has learned it."""

from typing import NamedTuple

import torch
from torch import Tensor

from torchrl_wpo.agent.actions import ActionWriter
from torchrl_wpo.data.replay import Replay, scattered

_ROWS, _SORTED_ROWS = 2**16, 2**12
_LONGEST_HORIZON = 1000


class Rewards(NamedTuple):
    """They decide where the critics' values start and the unit of α, and not what can be learned.

    Attributes:
        high: a step's reward that 99% of the others do not pass, up to four deviations above
            their mean.
        deviation: the rewards' mean distance from their median. A termination counts as the loss
            of the return that the median reward would give.
        rarity: how far the rewards' standard deviation passes twice their mean distance from the
            median. It is 0 unless a few steps make most of their variance, as in a sparse task.
        reach: the gap between the least and the greatest reward, up to 60 deviations.
        horizon: the discounted number of steps until an episode terminates.
    """

    high: Tensor
    deviation: Tensor
    rarity: Tensor
    reach: Tensor
    horizon: Tensor

    @property
    def spread(self) -> Tensor:
        """A rough measure of how far the returns lie apart."""
        return 2 * self.horizon * (self.deviation + self.rarity) + self.reach

    @property
    def least_radius(self) -> Tensor:
        """Of the critics' range. It has room for the returns to which rare rewards could add up.

        A range that suited only the other targets would leave those rewards to its end bins, from
        which the critics learn far more slowly.
        """
        return self.deviation + 5 * self.horizon * self.rarity


def measure_rewards(replay: Replay, gamma: float) -> Rewards:
    """From n-step transitions. The outer 1% of the rewards count only if no others vary."""
    keys = "steps_to_next_obs", ("next", "reward"), ("next", "terminated")
    rows = replay.columns(_ROWS, *keys)
    steps, reward, terminated = (rows.get(key).flatten().float() for key in keys)
    discounts = steps if gamma == 1 else (1 - gamma ** steps.double()) / (1 - gamma)
    reward = (reward / discounts).float()  # for each step
    some = scattered(_SORTED_ROWS, len(reward), reward.device)
    low, median, high = reward[some].quantile(reward.new_tensor([0.01, 0.5, 0.99]))
    reach = reward.max() - reward.min()
    reward = torch.where(high - low > 1e-6 * median.abs(), reward.clamp(low, high), reward)
    goes_on = gamma * (1 - terminated.sum() / steps.sum())
    horizon = 1 / (1 - goes_on).clamp_min(1 / _LONGEST_HORIZON)
    surprise = reward - gamma * horizon * median * terminated / steps
    deviation = (surprise - surprise[some].median()).abs().mean()
    rarity = (reward.std(correction=0) - 2 * (reward - median).abs().mean()).clamp_min(0)
    high = high.minimum(reward.mean() + 4 * deviation)
    return Rewards(high, deviation, rarity, reach.minimum(60 * deviation), horizon)


def shows_no_goal(replay: Replay, actions: ActionWriter) -> bool:
    """Whether nearly all rewards are one constant, less any charge for the action's square."""
    rows = replay.columns(_ROWS, "action", "steps_to_next_obs", ("next", "reward"))
    rows = rows[(rows["steps_to_next_obs"] == rows["steps_to_next_obs"].max()).flatten()]
    reward = rows["next", "reward"].flatten()
    if (reward == reward.median()).float().mean() > 0.97:
        return True
    charge = actions(rows["action"]).reshape(len(rows), -1).float().square().sum(-1)
    return bool(torch.stack([reward, charge]).corrcoef()[0, 1] < -0.999)
