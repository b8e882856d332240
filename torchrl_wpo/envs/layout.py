"""Where the TensorDicts of a batched environment hold what the trainer reads and writes."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext

import torch
from tensordict import TensorDict, TensorDictBase, unravel_key
from torch import Tensor
from torchrl.envs import EnvBase

from torchrl_wpo import _private
from torchrl_wpo._errors import RunError
from torchrl_wpo.envs import torchrl_fixes, torchrl_specs
from torchrl_wpo.envs.reports import Reports, column_names
from torchrl_wpo.envs.serial import SerialEnvs
from torchrl_wpo.envs.spaces import Spaces
from torchrl_wpo.envs.vector import IDLE, VectorEnvs

HOST = torch.device("cpu")


class EnvLayout:
    """Translates between a batched ``EnvBase``'s TensorDicts and tensors with one batch dimension.

    It holds no environment, so one layout serves all of a run's, in any process.

    Args:
        env: one of those environments.
        spaces: the run's spaces.
        device: the device of the tensors that it gives. ``None`` is the environment's own.
        info_keys: the further numbers from ``info`` to report.
        team: the agents whose entries it reads. Each of them is then a row.

    Attributes:
        reported: the names of the columns of its :class:`Reports`.
        has_idle_steps: whether a copy spends a step on each restart. See :class:`VectorEnvs`.
    """

    def __init__(
        self,
        env: EnvBase,
        spaces: Spaces,
        device: torch.device | None = HOST,
        info_keys: Sequence[str] = (),
        team: torchrl_specs.Team = torchrl_specs.ALONE,
    ) -> None:
        self.reported, self.team = column_names(info_keys), team
        self.spaces, self.outcomes = spaces, torchrl_specs.OutcomeReader(env, team)
        if isinstance(env, SerialEnvs | VectorEnvs):
            self.observation_keys, self.action_keys = spaces.keys, spaces.action_keys
        else:
            self.observation_keys = [unravel_key(field.path) for field in spaces.fields]
            self.action_keys = list(
                map(unravel_key, torchrl_specs.action_keys(spaces.action, env, team))
            )
        self._env_device = env.device or env.full_action_spec[self.action_keys[0]].device or HOST
        self.has_idle_steps = isinstance(env, VectorEnvs) and env.has_idle_steps
        self.loses_last_observation = torchrl_specs.loses_last_observation(env)
        self.device = device or self._env_device

    def observations(
        self, tensordict: TensorDictBase, *, copy: bool = True, device: torch.device | None = None
    ) -> list[Tensor]:
        """Each field of the spaces, in the type in which we hold it."""
        arrays = []
        for key, field in zip(self.observation_keys, self.spaces.fields, strict=True):
            if (array := tensordict.get(key, None)) is None:
                raise RunError(f"The observation has no {field.name!r}, which its space has.")
            array = field.held(array).to(device or self.device, copy=copy)
            is_flat = array.ndim and array.shape[1:] == field.shape
            arrays.append(array if is_flat else array.reshape(-1, *field.shape))
        return arrays

    def outcome(self, after: TensorDictBase) -> tuple[Tensor, Tensor, Tensor]:
        """The reward in float64, ``done`` and ``terminated``, from a step's ``"next"``."""
        reward, done, terminated = (x.flatten().to(self.device) for x in self.outcomes(after))
        return reward.double(), done, terminated

    def write_action(self, tensordict: TensorDictBase, action: Tensor) -> TensorDictBase:
        action = self.with_batch_of(tensordict, action).to(self._env_device)
        for key, array in zip(self.action_keys, self.spaces.action.unpacked(action), strict=True):
            tensordict.set(key, array)
        return tensordict

    def with_batch_of(self, tensordict: TensorDictBase, rows: Tensor) -> Tensor:
        """``rows``, with its first dimension in the shape of the TensorDict's batch and team."""
        shape = (*tensordict.shape, *self.team.shape)
        return rows if len(shape) == 1 else rows.reshape((*shape, *rows.shape[1:]))

    @contextmanager
    def stepping(self, env: EnvBase, *kept: str) -> Iterator[Reports]:
        """Within it, ``step_and_maybe_reset`` gives only ``kept`` and a copy of what we read.

        The copy is made before any reset, since a simulator may return its own buffers and then
        overwrite them. Dropping the rest spares a collector from stacking it. The reports are of
        the steps that it takes.
        """
        reports = Reports(env, self.reported, self.spaces.refuses_masks)
        keys = {*self.observation_keys, *self.outcomes.keys}
        if self.has_idle_steps:
            keys.add(IDLE)

        def trim(step: TensorDictBase) -> None:
            after = step.get("next").select(*keys, strict=False).apply(torch.clone)
            torchrl_fixes.mend_time_limit(env, after)
            step.select(*kept, inplace=True, strict=False).set("next", after)
            reports.end_step()

        waits = self._env_device != HOST and not isinstance(env, VectorEnvs)
        with (
            _private.after_each_step(env, trim),
            torchrl_fixes.resetting_once(env),
            torchrl_fixes.reading_flags_once(env) if waits else nullcontext(),
            reports.recording(),
        ):
            yield reports


def is_stateless(env: EnvBase) -> bool:
    """Such an environment gives all its copies one start, unless a reset tells it their number."""
    return not torchrl_specs.innermost(env).batch_locked


def reset_all(env: EnvBase) -> TensorDictBase:
    return env.reset(TensorDict({}, env.batch_size, env.device) if is_stateless(env) else None)
