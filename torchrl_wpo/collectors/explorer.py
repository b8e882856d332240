"""The policy as a collector calls it."""

from collections.abc import Mapping

from tensordict import TensorDictBase
from torch import Tensor, nn

from torchrl_wpo.agent.agent import MEMORY, RESTART, Agent
from torchrl_wpo.collectors.search import HeldActions, SparseRewardSearch

CHOICE = "policy_action"
"""The key of the action as the policy drew it, before it is scaled for the environment."""


class Explorer(nn.Module):
    """Samples an agent's actions, for a collector.

    It holds the agent's memory, and needs the environment to mark the start of each episode.

    Args:
        agent: the policy.
        log_prob: record each action's log-probability, for a learner whose policy will have moved.
        search: says when random actions take the place of the agent's.
    """

    def __init__(
        self, agent: Agent, log_prob: bool = False, search: SparseRewardSearch | None = None
    ) -> None:
        super().__init__()
        self.agent, self.search, self._holding = agent, search, HeldActions()
        remembers = bool(agent.memory_size)
        self.in_keys = agent.observations.keys + [RESTART] * remembers
        self.out_keys = ["action", CHOICE] + agent.log_prob_keys * log_prob + [MEMORY] * remembers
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
        distribution, self._memory = self.agent.distributions(flat, images, self._memory)
        choice = self.agent.sample(distribution)
        if self.search is not None and self.search.active:
            choice = self._holding(self.agent.actions.uniform_like(choice))
        if self.agent.log_prob_keys[0] in self.out_keys:
            chosen |= self.agent.log_probs(distribution, choice)
        return chosen | {CHOICE: choice, "action": self.agent.actions(choice)}

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        return tensordict.update(self.choose(tensordict))
