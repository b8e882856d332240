"""The policy as a collector calls it."""

import torch
from tensordict import TensorDictBase
from torch import Tensor, nn

from torchrl_wpo.agent.agent import MEMORY, RESTART, Agent
from torchrl_wpo.agent.observations import pushed
from torchrl_wpo.collectors.search import Search
from torchrl_wpo.envs.layout import EnvLayout, with_batch_of

CHOICE = "policy_action"
"""The key of the action as the policy drew it, before it is scaled for the environment."""
SEARCHED = "searched"
"""The key of whether the search has acted in a step's episode, if the run has a search."""
PREFIX = "torchrl_wpo_"
"""It keeps what the policy records apart from the keys of the user's environment."""


class Explorer(nn.Module):
    """Samples an agent's actions, and records what a learner needs of each step.

    Args:
        agent: the policy.
        layout: where the environment keeps its observations and its action.
        log_prob: record each action's log-probability, for a learner whose policy will have moved.
        search: puts random actions in the place of some of the agent's.

    Attributes:
        last_step: the TensorDict in which it last acted, and where the step's outcome then lands.
        out_keys: the keys of what it records. Each starts with ``PREFIX``.
    """

    def __init__(
        self,
        agent: Agent,
        layout: EnvLayout,
        log_prob: bool = False,
        search: Search | None = None,
    ) -> None:
        super().__init__()
        self.agent, self.layout, self.search = agent, layout, search
        self._log_prob = log_prob
        keys = [*layout.spaces.keys, CHOICE]
        if log_prob:
            keys += agent.log_prob_keys
        if agent.memory_size:
            keys += [MEMORY, RESTART]
        if search is not None:
            keys.append(SEARCHED)
        self.out_keys = [PREFIX + key for key in keys]
        self.last_step: TensorDictBase | None = None
        self._stacks: list[Tensor] | None = None
        self._memory: Tensor | None = None

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        agent, read, spaces = self.agent, self.agent.observations, self.layout.spaces
        arrays = self.layout.observations(tensordict)
        if agent.has_past or self.search is not None:
            starts = arrays[0].new_ones(len(arrays[0]), dtype=torch.bool)
            if self.last_step is not None:
                _, starts, _ = self.layout.outcome(self.last_step.get("next"))
            arrays = self._stacks = pushed(spaces.fields, self._stacks, arrays, starts)
        self.last_step = tensordict
        record = dict(zip(spaces.keys, arrays, strict=True))

        arrays = read.select(arrays)
        # A NaN would crash the sampling here. The check of the batch names it instead.
        flat, *images = (x.nan_to_num(0, 0, 0) for x in (read(*arrays), *read.images(*arrays)))
        read.check(flat)
        if agent.memory_size:
            if self._memory is None:
                self._memory = flat.new_zeros(len(flat), agent.memory_size)
            record[RESTART] = starts.unsqueeze(-1)
            record[MEMORY] = self._memory = self._memory.masked_fill(record[RESTART], 0)
        distributions, self._memory = agent.distributions(flat, images, self._memory)
        choice = agent.sample(distributions)
        if self.search is not None:
            fresh = agent.actions.random_like(choice)
            choice, record[SEARCHED] = self.search(choice, fresh, starts)
        record[CHOICE] = choice
        if self._log_prob:
            record |= agent.log_probs(distributions, choice)

        for key, value in record.items():
            tensordict.set(PREFIX + key, with_batch_of(tensordict, value))
        return self.layout.write_action(tensordict, agent.actions(choice))
