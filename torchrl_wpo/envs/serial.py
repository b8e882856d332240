"""Separate environments as one batched TorchRL environment, in which only our own keys appear."""

from collections.abc import Callable, Sequence
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor
from torchrl.data import Categorical, Composite, Unbounded
from torchrl.envs import EnvBase

from torchrl_wpo import _private
from torchrl_wpo.envs import adapters
from torchrl_wpo.envs.spaces import Spaces


def declare_specs(env: EnvBase, spaces: Spaces, *flags: str) -> None:
    """Give a batched environment the specs of our own keys. ``flags`` are further observations."""

    def spec(shape: tuple[int, ...], dtype: str) -> Any:
        if dtype == "bool":
            return Categorical(2, (*env.batch_size, *shape), dtype=torch.bool)
        return Unbounded((*env.batch_size, *shape), dtype=getattr(torch, dtype))

    def composite(keys: Sequence[str], arrays: Sequence[Any], *flags: str) -> Composite:
        specs = {key: spec(x.shape, x.dtype) for key, x in zip(keys, arrays, strict=True)}
        specs |= {key: spec((1,), "bool") for key in flags}
        return Composite(specs, shape=env.batch_size)

    env.observation_spec = composite(spaces.keys, spaces.fields, *flags)
    env.full_action_spec = composite(spaces.action_keys, spaces.action.arrays)
    env.reward_spec = spec((1,), "float64")
    env.done_spec = composite([], [], "done", "terminated")


class SerialEnvs(EnvBase):
    """Steps its copies in turn, and takes each action ``repeat`` times.

    TorchRL's ``SerialEnv`` takes no Gymnasium environment, and its wrapper for one costs several
    times a simple task's step. As there, the masks ``"_step"`` and ``"_reset"`` choose copies.

    Attributes:
        listener: if it is set, it is given a copy's index and its ``infos`` after each frame.
    """

    listener: Callable[[int, Sequence[Any]], None] | None = None

    def __init__(self, envs: Sequence[Any], spaces: Spaces, repeat: int = 1) -> None:
        count = len(envs) or 1  # with no copies, it only describes the spaces
        super().__init__(batch_size=[count])
        self.envs, self.spaces, self._repeat = list(envs), spaces, repeat
        self._adapters = [adapters.make_adapter(env) for env in envs]
        self._arrays = [np.zeros((count, *field.shape), field.dtype) for field in spaces.fields]
        declare_specs(self, spaces)

    def set_seed(self, seed: int, static_seed: bool = False) -> int:
        """Seed every copy, and return the seed with which further copies would go on."""
        # These are the seeds that Gymnasium's vector environments and TorchRL's batches give.
        counts_up = self._repeat == 1 and isinstance(self.envs[0], gym.Env)
        for adapter in self._adapters:
            adapter.seed(seed)
            seed = seed + 1 if counts_up else _private.next_seed(seed)
        return seed

    _set_seed = set_seed

    def seed_next_reset(self, seed: int) -> int:
        """As :meth:`set_seed`, but a Gymnasium task's next episode is that of its seeded reset."""
        for adapter in self._adapters:
            adapter.seed_next_reset(seed)
            seed = seed + 1 if adapter.is_gymnasium else _private.next_seed(seed)
        return seed

    def _chosen(self, mask: Tensor | None) -> Sequence[int]:
        return range(len(self.envs)) if mask is None else np.flatnonzero(mask.numpy()).tolist()

    def _keep(self, index: int, observation: Any) -> None:
        for array, field in zip(self._arrays, self.spaces.fields, strict=True):
            array[index] = adapters.exactly(self._adapters[index].array(observation, field), field)

    def _forbids_more(self, index: int, observation: Any) -> bool:
        """Whether a choice has become forbidden, so that an action may not be repeated."""
        if self._repeat == 1 or (mask := self.spaces.mask) is None:
            return False
        before = [self._arrays[i][index] for i in mask.fields]
        now = [self._adapters[index].array(observation, x) for x in self.spaces.mask_fields]
        was_forbidden, is_forbidden = (
            np.concatenate(arrays, axis=None).take(mask.elements) == mask.forbidding
            for arrays in (before, now)
        )
        return bool((is_forbidden & ~was_forbidden).any())

    def _output(self, **outcome: np.ndarray) -> TensorDict:
        arrays = dict(zip(self.spaces.keys, map(np.copy, self._arrays), strict=True)) | outcome
        return TensorDict({key: torch.from_numpy(x) for key, x in arrays.items()}, self.batch_size)

    def _reset(self, tensordict: TensorDictBase | None, **options: Any) -> TensorDict:
        for index in self._chosen(None if tensordict is None else tensordict.get("_reset", None)):
            self._keep(index, self._adapters[index].reset())
        return self._output()

    def _step(self, tensordict: TensorDictBase) -> TensorDict:
        actions = [tensordict.get(key).numpy() for key in self.spaces.action_keys]
        rewards = np.zeros((len(self.envs), 1))
        done, terminated = np.zeros((2, len(self.envs), 1), bool)
        for index in self._chosen(tensordict.get("_step", None)):
            adapter, values = self._adapters[index], [action[index] for action in actions]
            for _ in range(self._repeat):
                observation, reward, ended, truncated = adapter.step(self.spaces.action, values)
                rewards[index] += reward
                if self.listener is not None:
                    self.listener(index, adapter.infos)
                if ended or truncated or self._forbids_more(index, observation):
                    break
            done[index], terminated[index] = ended or truncated, ended
            self._keep(index, observation)
        return self._output(reward=rewards, done=done, terminated=terminated)
