"""An agent in a loop that is not ours, where observations come as the environment gives them."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from tensordict import TensorDictBase, unravel_key
from tensordict.nn import TensorDictModule
from torch import Tensor
from torchrl.envs import ExplorationType, exploration_type

from torchrl_wpo._errors import RunError
from torchrl_wpo.agent.agent import RESTART, Agent
from torchrl_wpo.agent.observations import as_held, pushed, requirements
from torchrl_wpo.envs.simulator import gathered
from torchrl_wpo.envs.spaces import MASK, Action, ObservationField
from torchrl_wpo.modules.networks import one_hots

PAST = "policy_past"
"""The key under which a rollout carries the policy's memory and stacked observations."""


class Deployed(TensorDictModule):
    """Acts on raw observations, and carries any memory or stack of frames from step to step.

    Attributes:
        one_hot_actions: whether a choice is written to a TensorDict as a one-hot. For a Gymnasium
            environment it starts as ``True``, which is what TorchRL's ``GymEnv`` expects unless
            it is given ``categorical_action_encoding=True``.
    """

    def __init__(self, agent: Agent) -> None:
        read = agent.observations
        table = read.spaces.mask.by_state if read.spaces.mask else ()
        needed = [field for field in read.fields if not (field.source and table)]
        keys = dict.fromkeys(unravel_key(field.key) for field in needed)
        super().__init__(agent.eval(), list(keys), [x.key for x in read.spaces.action.arrays])
        self._spaces, self._fields = read.spaces, read.fields
        self.one_hot_actions = read.spaces.gymnasium or read.spaces.action.arrays[0].one_hot
        self._masks_by_state = torch.tensor(table) if table else None
        self._has_past = agent.has_past
        self._held: dict[str, Any] = {}  # out of the module's sight, so never among its state

    def reset(self) -> None:
        """Forget the episode so far. Call it when you reset the environment."""
        self._held.clear()

    def predict(
        self,
        observation: Any,
        *,
        deterministic: bool = True,
        episode_start: Any = None,
        action_masks: Any = None,
    ) -> Any:
        """The action for one observation, or the actions for a batch, in the environment's units.

        Args:
            observation: an array, or a dictionary or tuple of them, as the environment gives it.
                In a batch, each array has more dimensions in front.

        Keyword Args:
            deterministic: with ``False``, the action is drawn from the policy.
            episode_start: for a policy with memory or stacked frames, whether this observation
                is the first of an episode. For a batch it may be one flag for each environment.
            action_masks: the mask, if the environment gives it in ``info`` or by a method.
        """
        observed = [field for field in self._fields if not field.source]
        if action_masks is not None and len(observed) == len(self._fields):
            raise RunError("The policy was trained with no mask beside its observation.")
        values = _picked(observation, observed)
        if action_masks is not None:
            values += [gathered({MASK: action_masks}, x) for x in self._fields if x.source]
        arrays = _as_tensors(values)
        starts = None if episode_start is None else _as_tensor(episode_start)
        past = self._held.get("past")
        action, self._held["past"] = self._step(arrays, past, starts, not deterministic)
        kind = self._spaces.action
        pairs = zip(kind.arrays, (x.numpy(force=True) for x in kind.unpacked(action)), strict=True)
        return kind.nested([array[()] if own.choices else array for own, array in pairs])

    def _rows_of(self, observation: Any, fields: Sequence[ObservationField]) -> tuple[Any, Any]:
        """The arrays of these fields with one batch dimension, and the batch's own shape."""
        if self._has_past or any(field.source for field in fields):
            raise RunError("This needs a policy with no memory, no stack and no mask from info.")
        arrays = _as_tensors(_picked(observation, fields))
        batch = arrays[0].shape[: max(arrays[0].ndim - len(fields[0].shape), 0)]
        pairs = zip(arrays, fields, strict=True)
        return [_checked(x, field, batch).to(self.module.device) for x, field in pairs], batch

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        fields = [x for x in self._fields if not x.source or x.key in tensordict]
        arrays = [self._entry(tensordict, field) for field in fields]
        past, starts = tensordict.get(PAST, None), tensordict.get(RESTART, None)
        before = self._held.get("step")
        if starts is None and before is not None and before.shape == tensordict.shape:
            starts = before.get(("next", "done"), None)
        explores = exploration_type() is ExplorationType.RANDOM
        action, past = self._step(arrays, past, starts, explores)
        if self._has_past:
            tensordict.set(PAST, past)
            self._held["step"] = tensordict  # the environment will write the step's outcome in it
        kind = self._spaces.action
        if any(flag for part in kind.parts for flag in part.in_tuple):
            raise RunError("A TensorDict cannot hold this policy's tuple of actions: use predict.")
        for key, own, array in zip(self.out_keys, kind.arrays, kind.unpacked(action), strict=True):
            tensordict.set(key, self._encoded(array, own).to(arrays[0].device))
        return tensordict

    def _entry(self, tensordict: TensorDictBase, field: ObservationField) -> Tensor:
        """TorchRL renames Gymnasium's images, and makes its indices one-hots."""
        value, gymnasium = tensordict.get(field.key, None), self._spaces.gymnasium
        if value is None and gymnasium and not field.path:
            value = tensordict.get("pixels", None)
        if value is None:
            raise RunError(f"The policy reads {unravel_key(field.key)!r}, which is not there.")
        if not gymnasium:
            return value
        if not all(isinstance(part, str) for part in field.path):
            raise RunError("A TensorDict cannot hold this policy's tuple of arrays: use predict.")
        if field.classes and value.shape[tensordict.ndim :] == (sum(field.classes),) != field.shape:
            parts = zip(value.long().split(field.classes, -1), field.start, strict=True)
            value = torch.stack([part.argmax(-1) + start for part, start in parts], -1)
            return value.reshape((*tensordict.shape, *field.shape))
        return value

    def _encoded(self, action: Tensor, kind: Action) -> Tensor:
        """One array of the action, as ``one_hot_actions`` asks."""
        is_multi_discrete = self._spaces.gymnasium and kind.classes and kind.dtype != "int8"
        if is_multi_discrete and self.one_hot_actions:
            indices = action.flatten(-len(kind.shape)) - action.new_tensor(kind.starts)
            return one_hots(indices, kind.classes).long()  # TorchRL leaves a MultiBinary as it is
        as_it_is = self._spaces.action.parts and not self._spaces.gymnasium
        if not kind.choices or self.one_hot_actions == kind.one_hot or as_it_is:
            return action
        if kind.one_hot:
            return action.long().argmax(-1)
        return torch.nn.functional.one_hot(action.long() - kind.start, kind.choices)

    @torch.no_grad()
    def _step(
        self, arrays: Sequence[Tensor], past: Any, starts: Tensor | None, explores: bool
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """The action, and what the next step needs of this one. All have the arrays' batch."""
        agent, read, device = self.module, self.module.observations, self.module.device
        if len(arrays) < len(self._fields):
            arrays = [*arrays, self._mask_in(arrays[0])]
        batch = arrays[0].shape[: max(arrays[0].ndim - len(self._fields[0].shape), 0)]
        pairs = zip(arrays, self._fields, strict=True)
        rows = [_checked(array, field, batch).to(device) for array, field in pairs]
        stacks, memory = None, None
        if self._has_past and past is not None:
            stacks, memory, starts = _unpacked(past, read.keys, batch, starts, device)
        rows = pushed(self._fields, stacks, rows, starts)
        flat = read(*rows)
        read.check(flat)
        parts, memory = agent.distributions(agent.unrounded(flat), read.images(*rows), memory)
        action = agent.actions(agent.sample(parts)) if explores else agent.likeliest(parts)
        named = zip(read.keys, rows, self._fields, strict=True)
        kept = {key: stack for key, stack, field in named if field.stack > 1}
        if memory is not None:
            kept["memory"] = memory
        past = {key: x.reshape((*batch, *x.shape[1:])) for key, x in kept.items()}
        past["begun"] = torch.ones((*batch, 1), dtype=torch.bool, device=device)
        return action.reshape((*batch, *action.shape[1:])), past

    def _mask_in(self, state: Tensor) -> Tensor:
        """The mask that a caller has left out, where the state decides it."""
        if (table := self._masks_by_state) is None:
            raise RunError(
                'The policy was trained with a mask: pass action_masks=info["action_mask"] or '
                'env.action_masks() to predict, or put it under "action_mask" in the TensorDict.'
            )
        return table[state.long().clamp(0, len(table) - 1).cpu()]

    def __getstate__(self) -> dict[str, Any]:
        """A copy starts a new episode."""
        return super().__getstate__() | {"_held": {}}


def _as_tensors(values: list[Any]) -> list[Tensor]:
    return [x if isinstance(x, Tensor) else _as_tensor(x) for x in values]


def _picked(observation: Any, fields: Sequence[ObservationField]) -> list[Any]:
    """An observation of one array may come bare."""
    is_bare = len(fields) == 1 and not isinstance(observation, Mapping | tuple)
    is_bare &= all(isinstance(part, str) for part in fields[0].path)
    return [observation if is_bare else field.pick(observation) for field in fields]


def _unpacked(
    past: Any, keys: list[str], batch: torch.Size, starts: Tensor | None, device: torch.device
) -> tuple[Any, Tensor | None, Tensor | None]:
    """The stacks, the memory and where episodes start, with one row for each environment."""
    before = past["begun"].shape[:-1]
    if starts is not None and starts.numel() not in (1, batch.numel()):
        raise RunError(f"There are {starts.numel()} episode starts for a batch of {list(batch)}.")
    if starts is not None and starts.all():
        return None, None, None
    if before != batch:
        raise RunError(
            f"The policy remembers a batch of shape {list(before)}, and is given one of "
            f"{list(batch)}. Call reset() first."
        )
    rows = {k: x.reshape(batch.numel(), *x.shape[len(batch) :]).to(device) for k, x in past.items()}
    anew = ~rows["begun"]
    if starts is not None:
        anew = anew | starts.to(device, torch.bool).reshape(-1, 1)
    memory = rows["memory"].masked_fill(anew, 0) if "memory" in rows else None
    return [rows.get(key) for key in keys], memory, anew[:, 0]


def _as_tensor(value: Any) -> Tensor:
    try:
        array = np.array(value, order="C")
        return torch.from_numpy(
            array.astype("int64") if array.dtype.kind == "u" and array.itemsize > 1 else array
        )
    except (TypeError, ValueError):
        raise RunError(f"The policy takes arrays of numbers: got {value!r}.") from None


def _checked(array: Tensor, field: ObservationField, batch: torch.Size) -> Tensor:
    """One row for each observation, in the field's type."""
    if array.shape != (*batch, *field.shape):
        raise RunError(
            f"The observation {field.name!r} has shape {list(array.shape)}. It must have "
            f"{list(field.shape)}, after any batch dimensions, which all arrays share."
        )
    held = as_held(array, field)
    for holds, message in requirements(array, held, field):
        if not holds.all():
            raise RunError(message)
    return held.reshape(batch.numel(), *field.shape)
