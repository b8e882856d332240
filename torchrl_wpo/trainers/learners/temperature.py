"""What ``alpha_init=auto`` does to α, beside Adam's steps."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from torchrl_wpo.modules.normalizers import LEAST_SCALE

_LEAST_SHARE = 1e-5  # of the returns' spread
_DISCRETE_GAIN = 10
_SLACK = 0.5  # of the entropy below its target, for each continuous dimension
_BOOST_RATE, _LARGEST_BOOST = 0.02, 12  # of log α, in each update and in all


class TemperatureSchedule:
    """Keeps α in the unit of the rewards, and moves it quickly where Adam would be too late.

    Args:
        loss: holds ``log_alpha``. If the action has discrete parts, their entry is the last.
        dimensions: those of the action's continuous part.
        discrete: whether the action has discrete parts.
    """

    def __init__(self, loss: Any, dimensions: int, discrete: bool) -> None:
        self._loss, self._dimensions, self._discrete = loss, dimensions, discrete
        self._spread = torch.tensor(LEAST_SCALE, device=loss.log_alpha.device)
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
        if self._dimensions and loss.entropy_bonus and not loss.fixed_alpha:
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
