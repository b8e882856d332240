"""Stand-ins for a collector, whose batches hold ``"rows"`` for the log-linear regression."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor

from torchrl_wpo.envs.agent import Agent
from torchrl_wpo.envs.finite_mdp import FiniteMDP


class Sampler(ABC):
    """As much of a collector as ``Trainer`` uses. It holds the agent itself, so needs no sync.

    Attributes:
        unit: what ``total_frames`` counts.
    """

    init_random_frames = 0
    unit = "frame"

    @abstractmethod
    def sample(self) -> TensorDictBase: ...

    def __iter__(self) -> Iterator[TensorDictBase]:
        while True:
            with torch.no_grad():
                batch = self.sample()
            yield batch

    def set_seed(self, seed: int) -> None:  # noqa: B027
        pass

    def update_policy_weights_(self) -> None:  # noqa: B027
        pass

    def shutdown(self) -> None:  # noqa: B027
        pass


@torch.no_grad()
def policy_table(agent: Agent) -> Tensor:
    """The agent's probabilities in every state of a finite MDP."""
    logits = agent.distribution(torch.eye(agent.observations.size)).logits
    return logits.double().softmax(-1)


class ExactSampler(Sampler):
    """Each pair with its exact Q and advantage, weighted by its occupancy. It counts 1 frame."""

    unit = "iteration"

    def __init__(self, mdp: FiniteMDP, agent: Agent) -> None:
        self._mdp, self._agent = mdp, agent
        states, actions = mdp.reward.shape
        self._pairs = {
            "observation": torch.eye(states).repeat_interleave(actions, 0),
            "action": torch.arange(actions).repeat(states),
        }

    def sample(self) -> TensorDictBase:
        policy = policy_table(self._agent)
        value, action_value = self._mdp.values(policy)
        rows = TensorDict(
            **self._pairs,
            value_target=action_value.reshape(-1, 1),
            advantage=(action_value - value.unsqueeze(-1)).reshape(-1, 1),
            priority_weight=self._mdp.occupancy(policy).flatten(),
            batch_size=[policy.numel()],
        )
        return TensorDict(rows=rows)


class PaperSampler(Sampler):
    """The unbiased sampler of Yuan et al. (2023), one sample from each environment in a batch.

    It stops with probability 1−γ to draw a state from the discounted occupancy, and sums the
    rewards over a second such horizon, whose first action is uniform, to estimate Q.

    Args:
        envs: Gymnasium environments. Their time limits are ignored.
        agent: the policy.
        gamma: the discount, below 1.
        advantage: estimate the advantage. Each sample then adds or takes away twice one return:
            that of the uniform action, or that of the policy's own.
    """

    def __init__(self, envs: list[Any], agent: Agent, gamma: float, *, advantage: bool) -> None:
        self._envs, self._agent, self._gamma, self._advantage = envs, agent, gamma, advantage
        self._frames = 0

    def set_seed(self, seed: int) -> None:
        for index, env in enumerate(self._envs):
            env.reset(seed=seed + index)

    def _flat(self, observations: list[Any]) -> Tensor:
        return self._agent.observations(torch.stack([torch.as_tensor(x) for x in observations]))

    def _roll(
        self, states: list[Any], horizons: Tensor, first: dict[int, int]
    ) -> tuple[Tensor, Tensor]:
        """Advance ``states`` in place. Returns the summed rewards, and which did not terminate."""
        returns, alive = [0.0] * len(states), [True] * len(states)
        lengths = horizons.tolist()
        for time in range(int(horizons.max())):
            active = [i for i, length in enumerate(lengths) if alive[i] and time < length]
            if not active:
                break
            flat = self._flat([states[i] for i in active]).nan_to_num(0, 0, 0)
            for i, action in zip(
                active, self._agent.distribution(flat).sample().tolist(), strict=True
            ):
                states[i], reward, terminated, *_ = self._envs[i].step(
                    first.get(i, action) if time == 0 else action
                )
                returns[i], alive[i] = returns[i] + float(reward), not terminated
            self._frames += len(active)
        return torch.tensor(returns), torch.tensor(alive)

    def sample(self) -> TensorDictBase:
        count, self._frames = len(self._envs), 0
        horizons = torch.empty(2, count).geometric_(1 - self._gamma).long()
        states = [env.reset()[0] for env in self._envs]
        _, alive = self._roll(states, horizons[0] - 1, {})
        observation = self._flat(states)
        action = torch.randint(self._agent.actions.size, (count,))
        baseline = (torch.rand(count) < 0.5) & self._advantage
        first = {i: int(action[i]) for i in range(count) if not baseline[i]}
        returns, _ = self._roll(states, horizons[1] * alive, first)
        rows = TensorDict(
            observation=observation,
            action=action,
            value_target=returns.unsqueeze(-1),
            advantage=torch.where(baseline, -2 * returns, 2 * returns).unsqueeze(-1),
            collector={"mask": alive},  # a state past a termination has nothing to fit
            batch_size=[count],
        )
        # Trainer counts the frames of a batch by its mask.
        return TensorDict(rows=rows, collector={"mask": torch.ones(self._frames, dtype=torch.bool)})

    def shutdown(self) -> None:
        for env in self._envs:
            env.close()
