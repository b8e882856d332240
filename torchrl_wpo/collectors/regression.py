"""Collectors whose ``"rows"`` come with their Q and advantage, for the log-linear regression."""

from abc import ABC, abstractmethod
from collections.abc import Iterator

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor

from torchrl_wpo.agent.agent import Agent
from torchrl_wpo.agent.observations import pushed
from torchrl_wpo.envs.finite_mdp import FiniteMDP
from torchrl_wpo.envs.layout import EnvLayout
from torchrl_wpo.envs.serial import SerialEnvs


class RegressionCollector(ABC):
    """As much of a collector as a run uses. It holds the agent itself, so needs no sync.

    Attributes:
        unit: what ``total_frames`` counts.
    """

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

    def restart(self) -> None:  # noqa: B027
        pass

    def update_policy_weights_(self) -> None:  # noqa: B027
        pass

    def shutdown(self) -> None:  # noqa: B027
        pass


@torch.no_grad()
def policy_table(agent: Agent, mdp: FiniteMDP) -> Tensor:
    """The agent's probabilities in every state of a finite MDP."""
    logits = agent.distribution(mdp.observations).logits
    return logits.double().softmax(-1)


class ExactCollector(RegressionCollector):
    """Each pair with its exact Q and advantage, weighted by its occupancy. It counts 1 frame."""

    unit = "iteration"

    def __init__(self, mdp: FiniteMDP, agent: Agent) -> None:
        self._mdp, self._agent = mdp, agent
        states, actions = mdp.reward.shape
        self._pairs = {
            "observation": mdp.observations.repeat_interleave(actions, 0),
            "action": torch.arange(actions).repeat(states),
        }

    def sample(self) -> TensorDictBase:
        policy = policy_table(self._agent, self._mdp)
        value, action_value = self._mdp.values(policy)
        rows = TensorDict(
            **self._pairs,
            value_target=action_value.reshape(-1, 1),
            advantage=(action_value - value.unsqueeze(-1)).reshape(-1, 1),
            priority_weight=self._mdp.occupancy(policy).flatten(),
            batch_size=[policy.numel()],
        )
        return TensorDict(rows=rows, steps=1)


class UnbiasedCollector(RegressionCollector):
    """The unbiased sampler of Yuan et al. (2023), one sample from each environment in a batch.

    It stops with probability 1−γ to draw a state from the discounted occupancy, and sums the
    rewards over a second such horizon, whose first action is uniform, to estimate Q.

    Args:
        env: the copies of an environment. Their time limits are ignored.
        agent: the policy.
        gamma: the discount, below 1.
        advantage: estimate the advantage. Each sample then adds or takes away twice one return:
            that of the uniform action, or that of the policy's own.
    """

    def __init__(self, env: SerialEnvs, agent: Agent, gamma: float, *, advantage: bool) -> None:
        self._env, self._agent, self._gamma, self._advantage = env, agent, gamma, advantage
        self._layout, self._frames = EnvLayout(env, env.spaces), 0
        self._stacks: list[Tensor] | None = None

    def set_seed(self, seed: int) -> None:
        self._env.set_seed(seed)

    def _flat(self, state: TensorDictBase, stepped: Tensor) -> Tensor:
        """The policy's vector in each copy. The stacks of those that have not stepped stay."""
        read, fields = self._agent.observations, self._env.spaces.fields
        stacks = pushed(fields, self._stacks, self._layout.observations(state))
        for new, old in zip(stacks, self._stacks or stacks, strict=True):
            new[~stepped] = old[~stepped]
        self._stacks = stacks
        return read(*read.select(stacks))

    def _roll(
        self, flat: Tensor, horizons: Tensor, first: Tensor | None = None
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The observations after ``horizons`` steps, the returns, and which did not terminate.

        ``first`` holds the first actions, and −1 where the policy chooses.
        """
        returns, alive = torch.zeros(len(flat)), torch.ones(len(flat), dtype=torch.bool)
        for time in range(int(horizons.max())):
            active = alive & (time < horizons)
            if not active.any():
                break
            seen = flat[active].nan_to_num(0, 0, 0)
            self._agent.observations.check(seen)
            action = torch.zeros_like(horizons)
            action[active] = self._agent.distribution(seen).sample()
            if time == 0 and first is not None:
                action = torch.where(first < 0, action, first)
            state = TensorDict({"_step": active}, len(active))
            self._layout.write_action(state, self._agent.actions(action))
            after = self._env.step(state).get("next")
            reward, _, terminated = self._layout.outcome(after)  # zeros where none was taken
            flat = self._flat(after, active)
            returns += reward
            alive &= ~terminated
            self._frames += int(active.sum())
        return flat, returns, alive

    def sample(self) -> TensorDictBase:
        count, self._frames, read = len(self._env.envs), 0, self._agent.observations
        horizons = torch.empty(2, count).geometric_(1 - self._gamma).long()
        self._stacks = None
        start = self._flat(self._env.reset(), torch.ones(count, dtype=torch.bool))
        observation, _, alive = self._roll(start, horizons[0] - 1)
        observation = torch.where(alive.unsqueeze(-1), observation, start)
        if (allowed := read.mask(observation)) is None:
            action = torch.randint(self._agent.actions.size, (count,))
        else:
            read.check(observation)
            action = allowed.float().multinomial(1).squeeze(-1)
        baseline = (torch.rand(count) < 0.5) & self._advantage
        _, returns, _ = self._roll(
            observation, horizons[1].masked_fill(~alive, 0), action.masked_fill(baseline, -1)
        )
        rows = TensorDict(
            observation=observation,
            action=action,
            value_target=returns.unsqueeze(-1),
            advantage=torch.where(baseline, -2 * returns, 2 * returns).unsqueeze(-1),
            collector={"mask": alive},  # a state past a termination has nothing to fit
            batch_size=[count],
        )
        return TensorDict(rows=rows, steps=self._frames)
