"""A finite MDP that is given as arrays."""

from typing import Any

import gymnasium as gym
import numpy as np
from numpy.typing import ArrayLike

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
