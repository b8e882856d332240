"""A Gymnasium simulator as a batched TorchRL environment, in which only our own keys appear."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from gymnasium.vector import AutoresetMode
from tensordict import TensorDict, TensorDictBase
from torch import Tensor
from torchrl.envs import EnvBase

from torchrl_wpo._errors import RunError
from torchrl_wpo.envs.adapters import exactly
from torchrl_wpo.envs.info import column_of_step
from torchrl_wpo.envs.serial import declare_specs
from torchrl_wpo.envs.simulator import Simulator, gathered
from torchrl_wpo.envs.spaces import MASK, ObservationField, Spaces
from torchrl_wpo.geometry.shapes import where_rows

IDLE = "idle"
"""The key that marks a copy which only restarted in a step, and so made no transition."""
_STUCK_STEPS = 50


class VectorEnvs(EnvBase):
    """Resets each copy once for each episode, and gives each episode's own last observation.

    Where the simulator has overwritten that observation, the one before takes its place. One that
    restarts a copy in the *next* step cannot be asked to do so sooner, since some then reset every
    copy. That step is marked ``IDLE``, and is an episode of its own, with no reward.

    It never waits for a GPU, unless the simulator has to be told which copies to reset.
    """

    def __init__(self, simulator: Simulator, spaces: Spaces) -> None:
        if any(field.flattened for field in spaces.fields):
            raise RunError("A simulator's observation must be an array: convert it with a wrapper.")
        if simulator.device is None:
            simulator.reset()
        super().__init__(batch_size=[simulator.num_envs], device=simulator.device)
        self.simulator, self.spaces = simulator, spaces
        self.has_idle_steps = simulator.mode is AutoresetMode.NEXT_STEP
        declare_specs(self, spaces, *([IDLE] if self.has_idle_steps else []))
        self._next_seed: int | None = None
        self._mask_source = next((field.source for field in spaces.fields if field.source), None)

    def set_seed(self, seed: int, static_seed: bool = False) -> int:
        """Seed the next reset, and return the seed with which further copies would go on."""
        self._next_seed = seed
        return seed + self.simulator.num_envs

    _set_seed = set_seed

    def render(self) -> Any:
        return self.simulator.render()

    def _reset(self, tensordict: TensorDictBase | None, **options: Any) -> TensorDict:
        """Restart every copy."""
        seed, self._next_seed = self._next_seed, None
        self._shown = self._arrays(*self.simulator.reset(seed=seed))
        self._idle = torch.zeros(self.batch_size, dtype=torch.bool, device=self.device)
        self._steps, self._ends, self._has_gone_on = 0, self._idle.long(), self._idle
        return self._output(self._shown, **({IDLE: self._idle} if self.has_idle_steps else {}))

    def _step(self, tensordict: TensorDictBase) -> TensorDict:
        simulator, spaces, before = self.simulator, self.spaces, self._shown
        arrays = [simulator.as_action(tensordict.get(key)) for key in spaces.action_keys]
        observation, *outcome, info = simulator.step(spaces.action.nested(arrays))
        reward, terminated, truncated = map(self._for_each_copy, outcome)
        reward, terminated = reward.double(), terminated.bool()
        done = terminated | truncated.bool()
        if (
            simulator.is_maniskill
            and (success := column_of_step(info, "success", done)) is not None
        ):
            # It stops at a goal where it would go on paying. Its own trainers bootstrap there too,
            # or hovering beside the goal would earn more than reaching it.
            terminated &= ~((success.to(self.device) > 0) & (reward > 0))
        last = now = self._arrays(observation, info, done)
        flags = {IDLE: self._idle} if self.has_idle_steps else {}
        if simulator.mode is AutoresetMode.NEXT_STEP:
            idle, self._idle = self._idle, done & ~self._idle
            last, now = _choose(idle, before, now), _choose(self._idle, before, now)
            reward, terminated, done = reward.masked_fill(idle, 0), terminated & ~idle, done | idle
        else:
            awaiting = simulator.awaiting_reset(done)
            if simulator.mode is AutoresetMode.SAME_STEP:
                restarted = done if awaiting is None else done & ~awaiting
                last = _choose(restarted, self._last_arrays(info), now)
            if awaiting is not None:
                now = _choose(awaiting, self._arrays(*simulator.reset_some(awaiting)), now)
        if simulator.is_guess:
            self._check_restarts(done)
        self._shown = now
        return self._output(last, reward=reward, done=done, terminated=terminated, **flags)

    def maybe_reset(self, tensordict: TensorDictBase) -> TensorDictBase:
        """The step has already restarted the copies, so this only shows their observations."""
        running = torch.zeros_like(self._idle)
        return tensordict.update(self._output(self._shown, done=running, terminated=running))

    def _output(self, arrays: Sequence[Tensor], **columns: Tensor) -> TensorDict:
        values = dict(zip(self.spaces.keys, arrays, strict=True))
        values |= {key: column.unsqueeze(-1) for key, column in columns.items()}
        return TensorDict(values, self.batch_size, self.device)

    def _for_each_copy(self, value: Any) -> Tensor:
        value = value.detach() if isinstance(value, Tensor) else torch.from_numpy(np.array(value))
        if value.numel() != self.simulator.num_envs:
            raise RunError(
                f"The reward and each flag must be one number for each of the "
                f"{self.simulator.num_envs} copies, and one has shape {list(value.shape)}."
            )
        return value.to(self.device, copy=True).reshape(-1)

    def _arrays(self, observation: Any, info: Any, done: Tensor | None = None) -> list[Tensor]:
        """A copy of each field, since the simulator may overwrite its own."""
        mask = self.simulator.given_mask(self._mask_source, info) if self._mask_source else None
        if self._mask_source and mask is None and (done is None or not done.all()):
            raise RunError("The simulator has stopped giving its mask in the midst of an episode.")
        return self._with_mask(observation, mask)

    def _with_mask(self, observation: Any, mask: Any) -> list[Tensor]:
        """An episode's last observation may come with no mask, and then the one before stays."""
        arrays = []
        for index, field in enumerate(self.spaces.fields):
            if not field.source:
                arrays.append(self._array(observation, field))
            else:
                arrays.append(
                    self._shown[index] if mask is None else self._array({MASK: mask}, field)
                )
        return arrays

    def _last_arrays(self, info: Any) -> list[Tensor]:
        """The last observations of the episodes that have just ended, or else the ones before."""
        if (last := self.simulator.last_observation(info)) is None:
            return self._shown
        return self._with_mask(last, self.simulator.given_mask("info", info.get("final_info")))

    def _array(self, whole: Any, field: ObservationField) -> Tensor:
        value = gathered(whole, field)
        if not isinstance(value, Tensor):
            value = torch.from_numpy(np.array(exactly(np.asarray(value), field)))
        else:
            value = field.held(value.detach().clone())
        if value.numel() != self.simulator.num_envs * int(np.prod(field.shape)):
            raise RunError(
                f"The observation {field.name!r} has shape {list(value.shape)}, and not its "
                f"space's {list(field.shape)} for each of the {self.simulator.num_envs} copies."
            )
        return value.to(self.device).reshape(-1, *field.shape)

    def _check_restarts(self, done: Tensor) -> None:
        """A copy that is never restarted reports an end at every step after its first episode."""
        self._has_gone_on = self._has_gone_on | (~done & (self._ends > 0))
        self._ends, self._steps = self._ends + done, self._steps + 1
        if self._steps % _STUCK_STEPS:
            return
        if (~self._has_gone_on & (self._ends >= _STUCK_STEPS) & (self._ends < self._steps)).any():
            raise RunError(
                "The simulator does not restart a copy whose episode has ended. Set its "
                'metadata["autoreset_mode"] to gymnasium.vector.AutoresetMode.DISABLED, and let '
                'reset() restart the copies in options["reset_mask"].'
            )


def _choose(which: Tensor, these: Sequence[Tensor], others: Sequence[Tensor]) -> list[Tensor]:
    return [where_rows(which, one, other) for one, other in zip(these, others, strict=True)]
