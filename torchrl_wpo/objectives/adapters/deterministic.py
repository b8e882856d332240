"""Making a network one smooth, deterministic function of its inputs and weights."""

import copy
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any, Self

import torch
from tensordict import NestedKey, TensorDict, TensorDictBase
from tensordict.nn import TensorDictModule
from torch import Tensor, nn
from torchrl import modules as rl
from torchrl.envs import set_exploration_type

from torchrl_wpo import _private
from torchrl_wpo._torch.autodiff import may_read
from torchrl_wpo._torch.contexts import bound, without_autocast
from torchrl_wpo.geometry.shapes import HALF, Tensors
from torchrl_wpo.objectives.actor import Actor
from torchrl_wpo.objectives.adapters import chunks
from torchrl_wpo.objectives.adapters.actor_reader import ActorOutput
from torchrl_wpo.objectives.adapters.tensor_modes import Widen, may_meet_half
from torchrl_wpo.objectives.families.custom import LogDensities
from torchrl_wpo.objectives.policy import FactoredPolicy

# The commonest layers act alike in both modes, unless a hook reads the mode. Switching is slow.
_MODELESS = {nn.Linear, nn.Sequential, nn.ModuleList, nn.ReLU, nn.Tanh}
_MODELESS |= {rl.MLP, rl.ValueOperator, TensorDictModule}


@contextmanager
def deterministic_mode(network: nn.Module, kept: Collection[type] = ()) -> Iterator[None]:
    """Within it, a network has no dropout, and its normalisation does not mix samples.

    Layers of the ``kept`` classes keep their mode. So does one that stores its noise, as
    ``NoisyLinear`` does, since that noise is part of the policy that acted. Recurrent layers lose
    only their dropout, since cuDNN differentiates them in training mode alone.
    """
    changes: list[tuple[nn.Module, str, Any, Any]] = []
    for module in network.modules():
        kind = type(module)
        if kind in _MODELESS and not _private.has_forward_hooks(module):
            continue
        stores_noise = isinstance(module, rl.ConsistentDropout) or hasattr(kind, "reset_noise")
        if isinstance(module, nn.RNNBase):
            changes.append((module, "dropout", 0.0, module.dropout))
        elif isinstance(module, rl.LSTMModule | rl.GRUModule):
            if not torch.compiler.is_compiling():  # the other backends have no second derivative
                changes.append((module, "recurrent_backend", "pad", module.recurrent_backend))
        elif module.training and not (stores_noise or kind in kept):
            changes.append((module, "training", False, True))
    try:
        for module, name, inside, _ in changes:
            setattr(module, name, inside)
        yield
    finally:
        for module, name, _, usual in changes:
            setattr(module, name, usual)


def _set_states(generators: list[torch.Generator], states: list[Tensor]) -> None:
    for generator, state in zip(generators, states, strict=True):
        generator.set_state(state)


class DeterministicActor(Actor):
    """An actor that is one smooth function of its weights, as a solve and a line search need.

    It has no dropout, it draws the same noise in every call, and it runs in float32 or better.
    Use its methods, and its policy, inside :meth:`active`.
    """

    def __init__(self, loss: Any, batch: TensorDictBase, *, target: bool = False) -> None:
        super().__init__(loss, batch, target=target)
        self._tensors = tensors = list(self._params.values(True, True))
        self.like = tensors[0] if tensors else torch.zeros(())
        self._is_half = any(tensor.dtype in HALF for tensor in tensors) or (
            torch.is_autocast_enabled(self.like.device.type) and may_meet_half(self.network, batch)
        )
        self._start(batch)
        if may_read(self.like) and self.reader.untried_layers:
            self._try_custom_layers()

    def _start(self, batch: TensorDictBase) -> None:
        self.batch = batch
        self._rows = chunks.cut(batch, self._chunk_size, self.network)
        self.is_chunked = len(self._rows) > 1
        self._first_noise: dict[int, list[Tensor]] = {}
        self._fixed_samples: dict[NestedKey, Tensor] = {}

    def on(self, batch: TensorDictBase) -> Self:
        """Return this actor on other states."""
        twin = copy.copy(self)
        twin._start(batch)
        return twin

    @contextmanager
    def active(self, trial: Collection[type] = ()) -> Iterator[None]:
        """Backward passes belong inside it too, since a checkpointed layer runs again in them."""
        with (
            bound(self.network, self._params),
            set_exploration_type(self._exploration),
            rl.set_recurrent_mode(True),
            without_autocast(self.like.device),
            deterministic_mode(self.network, [*self.reader.deterministic_layers, *trial]),
        ):
            yield

    def widened(self) -> Any:
        """Return a context in which operations get float32, if the network may meet less."""
        return Widen() if self._is_half else nullcontext()

    def weights(self) -> Tensors:
        """Return the weights that are trainable now. One that two layers share appears once."""
        found = {id(x): x for x in self._tensors if x.requires_grad}
        return tuple(found.values())

    def substituted(self, old: Tensors, new: Tensors) -> Any:
        """Return a context in which the network holds ``new`` in place of ``old``."""
        chosen = {id(before): after for before, after in zip(old, new, strict=True)}
        named = {key: chosen.get(id(x), x) for key, x in self._params.items(True, True)}
        return bound(self.network, TensorDict(named))

    def policy(self) -> FactoredPolicy:
        if not self.is_chunked:
            return self._read(self._replay(0))

        def run(index: int) -> ActorOutput:
            with self.active():  # the backward pass may come after the loss has returned
                return self._replay(index)

        outputs = [
            chunks.checkpointed(partial(run, index), self.batch) for index in range(len(self._rows))
        ]
        return self._read(self.reader.join(self.batch, outputs))

    def params_by_chunk(self, shape: torch.Size) -> list[tuple[slice, Callable[[], Tensors]]]:
        """Return each chunk's rows, and a function that gives φ there, over states of ``shape``."""

        def params(index: int) -> Tensors:
            output = self._replay(index)
            own_shape = torch.Size([*output.states.shape, *shape[output.states.ndim :]])
            return self._read(output, self._rows[index]).over(own_shape).params

        return [(rows, partial(params, index)) for index, rows in enumerate(self._rows)]

    def _run_chunk(self, index: int) -> ActorOutput:
        rows = self._rows[index]
        with self.widened():
            return self.reader.run(self.batch if rows is chunks.WHOLE else self.batch[rows])

    def _replay(self, index: int) -> ActorOutput:
        """Run a chunk on the random numbers of its first run. Some networks draw in any mode."""
        if not may_read(self.like):
            return self._run_chunk(index)
        generators = [torch.default_generator]
        if self.like.is_cuda:
            generators += torch.cuda.default_generators
        now = [generator.get_state() for generator in generators]
        first = self._first_noise.setdefault(index, now)
        _set_states(generators, first)
        try:
            return self._run_chunk(index)
        finally:
            if first is not now:
                _set_states(generators, now)

    def _read(self, output: ActorOutput, rows: slice = chunks.WHOLE) -> FactoredPolicy:
        """Return the policy. For NPG, a part that hides its weights is read at fixed actions."""
        policy = self.reader.read(output, self._key, self._fisher_options)
        parts = dict(policy.parts)
        for key, family in policy.parts.items():
            if family.hides_weights and not self.reader.for_wpo:
                if key not in self._fixed_samples:  # the first call is on the whole batch
                    self._fixed_samples[key] = family.draw(self._fisher_options().samples).latent
                action, latent = self.batch.get(key), self._fixed_samples[key]
                if rows is not chunks.WHOLE:
                    action, latent = action[rows], latent[:, rows]
                parts[key] = LogDensities(family, action, latent)
        return FactoredPolicy(parts, policy.states, policy.ndim)

    def _try_custom_layers(self) -> None:
        """Find the user's own classes of layer that are deterministic in training mode already.

        Such a class may act otherwise in evaluation mode, with no noise, say. It must keep its
        mode, or the step would be that of another policy than the one that acted.
        """
        reader = self.reader
        for kind in dict.fromkeys(type(x) for x in reader.untried_layers if x.training):
            reader.untried_layers = [x for x in reader.untried_layers if type(x) is not kind]
            with self.active(trial=[kind]):
                if self._is_deterministic():
                    reader.deterministic_layers.append(kind)

    def _is_deterministic(self) -> bool:
        """Return whether two runs agree, draw nothing and change no buffer. A change is undone."""
        tensors = TensorDict.from_module(self.network)
        buffers = [(buffer, buffer.clone()) for buffer in self.network.buffers()]

        def run() -> Tensors:
            return self.reader.read(self._run_chunk(0), self._key, self._fisher_options).params

        try:
            with torch.random.fork_rng([]), torch.no_grad():
                state = torch.get_rng_state()
                pairs = [*zip(run(), run(), strict=True), (state, torch.get_rng_state())]
            pairs += zip(self.network.buffers(), (old for _, old in buffers), strict=True)
            return all(x.shape == y.shape and x.allclose(y, 0, 0, True) for x, y in pairs)
        except (RuntimeError, ValueError):  # it cannot train on this batch, as on a single row
            return False
        finally:
            for buffer, old in buffers:
                buffer.data.copy_(old)
            bound(self.network, tensors)
