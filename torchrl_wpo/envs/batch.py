"""The user's environments as one TorchRL environment, in which only our own keys appear."""

from abc import abstractmethod
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor
from torchrl.data import Categorical, Composite, Unbounded
from torchrl.envs import EnvBase

from torchrl_wpo import _private
from torchrl_wpo.envs import lanes
from torchrl_wpo.envs.spaces import Spaces
from torchrl_wpo.envs.torchrl_specs import innermost

HOST = torch.device("cpu")


class Step(NamedTuple):
    """What a step gives. Each tensor has one row for each copy."""

    observations: list[Tensor]
    reward: Tensor
    terminated: Tensor
    truncated: Tensor


class Batch(EnvBase):
    """Copies of an environment. Collectors use it as an ``EnvBase``, and others call it directly.

    Attributes:
        envs: the user's own objects, which it closes.
        borrowed: whether the user will close them instead.
        count: the number of copies.
        home: the device of the tensors that it takes and gives when it is called directly.
        completed: which copies have ended an episode for a collector since all were reset.
    """

    def __init__(
        self, envs: Sequence[Any], spaces: Spaces, count: int, home: torch.device = HOST
    ) -> None:
        super().__init__(batch_size=[count])
        self.envs, self.spaces, self.count = list(envs), spaces, count
        self._names, self.borrowed, self.home = spaces.keys, False, home
        self.completed = torch.zeros(count, dtype=torch.bool, device=home)

        def spec(shape: tuple[int, ...], dtype: str) -> Any:
            if dtype == "bool":
                return Categorical(2, (count, *shape), dtype=torch.bool)
            return Unbounded((count, *shape), dtype=getattr(torch, dtype))

        specs = [spec(field.stacked_shape, field.dtype) for field in spaces.fields]
        self.observation_spec = Composite(dict(zip(self._names, specs, strict=True)), shape=[count])
        self.action_spec = spec(spaces.action.shape, spaces.action.dtype)
        self.reward_spec = spec((1,), "float64")
        self.done_spec = Composite(
            done=spec((1,), "bool"), terminated=spec((1,), "bool"), shape=[count]
        )

    @abstractmethod
    def seed_copies(self, seed: int) -> int:
        """Seed every copy, and return the seed with which further copies would go on."""

    @abstractmethod
    def begin(self, which: Tensor | None = None) -> list[Tensor]:
        """Start new episodes in the copies ``which``, or in all. Returns every observation."""

    @abstractmethod
    def advance(self, action: Tensor, which: Tensor | None = None) -> Step:
        """Step the copies ``which``, or all. The others' rows mean nothing."""

    def _set_seed(self, seed: int | None) -> None:
        if seed is not None:
            self.seed_copies(seed)

    def _reset(self, tensordict: TensorDictBase | None, **options: Any) -> TensorDictBase:
        which = None if tensordict is None else tensordict.get("_reset", None)
        observations = self.begin(None if which is None else which.flatten())
        return TensorDict(dict(zip(self._names, observations, strict=True)), self.batch_size)

    def _step(self, tensordict: TensorDictBase) -> TensorDictBase:
        observations, reward, terminated, truncated = self.advance(tensordict.get("action"))
        done = terminated | truncated
        values = dict(zip(self._names, observations, strict=True))
        values |= {"reward": reward[:, None], "done": done[:, None]}
        return TensorDict(values | {"terminated": terminated[:, None]}, self.batch_size)

    def close(self, *, raise_if_closed: bool = False) -> None:
        envs, self.envs, self.is_closed = self.envs, [], True
        with ExitStack() as stack:  # one that fails to close must not leave the rest open
            for env in () if self.borrowed else envs:
                stack.callback(lanes.close, env)


class SerialEnvs(Batch):
    """Separate environments, stepped in turn. Each action is taken ``repeat`` times."""

    def __init__(self, envs: Sequence[Any], spaces: Spaces, repeat: int = 1) -> None:
        super().__init__(envs, spaces, len(envs))
        self._lanes, self._repeat = [lanes.make_lane(env) for env in envs], repeat
        self._arrays = [np.zeros((len(envs), *field.shape), field.dtype) for field in spaces.fields]
        # These are the seeds that Gymnasium's vector environments and TorchRL's batches give.
        self._counts_up = repeat == 1 and isinstance(envs[0], gym.Env)

    def seed_copies(self, seed: int) -> int:
        for lane in self._lanes:
            lane.seed(seed)
            seed = seed + 1 if self._counts_up else _private.next_seed(seed)
        return seed

    def _chosen(self, which: Tensor | None) -> Sequence[int]:
        return range(self.count) if which is None else which.numpy().nonzero()[0].tolist()

    def _keep(self, index: int, observation: Any) -> None:
        for array, field in zip(self._arrays, self.spaces.fields, strict=True):
            array[index] = self._lanes[index].array(observation, field)

    def _forbids_more(self, index: int, observation: Any) -> bool:
        """Whether a choice has become forbidden, so that an action may not be repeated."""
        if self._repeat == 1 or (mask := self.spaces.mask) is None:
            return False
        now = self._lanes[index].array(observation, self.spaces.fields[mask])
        return bool((self._arrays[mask][index] & (now == 0)).any())

    def _observations(self) -> list[Tensor]:
        return [torch.from_numpy(array.copy()) for array in self._arrays]

    def begin(self, which: Tensor | None = None) -> list[Tensor]:
        for index in self._chosen(which):
            self._keep(index, self._lanes[index].reset())
        return self._observations()

    def advance(self, action: Tensor, which: Tensor | None = None) -> Step:
        kind, rewards = self.spaces.action, np.zeros(self.count)
        arrays = [array.numpy() for array in kind.unpacked(action)]
        terminated, truncated = np.zeros((2, self.count), bool)
        for index in self._chosen(which):
            values = [array[index] for array in arrays]
            for _ in range(self._repeat):
                observation, reward, ended, cut = self._lanes[index].step(kind, values)
                rewards[index] += reward
                if ended or cut or self._forbids_more(index, observation):
                    break
            terminated[index], truncated[index] = ended, cut
            self._keep(index, observation)
        return Step(self._observations(), *map(torch.from_numpy, (rewards, terminated, truncated)))


class OwnBatch(Batch):
    """A TorchRL environment that has a batch of its own, and resets its copies as they end.

    With ``stays``, its tensors stay on its device. Otherwise they are brought to the host.
    """

    def __init__(self, env: EnvBase, spaces: Spaces, stays: bool = False) -> None:
        keys = lanes.keys_of(spaces.action, env)
        device = env.device or env.full_action_spec[keys[0]].device or HOST
        super().__init__([env], spaces, env.batch_size.numel(), device if stays else HOST)
        self._action_keys, self._action_device, self._shape = keys, device, env.batch_size
        self._outcomes, self._ends_whole = lanes.Outcomes(env), len(env.reset_keys) == 1
        self._layout = [
            (field, (self.count, *field.shape), getattr(torch, field.dtype))
            for field in spaces.fields
        ]

    def seed_copies(self, seed: int) -> int:
        return self.envs[0].set_seed(seed)

    def _observations(self, state: TensorDictBase) -> list[Tensor]:
        arrays = []
        for field, shape, dtype in self._layout:
            array = state.get(field.path, None)
            array = field.pick(state) if array is None else array  # which names what is missing
            array = array.detach() if array.requires_grad else array
            array = array.to(self.home, dtype, copy=True)
            arrays.append(array if array.shape == shape else array.reshape(shape))
        return arrays

    def begin(self, which: Tensor | None = None) -> list[Tensor]:
        if which is None:
            (env,) = self.envs
            # A stateless environment that is not told the batch's size gives all copies one start.
            sized = not innermost(env).batch_locked
            self._state = env.reset(TensorDict({}, self._shape, env.device) if sized else None)
        return self._observations(self._state)

    def advance(self, action: Tensor, which: Tensor | None = None) -> Step:
        (env,) = self.envs
        action = action.reshape((*self._shape, *action.shape[1:])).to(self._action_device)
        for key, array in zip(self._action_keys, self.spaces.action.unpacked(action), strict=True):
            self._state.set(key, array)
        step = env.step(self._state)
        after = step.get("next")
        # Copied before the reset, which a simulator may do in place.
        observations = self._observations(after)
        reward, terminated, truncated = (x.flatten().to(self.home) for x in self._outcomes(after))
        result = Step(observations, reward.to(torch.float64, copy=True), terminated, truncated)
        self._state = env.step_mdp(step)
        if not self._ends_whole or (terminated | truncated).any():
            self._state = env.maybe_reset(self._state)
        return result
