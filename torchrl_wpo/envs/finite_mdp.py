"""A finite MDP that is given as arrays: as an environment, and for exact evaluation."""

from typing import Any

import gymnasium as gym
import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from torchrl_wpo._checks import check_count

_SUM_TOLERANCE = 1e-5


class FiniteMDPEnv(gym.Env):
    """A Gymnasium environment that follows a table, and observes its state's index.

    Args:
        transitions: ``[S, A, S]``, the probability of each next state. Each row sums to 1.
        rewards: ``[S, A]``.
        features: ``[S, A, d]``, for a log-linear policy. Without them, that policy is tabular.
        start: ``[S]``, the distribution of the first state. It is uniform by default.

    Keyword Args:
        horizon: the steps after which an episode is cut short. Exact solutions ignore it.

    Examples:
        >>> env = FiniteMDPEnv([[[0, 1]], [[1, 0]]], [[0.0], [1.0]], start=[0, 1])
        >>> env.reset(seed=0)
        (1, {})
        >>> env.step(0)
        (0, 1.0, False, False, {})
    """

    def __init__(
        self,
        transitions: ArrayLike,
        rewards: ArrayLike,
        features: ArrayLike | None = None,
        start: ArrayLike | None = None,
        *,
        horizon: int = 200,
    ) -> None:
        check_count(horizon=horizon)
        table = _array("transitions", transitions, [None, None, None])
        states, actions, _ = table.shape
        table = _array("transitions", table, [states, actions, states])
        self.transitions = _distributions("transitions", table)
        self.rewards = _array("rewards", rewards, [states, actions])
        self.features = None
        if features is not None:
            self.features = _array("features", features, [states, actions, None])
        first = np.full(states, 1 / states) if start is None else _array("start", start, [states])
        self.start, self.horizon = _distributions("start", first), horizon
        self.observation_space = gym.spaces.Discrete(states)
        self.action_space = gym.spaces.Discrete(actions)

    def _draw(self, probabilities: np.ndarray) -> int:
        sums = probabilities.cumsum()
        return int(sums.searchsorted(self.np_random.random() * sums[-1], side="right"))

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[int, dict[str, Any]]:
        super().reset(seed=seed)
        self._state, self._time = self._draw(self.start), 0
        return self._state, {}

    def step(self, action: Any) -> tuple[int, float, bool, bool, dict[str, Any]]:
        reward = float(self.rewards[self._state, action])
        self._state, self._time = self._draw(self.transitions[self._state, action]), self._time + 1
        return self._state, reward, False, self._time >= self.horizon, {}


_SHAPES = {"transitions": "[S, A, S]", "rewards": "[S, A]", "features": "[S, A, d]", "start": "[S]"}


def _array(name: str, values: ArrayLike, shape: list[int | None]) -> np.ndarray:
    """``None`` in ``shape`` allows any length."""
    array = np.asarray(values, dtype=np.float64)
    sizes = zip(array.shape, shape, strict=False)
    if array.ndim != len(shape) or not array.size or any(n not in (None, m) for m, n in sizes):
        known = f", with S = {shape[0]} states" if shape[0] else ""
        raise ValueError(f"{name} must have shape {_SHAPES[name]}{known}, got {list(array.shape)}.")
    if not np.isfinite(array).all():
        raise ValueError(f"{name} holds a NaN or an infinity.")
    return array


def _distributions(name: str, array: np.ndarray) -> np.ndarray:
    """Rows that sum to 1 in float64, from rows that may have been rounded to float32."""
    if (array < 0).any():
        raise ValueError(f"{name} holds a negative probability.")
    sums = array.sum(-1, keepdims=True)
    worst = np.unravel_index(np.abs(sums - 1).argmax(), sums.shape)
    if abs(sums[worst] - 1) > _SUM_TOLERANCE:
        row = str([int(index) for index in worst[:-1]]) if array.ndim > 1 else ""
        raise ValueError(f"{name}{row} must sum to 1, and sums to {sums[worst]:.6g}.")
    return array / sums


class FiniteMDP:
    """A discounted MDP, in float64. Policies are ``[states, actions]`` tables of probabilities.

    Args:
        transition: ``[states, actions, states]``. What a row lacks of 1 terminates.
        reward: the expected reward, ``[states, actions]``.
        start: the start distribution ρ, ``[states]``.
        gamma: the discount, below 1.
        masks: ``[states, actions]``, the actions that a policy is allowed, if it reads a mask.

    Attributes:
        observations: the vector that a policy reads in each state.
    """

    def __init__(
        self,
        transition: Tensor,
        reward: Tensor,
        start: Tensor,
        gamma: float,
        masks: Tensor | None = None,
    ) -> None:
        self.transition, self.reward, self.start, self.gamma = transition, reward, start, gamma
        self.observations, self._open = torch.eye(len(reward)), torch.ones_like(reward).bool()
        if masks is not None:
            self.observations, self._open = torch.cat([self.observations, masks], 1), masks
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
        best = self.reward.where(self._open, -torch.inf).argmax(-1)
        while True:
            value, action_value = self.values(choices[best])
            top, candidate = action_value.where(self._open, -torch.inf).max(-1)
            better = top > value + 1e-12 * value.abs().max()  # ties must not swap for ever
            if not better.any():
                return float(self.start @ value)
            best = torch.where(better, candidate, best)
