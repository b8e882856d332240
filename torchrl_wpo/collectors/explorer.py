"""The policy as a collector calls it."""

from tensordict import TensorDictBase
from torch import nn

from torchrl_wpo.envs.agent import Agent

CHOICE = "policy_action"
"""The key of the action as the policy drew it, before it is scaled for the environment."""
LOG_PROB = "policy_log_prob"


class Explorer(nn.Module):
    """Samples an agent's actions, for a collector.

    Args:
        agent: the policy.
        log_prob: record each action's log-probability, for a learner whose policy will have moved.
    """

    def __init__(self, agent: Agent, log_prob: bool = False) -> None:
        super().__init__()
        self.agent = agent
        self.in_keys = agent.observations.keys
        self.out_keys = ["action", CHOICE] + [LOG_PROB] * log_prob

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        # A NaN would crash the sampling here. The check of the batch names it instead.
        observation = self.agent.observations.read(tensordict).nan_to_num(0, 0, 0)
        self.agent.observations.check(observation)
        distribution = self.agent.distribution(observation)
        choice = distribution.sample()
        if LOG_PROB in self.out_keys:
            tensordict.set(LOG_PROB, distribution.log_prob(choice))
        return tensordict.set(CHOICE, choice).set("action", self.agent.actions(choice))
