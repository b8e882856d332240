"""Exact evaluation of a policy, from a finite MDP's table."""

import torch
from torch import Tensor


class FiniteMDP:
    """A discounted MDP, in float64. Policies are ``[states, actions]`` tables of probabilities.

    Args:
        transition: ``[states, actions, states]``. What a row lacks of 1 terminates.
        reward: the expected reward, ``[states, actions]``.
        start: the start distribution ρ, ``[states]``.
        gamma: the discount, below 1.
    """

    def __init__(self, transition: Tensor, reward: Tensor, start: Tensor, gamma: float) -> None:
        self.transition, self.reward, self.start, self.gamma = transition, reward, start, gamma
        self.optimal_value = self._policy_iteration()

    def _resolvent(self, policy: Tensor) -> Tensor:
        """``I − γP``, for the chain over states."""
        chain = torch.einsum("sa,sat->st", policy, self.transition)
        return torch.eye(len(chain), dtype=chain.dtype) - self.gamma * chain

    def values(self, policy: Tensor) -> tuple[Tensor, Tensor]:
        """V and Q."""
        value = torch.linalg.solve(self._resolvent(policy), (policy * self.reward).sum(-1))
        return value, self.reward + self.gamma * self.transition @ value

    def occupancy(self, policy: Tensor) -> Tensor:
        """The discounted occupancy of each pair, started from uniform pairs."""
        first = torch.full_like(policy, 1 / policy.numel())
        second = self.gamma * torch.einsum("sa,sat->t", first, self.transition)
        later = torch.linalg.solve(self._resolvent(policy).mT, second)
        return (1 - self.gamma) * (first + later.unsqueeze(-1) * policy)

    def gap(self, policy: Tensor) -> float:
        """``V*(ρ) − V^π(ρ)``."""
        return max(self.optimal_value - float(self.start @ self.values(policy)[0]), 0.0)

    def _policy_iteration(self) -> float:
        choices = torch.eye(self.reward.shape[1], dtype=self.reward.dtype)
        best = self.reward.argmax(-1)
        while True:
            value, action_value = self.values(choices[best])
            top, candidate = action_value.max(-1)
            better = top > value + 1e-12 * value.abs().max()  # ties must not swap for ever
            if not better.any():
                return float(self.start @ value)
            best = torch.where(better, candidate, best)
