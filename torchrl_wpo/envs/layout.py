"""Where the TensorDicts of a batched environment hold what the trainer reads and writes."""

from contextlib import AbstractContextManager
from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor
from torchrl.envs import EnvBase

from torchrl_wpo import _private
from torchrl_wpo._errors import RunError
from torchrl_wpo.envs import torchrl_specs
from torchrl_wpo.envs.serial import SerialEnvs
from torchrl_wpo.envs.spaces import Spaces

HOST = torch.device("cpu")


class EnvLayout:
    """Translates between a batched ``EnvBase``'s TensorDicts and tensors with one batch dimension.

    It holds no environment, so one layout serves all of a run's, in any process.

    Args:
        env: one of those environments.
        spaces: the run's spaces.
        on_device: leave the tensors on the environment's device. Otherwise they come to the host.

    Attributes:
        device: the device of the tensors that it gives.
    """

    def __init__(self, env: EnvBase, spaces: Spaces, *, on_device: bool = False) -> None:
        self.spaces, self._outcome = spaces, torchrl_specs.OutcomeReader(env)
        self._observation_keys: list[Any] = [field.path for field in spaces.fields]
        if isinstance(env, SerialEnvs):
            self._observation_keys, self._action_keys = spaces.keys, spaces.action_keys
        else:
            self._action_keys = torchrl_specs.action_keys(spaces.action, env)
        self._env_device = env.device or env.full_action_spec[self._action_keys[0]].device or HOST
        self.device = self._env_device if on_device else HOST

    def observations(self, tensordict: TensorDictBase) -> list[Tensor]:
        """A copy of each field of the spaces, in the type in which we hold it."""
        arrays = []
        for key, field in zip(self._observation_keys, self.spaces.fields, strict=True):
            if (array := tensordict.get(key, None)) is None:
                raise RunError(f"The observation has no {field.name!r}, which its space has.")
            array = array.detach().to(self.device, getattr(torch, field.dtype), copy=True)
            arrays.append(array.reshape(-1, *field.shape))
        return arrays

    def outcome(self, after: TensorDictBase) -> tuple[Tensor, Tensor, Tensor]:
        """The reward in float64, ``done`` and ``terminated``, from a step's ``"next"``."""
        reward, done, terminated = (x.flatten().to(self.device) for x in self._outcome(after))
        return reward.double(), done, terminated

    def write_action(self, tensordict: TensorDictBase, action: Tensor) -> TensorDictBase:
        action = action.reshape(*tensordict.shape, *action.shape[1:]).to(self._env_device)
        for key, array in zip(self._action_keys, self.spaces.action.unpacked(action), strict=True):
            tensordict.set(key, array)
        return tensordict

    def copying_outputs(self, env: EnvBase) -> AbstractContextManager[None]:
        """Within it, what we read of each step is copied before any reset.

        A simulator may return its own buffers, which a reset or the next step then overwrites.
        """

        def copy(after: TensorDictBase) -> None:
            for key in (*self._observation_keys, *self._outcome.keys):
                if key in after:
                    after.set(key, after.get(key).clone())

        return _private.after_each_step(env, copy)


def is_stateless(env: EnvBase) -> bool:
    """Such an environment gives all its copies one start, unless a reset tells it their number."""
    return not torchrl_specs.innermost(env).batch_locked


def reset_all(env: EnvBase) -> TensorDictBase:
    return env.reset(TensorDict({}, env.batch_size, env.device) if is_stateless(env) else None)
