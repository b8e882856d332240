"""The scale of a task's returns, as its rewards show it, and how α follows that."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from tensordict import TensorDictBase
from torch import Tensor

from torchrl_wpo.agent.actions import ActionWriter
from torchrl_wpo.data.replay import scattered
from torchrl_wpo.geometry.shapes import align
from torchrl_wpo.modules.normalizers import LEAST_SCALE
from torchrl_wpo.objectives.critic_objective import LONGEST_HORIZON

_SORTED_ROWS = 2**12
_LEAST_SHARE = 1e-5  # of the returns' spread
_DISCRETE_GAIN = 10
_SLACK = 0.5  # of the entropy below its target, for each continuous dimension
_BOOST_RATE, _LARGEST_BOOST = 0.02, 12  # of log α, in each update and in all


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


def measure_rewards(rows: TensorDictBase, gamma: float) -> Rewards:
    """From n-step transitions. The outer 1% of the rewards count only if no others vary."""
    reward, terminated = rows["next", "reward"], rows["next", "terminated"]
    steps = align(rows["steps_to_next_obs"], reward).expand_as(reward)  # for each of a team
    steps, reward, terminated = (x.flatten().float() for x in (steps, reward, terminated))
    discounts = steps if gamma == 1 else (1 - gamma ** steps.double()) / (1 - gamma)
    reward = (reward / discounts).float()  # for each step
    some = scattered(_SORTED_ROWS, len(reward), reward.device)
    low, median, high = reward[some].quantile(reward.new_tensor([0.01, 0.5, 0.99]))
    reach = reward.max() - reward.min()
    reward = torch.where(high - low > 1e-6 * median.abs(), reward.clamp(low, high), reward)
    goes_on = gamma * (1 - terminated.sum() / steps.sum())
    horizon = 1 / (1 - goes_on).clamp_min(1 / LONGEST_HORIZON)
    surprise = reward - gamma * horizon * median * terminated / steps
    deviation = (surprise - surprise[some].median()).abs().mean()
    rarity = (reward.std(correction=0) - 2 * (reward - median).abs().mean()).clamp_min(0)
    high = high.minimum(reward.mean() + 4 * deviation)
    return Rewards(high, deviation, rarity, reach.minimum(60 * deviation), horizon)


def shows_no_goal(rows: TensorDictBase, actions: ActionWriter) -> bool:
    """Whether nearly all rewards are one constant, less any charge for the action's square."""
    rows = rows[(rows["steps_to_next_obs"] == rows["steps_to_next_obs"].max()).flatten()]
    reward = rows["next", "reward"].flatten()
    if (reward == reward.median()).float().mean() > 0.97:
        return True
    charge = actions(rows["action"]).reshape(len(rows), -1).float().square().sum(-1)
    return bool(torch.stack([reward, charge]).corrcoef()[0, 1] < -0.999)


class TemperatureSchedule:
    """Keeps α in the unit of the rewards, and moves it quickly where Adam would be too late.

    Args:
        loss: holds ``log_alpha``, at first as a share of the returns' spread. If the action has
            discrete parts, their entry is the last.
        dimensions: those of the action's continuous part.
        discrete: whether the action has discrete parts.
    """

    def __init__(self, loss: Any, dimensions: int, discrete: bool) -> None:
        self._loss, self._dimensions, self._discrete = loss, dimensions, discrete
        self._spread = torch.ones((), device=loss.log_alpha.device)
        self._boost = torch.zeros_like(self._spread)

    @property
    def _log_alpha(self) -> Tensor:
        return self._loss.log_alpha.detach().view(-1)

    def follow(self, spread: Tensor) -> None:
        """α keeps its share of the returns' ``spread``.

        The share has a floor, or α would sink while a sparse task gives no reward.
        """
        log_share = (self._log_alpha - self._spread.log()).clamp_min(math.log(_LEAST_SHARE))
        self._spread = spread.clamp_min(LEAST_SCALE)
        self._log_alpha.copy_(log_share + self._spread.log())

    def prevent_collapse(self, entropy: Tensor, updates: int) -> None:
        """Raise α while the continuous ``entropy`` is far below its target, and no longer.

        One large reward can make Q so steep that the policy runs into its bounds. It has no
        gradient there, and would stay even once the critics knew better.
        """
        loss = self._loss
        if self._dimensions and getattr(loss, "entropy_bonus", True) and not loss.fixed_alpha:
            lack = (loss.target_entropy.view(-1)[0] - entropy) / self._dimensions - _SLACK
            boost = self._boost + _BOOST_RATE * updates * lack.clamp(-1, 1)
            before, self._boost = self._boost, boost.clamp(0, _LARGEST_BOOST)
            self._log_alpha[0] += self._boost - before

    @contextmanager
    def amplifying_discrete_steps(self) -> Iterator[None]:
        """The discrete parts' log α moves several times as far as the block's updates move it.

        Logits are drawn to Q/α, and cannot fit it while α is far below the gaps between the
        choices' values. Those gaps differ a hundredfold between tasks.
        """
        log_alpha = self._log_alpha
        before = log_alpha[-1].clone()
        yield
        if self._discrete:
            log_alpha[-1] += ((_DISCRETE_GAIN - 1) * (log_alpha[-1] - before)).clamp(-1, 1)

    def state_dict(self) -> dict[str, Any]:
        return {"scale": self._spread, "boost": self._boost}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._spread = state_dict["scale"].to(self._spread)
        self._boost = state_dict.get("boost", self._boost).to(self._spread)
