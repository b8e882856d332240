"""Making a network one smooth function of its inputs and weights."""

from collections.abc import Callable, Collection
from typing import Any

import torch
from tensordict import TensorDict
from tensordict.nn import TensorDictModule
from torch import nn
from torchrl.modules import MLP, ConsistentDropout, GRUModule, LSTMModule, ValueOperator

from torchrl_wpo import _private
from torchrl_wpo.geometry.shapes import Tensors
from torchrl_wpo.objectives.utils import is_shipped

# The commonest layers act alike in both modes, unless a hook reads the mode. Switching is slow.
_MODELESS = frozenset(
    [
        nn.Linear,
        nn.Sequential,
        nn.ModuleList,
        nn.ReLU,
        nn.Tanh,
        MLP,
        TensorDictModule,
        ValueOperator,
    ]
)


class Steady:
    """Within it, a network has no dropout, and its normalisation does not mix samples.

    A layer that stores its noise, as ``NoisyLinear`` and ``ConsistentDropout`` do, keeps its mode:
    that noise is part of the policy that acted. Recurrent layers keep theirs and lose only their
    dropout, since cuDNN differentiates them in training mode alone.

    Args:
        network: the network.
        kept: further classes of layer that keep their mode.
    """

    def __init__(self, network: nn.Module, kept: Collection[type] = ()) -> None:
        self._changes: list[tuple[nn.Module, str, Any, Any]] = []
        for module in network.modules():
            if type(module) in _MODELESS and not _private.has_forward_hooks(module):
                continue
            if isinstance(module, nn.RNNBase):
                self._changes.append((module, "dropout", 0.0, module.dropout))
            elif isinstance(module, LSTMModule | GRUModule):
                if not torch.compiler.is_compiling():  # the others have no second derivative
                    usual = module.recurrent_backend
                    self._changes.append((module, "recurrent_backend", "pad", usual))
            elif module.training and not (_stores_noise(module) or type(module) in kept):
                self._changes.append((module, "training", False, True))

    def __enter__(self) -> None:
        for module, name, steady, _ in self._changes:
            setattr(module, name, steady)

    def __exit__(self, *error: object) -> None:
        for module, name, _, usual in self._changes:
            setattr(module, name, usual)


def _stores_noise(module: nn.Module) -> bool:
    return isinstance(module, ConsistentDropout) or hasattr(type(module), "reset_noise")


class OwnLayers:
    """Finds the user's own classes of layer that are steady in training mode already.

    Such a class may act otherwise in evaluation mode, with no noise, say. It must keep its mode,
    or the step would be that of another policy than the one that acted.

    Attributes:
        kept: the classes found so far.
    """

    def __init__(self, network: nn.Module) -> None:
        self._network = network
        self._untried = [module for module in network.modules() if not is_shipped(type(module))]
        self.kept: list[type] = []

    def untried(self) -> list[type]:
        """The classes not yet tried, of which a layer is in training mode."""
        return list(dict.fromkeys(type(module) for module in self._untried if module.training))

    def try_out(self, run: Callable[[], Tensors]) -> None:
        """Try each of those classes, with ``run`` as the network's pass."""
        for kind in self.untried():
            self._untried = [module for module in self._untried if type(module) is not kind]
            with Steady(self._network, [*self.kept, kind]):
                if self._is_steady(run):
                    self.kept.append(kind)

    def _is_steady(self, run: Callable[[], Tensors]) -> bool:
        """Whether two runs agree, draw nothing, and change no buffer. Any change is undone."""
        tensors = TensorDict.from_module(self._network)
        buffers = [(buffer, buffer.clone()) for buffer in self._network.buffers()]
        try:
            with torch.random.fork_rng([]), torch.no_grad():
                state = torch.get_rng_state()
                pairs = [*zip(run(), run(), strict=True), (state, torch.get_rng_state())]
            pairs += zip(self._network.buffers(), (old for _, old in buffers), strict=True)
            return all(x.shape == y.shape and x.allclose(y, 0, 0, True) for x, y in pairs)
        except (RuntimeError, ValueError):  # it cannot train on this batch, as on a single row
            return False
        finally:
            for buffer, old in buffers:
                buffer.data.copy_(old)
            tensors.to_module(self._network, preserve_module_state=False)
