"""The policy as a collector calls it."""

from tensordict import TensorDictBase
from torch import nn

from torchrl_wpo.envs.agent import Agent

CHOICE = "policy_action"
"""The key of the action as the policy drew it, before it is scaled for the environment."""


class Explorer(nn.Module):
    """Samples an agent's actions, for a collector."""

    def __init__(self, agent: Agent) -> None:
        super().__init__()
        self.agent = agent
        self.in_keys = agent.observations.keys
        self.out_keys = [agent.actions.key, CHOICE]

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        # A NaN would crash the sampling here. The check of the batch names it instead.
        observation = self.agent.observations.read(tensordict).nan_to_num(0, 0, 0)
        choice = self.agent.distribution(observation).sample()
        return tensordict.set(CHOICE, choice).set(self.out_keys[0], self.agent.actions(choice))
