"""Recording what a task returns, and so its own reward from beneath the wrappers that shape it."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from functools import partial
from typing import Any
from unittest import mock

import gymnasium as gym
import torch
from gymnasium.wrappers import vector as vector_wrappers
from tensordict import TensorDictBase
from torch import Tensor
from torchrl.envs import EnvBase, Transform, TransformedEnv

from torchrl_wpo.envs.simulator import Simulator, layers

_ATTRIBUTE = "torchrl_wpo_task_reward"
_NORMALIZERS = (gym.wrappers.NormalizeReward, vector_wrappers.NormalizeReward)


def listening(
    owner: Any, method: str, listener: Callable[[Any], Any]
) -> AbstractContextManager[Any]:
    """Within it, ``listener`` is given each result of ``owner``'s method.

    A wrapper would hide the attributes of ``owner`` from the user's own wrappers. The method is no
    closure, so that an environment which copies itself to plan ahead goes on to step the copy.
    """
    return mock.patch.object(owner, method, partial(_call, getattr(owner, method), listener))


def _call(method: Any, listener: Callable[[Any], Any], *arguments: Any, **keywords: Any) -> Any:
    listener(result := method(*arguments, **keywords))
    return result


class TaskReward:
    """Adds up a task's rewards, however often its wrappers step it.

    Args:
        task: the environment beneath the wrappers, or ``None`` if a transform calls :meth:`add`.
    """

    def __init__(self, task: Any = None) -> None:
        self._task, self._is_stepped = task, False
        self._rewards: list[Tensor | None] | None = None

    @contextmanager
    def recording(self) -> Iterator[None]:
        self._rewards = []
        try:
            with (
                nullcontext() if self._task is None else listening(self._task, "step", self._record)
            ):
                yield
        finally:
            self._rewards = None

    def _record(self, outcome: Any) -> None:
        self.add(outcome[1])

    def add(self, reward: Any) -> None:
        if self._rewards is not None:
            self._is_stepped = True
            self._rewards.append(None)
            with suppress(TypeError, ValueError, RuntimeError):  # such as a dictionary of terms
                self._rewards[-1] = torch.asarray(reward, dtype=torch.float64, copy=True).flatten()

    def take(self, copies: int) -> Tensor | float | None:
        """The sum since the last call.

        It is ``None`` if the task does not give one number to each copy, as one with several
        objectives does not. A wrapper then says what the reward is.
        """
        given, self._rewards = self._rewards or [], []
        usable = [reward for reward in given if reward is not None and len(reward) == copies]
        return sum(usable, 0.0) if self._is_stepped and len(usable) == len(given) else None


class _PassesRewardOn(Transform):
    def __init__(self, key: Any, reward: TaskReward) -> None:
        super().__init__()
        self._key, self._reward = key, reward

    def _step(self, before: TensorDictBase, after: TensorDictBase) -> TensorDictBase:
        self._reward.add(after.get(self._key))
        return after


def before_wrapping(task: Any) -> tuple[Any, TaskReward | None]:
    """The environment to put inside the wrappers, and what will record its reward."""
    if not isinstance(task, EnvBase):
        return task, _beneath_a_normalizer(task) or TaskReward(task)
    if len(task.reward_keys) != 1:
        return task, None
    reward = TaskReward()
    passing = _PassesRewardOn(task.reward_key, reward)
    return TransformedEnv(task, passing, auto_unwrap=True), reward


def attach(env: Any, reward: TaskReward | None) -> None:
    """Let :func:`task_reward_of` find it from the outermost wrapper."""
    vars(env)[_ATTRIBUTE] = reward


def task_reward_of(env: Any) -> TaskReward | None:
    """``None`` if ``env`` itself gives the task's reward."""
    return vars(env).get(_ATTRIBUTE) or _beneath_a_normalizer(env)


def _beneath_a_normalizer(env: Any) -> TaskReward | None:
    """A reward in units that move with training is no task's own, whoever applied the wrapper."""
    env = env.env if isinstance(env, Simulator) else env
    if not isinstance(env, gym.Env | gym.vector.VectorEnv):
        return None
    found = [layer for layer in layers(env) if isinstance(layer, _NORMALIZERS)]
    return TaskReward(found[-1].env) if found else None
