"""The rules by which a goal task would pay, and end, with another goal."""

from collections.abc import Callable
from typing import Any
from unittest.mock import patch

import gymnasium as gym
import numpy as np
import torch
from torch import Tensor
from torchrl.envs import EnvBase, GymWrapper, ParallelEnv, SerialEnv

from torchrl_wpo.envs.simulator import Simulator
from torchrl_wpo.envs.torchrl_specs import innermost


class Misfit(Exception):
    """The reason why a task's goals cannot be relabelled."""


def _one_task(env: Any) -> Any:
    """The object that has the task's own methods, inside any batch and any transforms."""
    env = innermost(env)
    if isinstance(env, SerialEnv | ParallelEnv):
        return _one_task(env.create_env_fn[0](**env.create_env_kwargs[0]))
    if isinstance(env, Simulator):
        core = getattr(env.env, "unwrapped", env.env)
        return core.env_fns[0]() if hasattr(core, "env_fns") else core
    return env


def _method(task: Any, name: str) -> Callable[..., Any] | None:
    if isinstance(task, gym.Env | GymWrapper):
        return task.get_wrapper_attr(name) if task.has_wrapper_attr(name) else None
    return getattr(task, name, None)


class GoalRules:
    """Calls the task's ``compute_reward`` and any ``compute_terminated``, with an empty ``info``.

    A task that lacks the second is taken to end at its goal once it has been seen to terminate
    with a higher reward than any with which it went on.
    """

    def __init__(self, env: Any) -> None:
        task = _one_task(env)
        if (reward := _method(task, "compute_reward")) is None:
            raise Misfit("the task has no compute_reward")
        self._reward, self._terminated = reward, _method(task, "compute_terminated")
        self._takes_tensors = isinstance(task, EnvBase) and not isinstance(task, GymWrapper)
        self._best = torch.full((2,), -torch.inf)  # of the steps that went on, and that ended

    def _given(self, *goals: Tensor) -> list[Any]:
        return [x if self._takes_tensors else x.numpy(force=True) for x in goals]

    def _paid(self, achieved: Tensor, desired: Tensor) -> Tensor:
        reward = self._reward(*self._given(achieved, desired), np.full(len(achieved), {}))
        return torch.as_tensor(reward).flatten().to(achieved.device, torch.float32)

    def is_met(self, achieved: Tensor, desired: Tensor) -> Tensor:
        """Whether each row pays what the very goal would."""
        return self._paid(achieved, desired).isclose(self._paid(desired, desired), atol=1e-4)

    def outcome(self, achieved: Tensor, desired: Tensor) -> tuple[Tensor, Tensor]:
        """The reward of each row, and whether its goal ends the episode."""
        reward, goals = self._paid(achieved, desired), self._given(achieved, desired)
        if self._terminated is None:
            return reward, self._is_above_all(reward)
        # Gymnasium-Robotics's mazes take one row at a time here, and some then move their own goal.
        with patch.dict(getattr(getattr(self._terminated, "__self__", None), "__dict__", {})):
            ends = [bool(self._terminated(*row, {})) for row in zip(*goals, strict=True)]
        return reward, torch.tensor(ends, dtype=torch.bool, device=achieved.device)

    def _is_above_all(self, reward: Tensor) -> Tensor:
        going_on, ending = self._best.tolist()
        return reward > (going_on if ending > going_on > -torch.inf else torch.inf)

    def failures(self, achieved: Tensor, desired: Tensor, paid: Tensor, ended: Tensor) -> Tensor:
        """Check real steps, and return which of them terminated for another cause than the goal."""
        for index, rewards in enumerate((paid[~ended], paid[ended])):
            self._best[index] = torch.cat([rewards.cpu(), self._best[index, None]]).max()
        try:
            reward, ends = self.outcome(achieved, desired)
        except Exception as error:
            raise Misfit(f"its rules fail on a batch of goals with no info ({error!r})") from error
        if reward.shape != paid.shape:
            raise Misfit("compute_reward does not give one number for each row of a batch")
        if (wrong := ~torch.isclose(reward, paid, rtol=1e-4, atol=1e-5)).any():
            raise Misfit(
                f"compute_reward gives {reward[wrong][0]:g} for a step that paid {paid[wrong][0]:g}"
            )
        if self._terminated is None:
            return ended & ~self._is_above_all(paid)
        if (ends & ~ended).any():
            raise Misfit("compute_terminated ends an episode that went on")
        return ended & ~ends

    def state_dict(self) -> dict[str, Any]:
        return {"best": self._best}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._best = state_dict["best"].cpu()
