"""The values of ``algo=``."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torchrl_wpo.agent.agent import Agent
from torchrl_wpo.builders.algorithms import log_linear, off_policy, on_policy
from torchrl_wpo.builders.networks import neural_agent
from torchrl_wpo.collectors.regression import RegressionCollector
from torchrl_wpo.config.schema import Config
from torchrl_wpo.trainers.learners.base import Learner


@dataclass(frozen=True)
class AlgorithmBuilder:
    """How to make one algorithm's parts, and what it can do.

    Attributes:
        make_learner: makes the learner from the config and the agent, on the agent's device.
        actions: the kinds of action that it takes, as ``ActionWriter.kind`` names them.
        off_policy: whether it learns from replay.
        make_agent: makes the policy, from the arguments of :func:`neural_agent`.
        make_collector: makes a collector of its own, from the config, the agent, the run's
            environments and their table. It returns ``None`` where TorchRL's will do.
        needs_table: says, from the config, whether it cannot run without the MDP's table.
    """

    make_learner: Callable[[Config, Agent], Learner]
    actions: tuple[str, ...] = ("continuous", "discrete", "multi-discrete", "hybrid")
    off_policy: bool = False
    make_agent: Callable[[Config, Any, Any, bool], Agent] = neural_agent
    make_collector: Callable[..., RegressionCollector | None] = lambda *arguments: None
    needs_table: Callable[[Any], bool] = lambda cfg: False

    @property
    def neural(self) -> bool:
        """Whether its policy is made by ``network=``, and so can read images."""
        return self.make_agent is neural_agent


_LOG_LINEAR = AlgorithmBuilder(
    log_linear.make_learner,
    actions=("discrete",),
    make_agent=log_linear.make_agent,
    make_collector=log_linear.make_collector,
    needs_table=lambda cfg: cfg.algo.exact,
)
ALGORITHMS = {
    "wpo": AlgorithmBuilder(off_policy.make_wpo, off_policy=True),
    "trpo": AlgorithmBuilder(on_policy.make_npg),
    "npg": AlgorithmBuilder(on_policy.make_npg),
    "sac": AlgorithmBuilder(off_policy.make_sac, actions=("continuous",), off_policy=True),
    "ppo": AlgorithmBuilder(on_policy.make_ppo),
    "log_linear_npg": _LOG_LINEAR,
    "q_npg": _LOG_LINEAR,
}
