"""Finding an environment's table of transitions, and trusting it only if it describes the task."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from gymnasium import wrappers

from torchrl_wpo.envs import gym_spaces
from torchrl_wpo.envs.finite_mdp import FiniteMDP, FiniteMDPEnv
from torchrl_wpo.envs.spaces import Mask

# These change no observation, action or reward. Values are defined without a time limit.
_HARMLESS = (
    wrappers.TimeLimit,
    wrappers.OrderEnforcing,
    wrappers.PassiveEnvChecker,
    wrappers.RecordEpisodeStatistics,
    wrappers.RecordVideo,
    wrappers.RenderCollection,
)
_TRIAL_STEPS = 3000
_LEAST_CHANCE = 1e-11

Outcomes = list[tuple[float, int, float, bool]]  # probability, next state, reward, terminated


class NoTable(Exception):
    """The message says why the environment's table cannot be used."""


class UntrustedTable(NoTable):
    """It has a table, which may not be its task's."""


def masks_by_state(env: Any) -> tuple[list[bool], ...]:
    """Each state's mask, from a method ``action_mask(state)`` such as Taxi's, if there is one."""
    space, mask_of = env.observation_space, getattr(env.unwrapped, "action_mask", None)
    is_plain = all(type(wrapper) in _HARMLESS for wrapper in gym_spaces.wrappers(env))
    if not (is_plain and hasattr(env.unwrapped, "P") and isinstance(space, gym.spaces.Discrete)):
        return ()
    return tuple(np.array(mask_of(x), bool).tolist() for x in range(space.n)) if mask_of else ()


def read_mdp(
    env: Any, gamma: float, max_entries: float = math.inf, mask: Mask | None = None
) -> FiniteMDP:
    """The MDP of a :class:`FiniteMDPEnv`, or of an environment like Gymnasium's toy-text ones.

    It takes some random steps in ``env``, to test the table. ``mask`` is the policy's.
    """
    core = env.unwrapped if isinstance(env, gym.Env) else None
    own = isinstance(core, FiniteMDPEnv)
    if not (own or (hasattr(core, "P") and hasattr(core, "initial_state_distrib"))):
        raise NoTable("it publishes none. Try env.name=FrozenLake-v1, or a FiniteMDPEnv")
    assert core is not None
    for wrapper in gym_spaces.wrappers(env):
        if type(wrapper) not in _HARMLESS:
            raise UntrustedTable(f"the wrapper {type(wrapper).__name__} may change its task")
    spaces = env.observation_space, env.action_space
    if not all(isinstance(space, gym.spaces.Discrete) and not space.start for space in spaces):
        raise NoTable("its states and actions are not both Discrete, from 0")
    states, actions = (int(space.n) for space in spaces)
    if states * actions * states > max_entries:
        raise NoTable("its table is too large")
    if mask is not None and not mask.by_state:
        raise NoTable("it does not give the mask of every state")
    masks = None if mask is None else torch.tensor(mask.by_state)
    outcomes, start = _arrays(core) if own else _toy_text(core, states, actions)
    _check_against_steps(env, outcomes, start)
    transition, reward = np.zeros((states, actions, states)), np.zeros((states, actions))
    if isinstance(core, FiniteMDPEnv):
        transition, reward = core.transitions, core.rewards
    else:
        for pair in np.ndindex(states, actions):
            for probability, after, gain, terminated in outcomes(*pair):
                reward[pair] += probability * gain
                if not terminated:
                    transition[pair][after] += probability
    return FiniteMDP(
        torch.tensor(transition), torch.tensor(reward), torch.tensor(start), gamma, masks
    )


def _arrays(env: Any) -> tuple[Callable[..., Outcomes], np.ndarray]:
    def outcomes(state: int, action: int) -> Outcomes:
        row, reward = env.transitions[state, action], env.rewards[state, action]
        return [(row[after], after, reward, False) for after in row.nonzero()[0].tolist()]

    return outcomes, env.start


def _toy_text(env: Any, states: int, actions: int) -> tuple[Callable[..., Outcomes], np.ndarray]:
    try:
        table = {
            pair: [(float(p), int(s), float(r), bool(t)) for p, s, r, t in env.P[pair[0]][pair[1]]]
            for pair in np.ndindex(states, actions)
        }
        start = np.array(env.initial_state_distrib, np.float64).reshape(states)
    except (LookupError, TypeError, ValueError):
        raise NoTable(
            "its P[state][action] is no list of (probability, state, reward, terminated). "
            "Give arrays to a FiniteMDPEnv"
        ) from None
    sums = [start.sum(), *(sum(row[0] for row in rows) for rows in table.values())]
    if not np.allclose(sums, 1, atol=1e-5):
        raise UntrustedTable("its probabilities do not sum to 1")
    return lambda *pair: table[pair], start


def _check_against_steps(
    env: gym.Env, outcomes: Callable[..., Outcomes], start: np.ndarray
) -> None:
    """A subclass, or an option, may make ``step`` or ``reset`` depart from the table."""
    from scipy.special import bdtrc  # only a finite MDP should wait for it

    seen: dict[Any, Counter[Any]] = defaultdict(Counter)
    choices = np.random.default_rng(0).integers(env.action_space.n, size=_TRIAL_STEPS)  # type: ignore[attr-defined]
    env.reset(seed=0)
    over = True
    for time, action in enumerate(choices.tolist()):
        if over or time % 100 == 0:
            state = int(env.reset()[0])
            seen[None][state] += 1
        after, reward, terminated, truncated, _ = env.step(action)
        seen[state, action][int(after), np.float32(reward).item(), bool(terminated)] += 1
        state, over = int(after), terminated or truncated
    for pair, counts in seen.items():
        chances: dict[Any, float] = defaultdict(float, enumerate(start) if pair is None else ())
        if pair is not None:
            for probability, after, reward, terminated in outcomes(*pair):
                chances[after, np.float32(reward).item(), terminated] += probability
        # The chance, by the table, that each outcome occurs at least as often as it did.
        tails = (bdtrc(n - 1, counts.total(), min(chances[x], 1)) for x, n in counts.items())
        if min(tails) < _LEAST_CHANCE:
            where = f"action {pair[1]} in state {pair[0]}" if pair else "reset()"
            raise UntrustedTable(f"{where} does not do what its table says")
