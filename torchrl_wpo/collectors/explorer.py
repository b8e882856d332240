"""The policy as a collector calls it."""

from tensordict import TensorDictBase
from torch import Tensor, nn

from torchrl_wpo.envs.agent import MEMORY, RESTART, Agent

CHOICE = "policy_action"
"""The key of the action as the policy drew it, before it is scaled for the environment."""
LOG_PROB = "policy_log_prob"


class Explorer(nn.Module):
    """Samples an agent's actions, for a collector.

    It holds the agent's memory, and needs the environment to mark the start of each episode.

    Args:
        agent: the policy.
        log_prob: record each action's log-probability, for a learner whose policy will have moved.
    """

    def __init__(self, agent: Agent, log_prob: bool = False) -> None:
        super().__init__()
        self.agent = agent
        remembers = bool(agent.memory_size)
        self.in_keys = agent.observations.keys + [RESTART] * remembers
        self.out_keys = ["action", CHOICE] + [LOG_PROB] * log_prob + [MEMORY] * remembers
        self._memory: Tensor | None = None

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        read = self.agent.observations
        arrays = read.arrays(tensordict)
        # A NaN would crash the sampling here. The check of the batch names it instead.
        flat, *images = (x.nan_to_num(0, 0, 0) for x in (read(*arrays), *read.images(*arrays)))
        read.check(flat)
        if size := self.agent.memory_size:
            before = flat.new_zeros(len(flat), size) if self._memory is None else self._memory
            self._memory = before.masked_fill(tensordict.get(RESTART), 0)
            tensordict.set(MEMORY, self._memory)
        distribution, self._memory = self.agent.think(flat, images, self._memory)
        choice = distribution.sample()
        if LOG_PROB in self.out_keys:
            tensordict.set(LOG_PROB, distribution.log_prob(choice))
        return tensordict.set(CHOICE, choice).set("action", self.agent.actions(choice))
