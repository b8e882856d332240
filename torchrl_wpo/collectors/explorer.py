"""The policy as a collector calls it."""

from collections.abc import Mapping

import torch
from tensordict import TensorDictBase
from torch import Tensor, nn

from torchrl_wpo.envs.agent import MEMORY, RESTART, Agent
from torchrl_wpo.geometry.shapes import align

CHOICE = "policy_action"
"""The key of the action as the policy drew it, before it is scaled for the environment."""
LOG_PROB = "policy_log_prob"


class Holding:
    """Repeats each action of a warm-up for a random number of steps.

    Fresh draws cancel one another, so they seldom take a slow system far from its start. A run of
    ``n`` steps has a probability in proportion to ``n^-1.5``, so most runs are still short.

    Args:
        steps: the steps of each environment that are left of the warm-up.
        longest: the most steps for which an action is held.
    """

    def __init__(self, steps: int, longest: int) -> None:
        self._steps, self._longest = steps, longest
        self._held: tuple[Tensor, Tensor] | None = None

    def __call__(self, fresh: Tensor) -> Tensor:
        """The action to take in each environment, given a fresh one."""
        if self._steps <= 0:
            return fresh
        self._steps -= 1
        odds = torch.arange(1, self._longest + 1, device=fresh.device) ** -1.5
        action, left = fresh, torch.multinomial(odds, len(fresh), replacement=True)
        if self._held is not None:
            before, remaining = self._held
            action = torch.where(align(remaining > 0, fresh), before, fresh)
            left = torch.where(remaining > 0, remaining - 1, left)
        self._held = action, left
        return action


class Explorer(nn.Module):
    """Samples an agent's actions, for a collector.

    It holds the agent's memory, and needs the environment to mark the start of each episode.

    Args:
        agent: the policy.
        log_prob: record each action's log-probability, for a learner whose policy will have moved.
        holding: repeats the actions of the warm-up.
    """

    def __init__(
        self, agent: Agent, log_prob: bool = False, holding: Holding | None = None
    ) -> None:
        super().__init__()
        self.agent, self._holding = agent, holding
        remembers = bool(agent.memory_size)
        self.in_keys = agent.observations.keys + [RESTART] * remembers
        self.out_keys = ["action", CHOICE] + [LOG_PROB] * log_prob + [MEMORY] * remembers
        self._memory: Tensor | None = None

    def choose(self, row: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """The values of ``out_keys``, from those of ``in_keys``."""
        read, chosen = self.agent.observations, {}
        arrays = [row[key] for key in read.keys]
        # A NaN would crash the sampling here. The check of the batch names it instead.
        flat, *images = (x.nan_to_num(0, 0, 0) for x in (read(*arrays), *read.images(*arrays)))
        read.check(flat)
        if size := self.agent.memory_size:
            before = flat.new_zeros(len(flat), size) if self._memory is None else self._memory
            chosen[MEMORY] = self._memory = before.masked_fill(row[RESTART], 0)
        distribution, self._memory = self.agent.think(flat, images, self._memory)
        choice = distribution.sample()
        if self._holding is not None:
            choice = self._holding(choice)
        if LOG_PROB in self.out_keys:
            chosen[LOG_PROB] = distribution.log_prob(choice)
        return chosen | {CHOICE: choice, "action": self.agent.actions(choice)}

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        return tensordict.update(self.choose(tensordict))
