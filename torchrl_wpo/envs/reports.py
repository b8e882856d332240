"""What a batched environment tells of each step for the user's sake, and not to be learned from."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from tensordict import TensorDictBase
from torch import Tensor
from torchrl.envs import EnvBase, GymWrapper, MJLabWrapper, SerialEnv

from torchrl_wpo import _private
from torchrl_wpo._errors import RunError
from torchrl_wpo.envs import info as infos
from torchrl_wpo.envs import masks
from torchrl_wpo.envs.serial import SerialEnvs
from torchrl_wpo.envs.simulator import by_key
from torchrl_wpo.envs.task_reward import listening, task_reward_of
from torchrl_wpo.envs.torchrl_specs import innermost, loses_last_observation
from torchrl_wpo.envs.vector import VectorEnvs

RETURN, LENGTH, SUCCESS = "return", "episode_length", "success"
SUMMED = 2
"""An episode adds up this many of the first columns. Of each other, it keeps the latest value."""
_SUCCESS_KEYS = ("is_success", "success")


def column_names(info_keys: Sequence[str]) -> list[str]:
    return list(dict.fromkeys([RETURN, LENGTH, SUCCESS, *info_keys]))


def _separate_copies(env: EnvBase) -> list[EnvBase]:
    return _private.copies_of(env) if isinstance(env, SerialEnv) and env.ndim == 1 else []


class Reports:
    """Records each step's own reward, its frames and its numbers from ``info``.

    Args:
        env: the batched environment.
        names: the names of the columns, from :func:`column_names`.
        refuses_masks: whether a mask in ``info`` is an error.
    """

    def __init__(self, env: EnvBase, names: Sequence[str], refuses_masks: bool) -> None:
        self._refuses_masks = refuses_masks
        self._env, self._names, self._copies = env, names, env.batch_size.numel()
        self._keys = [(SUMMED, key) for key in reversed(_SUCCESS_KEYS)]
        self._keys += [(i, name) for i, name in enumerate(names) if i > SUMMED]
        tasks = [env.simulator] if isinstance(env, VectorEnvs) else [env]
        tasks = env.envs if isinstance(env, SerialEnvs) else tasks
        self._rewards = list(map(task_reward_of, tasks))
        # For each step, the values of each column that it gave.
        self._steps: list[dict[int, Any]] = []
        self._latest: dict[int, Any] = {}

    @contextmanager
    def recording(self) -> Iterator[None]:
        """Within it, call :meth:`end_step` after each step, before any copy is reset."""
        env = self._env
        with ExitStack() as stack:
            for reward in filter(None, self._rewards):
                stack.enter_context(reward.recording())
            if isinstance(env, SerialEnvs):
                stack.callback(setattr, env, "listener", None)
                env.listener = self._record_copy
            elif isinstance(env, VectorEnvs):
                stack.enter_context(listening(env.simulator, "step", self._record_simulator))
            else:
                core = innermost(env)
                if isinstance(core, GymWrapper | MJLabWrapper):  # they drop the info
                    simulator = _private.wrapped_by(core)
                    stack.enter_context(listening(simulator, "step", self._record_simulator))
                for index, copy in enumerate(map(innermost, _separate_copies(core))):
                    if isinstance(copy, GymWrapper) and not copy.batch_size:
                        listener = partial(self._record_info, index)
                        stack.enter_context(listening(_private.wrapped_by(copy), "step", listener))
                # Fillers take the place of the last values in one that resets itself.
                source = core if loses_last_observation(env) else env
                stack.enter_context(listening(source, _private.STEP, self._record_tensordict))
            yield

    def _read(self, info: Any, read: Callable[[Any, str], Any]) -> Iterator[tuple[int, Any]]:
        if self._refuses_masks and masks.in_info(info) is not None:
            raise RunError(
                "A step's info holds an action mask, and none could be read at the reset. Give it "
                "in the reset's info too, with no wrapper of TorchRL's around a batch of copies, "
                "or put it in the observation."
            )
        for column, key in self._keys:
            try:
                if (value := read(info, key)) is not None:
                    yield column, value
            except infos.NoNumber as error:
                if self._names[column] != SUCCESS:  # which the user has not asked for
                    raise RunError(
                        f"env.info names {key!r}, which must be one number for each copy: got "
                        f"{error.args[0]!r:.60}."
                    ) from None

    def _column(self, column: int, fill: float = math.nan) -> np.ndarray:
        if column not in self._latest:
            self._latest[column] = np.full(self._copies, fill)
        return self._latest[column]

    def _record_copy(self, index: int, sources: Sequence[Any]) -> None:
        self._column(1, 0.0)[index] += 1
        for source in sources:
            self._record_info(index, [source])

    def _record_info(self, index: int, outcome: Sequence[Any]) -> None:
        for column, value in self._read(outcome[-1], infos.number):
            self._column(column)[index] = value

    def _record_simulator(self, outcome: Any) -> None:
        if len(info := by_key(outcome[-1])):
            flags = (torch.as_tensor(flag).bool().flatten() for flag in outcome[2:-1])
            done = torch.stack(list(flags)).any(0)
            self._latest.update(self._read(info, partial(infos.column_of_step, done=done)))

    def _record_tensordict(self, after: TensorDictBase) -> None:
        for source in infos.infos_in(after):
            self._latest.update(self._read(source, partial(infos.column, copies=self._copies)))

    def end_step(self) -> None:
        if isinstance(self._env, SerialEnvs):
            for index, reward in enumerate(self._rewards):
                if reward is not None and (given := reward.take(1)) is not None:
                    self._column(0)[index] = float(given)
        elif self._rewards[0] and (given := self._rewards[0].take(self._copies)) is not None:
            self._latest[0] = given
        self._steps.append(self._latest)
        self._latest = {}

    def take(self, reward: Tensor) -> Tensor:
        """``[copies, steps, columns]`` since the last call, with NaN where no value was given.

        ``reward``, ``[copies, steps]``, is what the environment gave through all its wrappers.
        """
        table = reward.new_full((*reward.shape, len(self._names)), math.nan)
        table[..., 1] = 1
        for time, step in enumerate(self._steps):
            for column, values in step.items():
                table[:, time, column] = torch.as_tensor(values).to(table.device)
        table[..., 0] = reward.where(table[..., 0].isnan(), table[..., 0])
        self._steps.clear()
        return table
