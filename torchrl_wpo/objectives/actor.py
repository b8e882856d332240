"""A loss's actor on one batch."""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any, Self

import torch
from tensordict import NestedKey, TensorDict, TensorDictBase
from torch import Tensor
from torchrl.envs import ExplorationType, set_exploration_type
from torchrl.modules import set_recurrent_mode

from torchrl_wpo._torch.autodiff import may_read
from torchrl_wpo.geometry.shapes import HALF, Tensors
from torchrl_wpo.objectives import chunks
from torchrl_wpo.objectives.actor_reader import ActorReader
from torchrl_wpo.objectives.contexts import (
    SameNoise,
    bound,
    bound_unless_there,
    may_meet_half,
    widened,
    without_autocast,
)
from torchrl_wpo.objectives.families.general import Estimation
from torchrl_wpo.objectives.families.log_densities import LogDensities
from torchrl_wpo.objectives.policy import Part, Policy
from torchrl_wpo.objectives.steady import Steady


class Actor:
    """Gives the policy in the states of a batch. A loss makes one for each call.

    Args:
        reader: holds the actor's network.
        params: the weights to run it on.
        batch: the states. It is not changed.
        key: the action's key, if the policy has one part.
        estimation: how to treat a Fisher matrix that has no closed form.
        exploration: the exploration type under which TorchRL's own loss runs the network.
        chunk_size: the most rows that the network sees at once, if there is a limit.

    Attributes:
        written: a copy of the batch, with what the network wrote in the last :meth:`policy`.
    """

    def __init__(
        self,
        reader: ActorReader,
        params: TensorDictBase,
        batch: TensorDictBase,
        *,
        key: NestedKey,
        estimation: Estimation,
        exploration: ExplorationType,
        chunk_size: int | None,
    ) -> None:
        self.network, self.batch, self.written = reader.actor, batch, batch
        self._reader, self._params, self._key = reader, params, key
        self._estimation, self._exploration = estimation, exploration
        self._chunk_size, self.fallbacks = chunk_size, reader.fallbacks

    def holding_weights(self) -> Any:
        """Use the policy inside it, since a distribution may read the network's weights itself."""
        if self._reader.may_hide_weights:
            return bound_unless_there(self.network, self._params)
        return nullcontext()

    def _rows(self) -> list[slice]:
        rows = chunks.cut(self.batch, self._chunk_size, self.network)
        if len(rows) > 1 and self._reader.keys is None:
            raise TypeError("chunk_size needs an actor that does not override get_dist.")
        return rows

    def _run(self, rows: slice) -> Any:
        if rows is chunks.WHOLE:
            self.written = self.batch.copy()
            return self._reader.run(self.written)
        outputs = self._reader.run(self.batch[rows].copy())
        return outputs.select(*self.network.out_keys, *(self._reader.keys or ()), strict=False)

    def _bound_run(self, rows: slice) -> Any:
        with (
            bound_unless_there(self.network, self._params),
            set_exploration_type(self._exploration),
        ):
            if rows is chunks.WHOLE:
                return self._run(rows)
            with set_recurrent_mode(True):  # a chunk runs again after the loss has returned
                return self._run(rows)

    def _read(self, outputs: Any, rows: slice = chunks.WHOLE) -> Policy:
        return self._reader.policy(outputs, self._key, self.batch.ndim, self._estimation)

    def _join(self, runs: list[Callable[[], Any]]) -> Policy:
        if len(runs) == 1:
            return self._read(runs[0]())
        outputs: Any = torch.cat([chunks.forgetful(run) for run in runs])
        self.written = self.batch.copy().update(outputs)
        return self._read(self.written)

    def policy(self) -> Policy:
        """The policy as TorchRL's losses see it, in the network's own mode and precision."""
        return self._join([partial(self._bound_run, rows) for rows in self._rows()])


class SteadyActor(Actor):
    """An actor that is one smooth function of its weights, as a solve and a line search need.

    It has no dropout, it draws the same noise in every call, and it runs in float32 or better.
    Use its methods inside :meth:`held`.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        tensors = list(self._params.values(True, True))
        self._like = tensors[0] if tensors else torch.zeros(())
        self.needs_widening = any(tensor.dtype in HALF for tensor in tensors) or (
            torch.is_autocast_enabled(self._like.device.type)
            and may_meet_half(self.network, self.batch)
        )
        self._runs: list[tuple[slice, Callable[[], Any]]] = []
        self._fresh: dict[NestedKey, Tensor] = {}
        own, read = self._reader.own_layers, super()._read
        if may_read(self._like) and own.untried():
            with self._conditions():
                own.try_out(lambda: read(self._widened_run(self._rows()[0])).params)

    @contextmanager
    def held(self) -> Iterator[None]:
        """Backward passes belong inside it too, since a checkpointed layer runs again in them."""
        with self._conditions(), Steady(self.network, self._reader.own_layers.kept):
            yield

    @contextmanager
    def _conditions(self) -> Iterator[None]:
        with (
            bound_unless_there(self.network, self._params),
            set_exploration_type(self._exploration),
            set_recurrent_mode(True),
            without_autocast(self._like.device),
        ):
            yield

    def weights(self) -> Tensors:
        """The weights that are trainable now. One that two layers share appears once."""
        found: dict[int, Tensor] = {}
        for tensor in self._params.values(True, True):
            if tensor.requires_grad:
                found[id(tensor)] = tensor
        return tuple(found.values())

    def substituted(self, old: Tensors, new: Tensors) -> Any:
        """Within it, the network holds the tensors of ``new`` in place of those of ``old``."""
        chosen = {id(before): after for before, after in zip(old, new, strict=True)}
        named = {key: chosen.get(id(x), x) for key, x in self._params.items(True, True)}
        return bound(self.network, TensorDict(named))

    def on(self, batch: TensorDictBase) -> Self:
        """The same actor on other states."""
        twin = copy.copy(self)
        twin.batch, twin._runs, twin._fresh = batch, [], {}
        return twin

    def _read(self, outputs: Any, rows: slice = chunks.WHOLE) -> Policy:
        """For the natural gradient, a part that hides its weights is read at fixed actions."""
        policy, parts = super()._read(outputs), []
        for key, family in policy.parts:
            if family.hides_weights and not self._reader.transport:
                if key not in self._fresh:  # the first call is on the whole batch
                    self._fresh[key] = family.draw(self._estimation.samples).latent
                action, fresh = self.batch.get(key), self._fresh[key]
                if rows is not chunks.WHOLE:
                    action, fresh = action[rows], fresh[:, rows]
                family = LogDensities(family, action, fresh)
            parts.append(Part(key, family))
        return Policy(parts, policy.ndim)

    def _widened_run(self, rows: slice) -> Any:
        with widened(self.needs_widening):
            return self._run(rows)

    def _chunk_runs(self) -> list[tuple[slice, Callable[[], Any]]]:
        if not self._runs:
            self._runs = [
                (rows, SameNoise(partial(self._widened_run, rows), self._like))
                for rows in self._rows()
            ]
        return self._runs

    def _held_run(self, run: Callable[[], Any]) -> Any:
        with self.held():
            return run()

    def policy(self) -> Policy:
        runs = [run for _, run in self._chunk_runs()]
        # A chunk runs again in the backward pass, which may come after the loss has returned.
        return self._join(runs if len(runs) == 1 else [partial(self._held_run, r) for r in runs])

    def networks(self, shape: torch.Size) -> list[tuple[slice, Callable[[], Tensors]]]:
        """Each chunk's rows, and a function that gives φ in its states, which have ``shape``."""

        def params(rows: slice, run: Callable[[], Any]) -> Tensors:
            own = shape if rows is chunks.WHOLE else (len(range(shape[0])[rows]), *shape[1:])
            return self._read(run(), rows).over(torch.Size(own)).params

        return [(rows, partial(params, rows, run)) for rows, run in self._chunk_runs()]
