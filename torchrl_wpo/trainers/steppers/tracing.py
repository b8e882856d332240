"""Compiling a function from a record of the operators that one real call of it ran.

``torch.compile`` reads Python, which is slow for a loss of TorchRL's, and it leaves the backward
pass and the optimiser outside its graph. A record takes a second, holds all three, and runs on
plain tensors.
"""

import threading
from collections.abc import Callable
from operator import attrgetter
from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor, fx
from torch.fx.experimental.proxy_tensor import make_fx

from torchrl_wpo import _private, _signals
from torchrl_wpo.trainers.steppers.products import multiply_with_onednn, onednn_pays

_ONE_AT_A_TIME = threading.Lock()  # tracing changes global state


class Traced:
    """Calls ``function`` for real on each new layout of batch, and then repeats its operators.

    Every other tensor that it read or wrote is read or written again, in the same memory. Its
    Python does not run again, so it must not branch on a tensor's value or keep a new tensor.
    If its backward pass reaches the batch, that pass goes on to whatever made the batch.
    """

    def __init__(self, function: Callable[[TensorDictBase], TensorDictBase]) -> None:
        self._function = function
        self._programs: dict[Any, _Program] = {}

    def __call__(self, batch: TensorDictBase) -> TensorDictBase:
        values = dict(batch.items(True, True))
        layout = tuple((key, x.shape, x.dtype, x.requires_grad) for key, x in values.items())
        if (program := self._programs.get(layout)) is None:
            with _ONE_AT_A_TIME:
                program = self._programs[layout] = _Program(self._function, batch)
            outputs = program.first
        else:
            inputs = [x.detach().contiguous() for x in values.values()]
            outputs = program.run(inputs)
        count = len(program.names)
        if program.reached:
            torch.autograd.backward([values[key] for key in program.reached], outputs[count:])
        return TensorDict(dict(zip(program.names, outputs[:count], strict=True)))


class _Program:
    """The compiled record of one real call of ``function`` on ``batch``.

    Attributes:
        names: the keys of the outputs.
        reached: the keys of the batch that get a gradient.
        first: what :meth:`run` would have given in place of the real call.
    """

    def __init__(self, function: Callable[[Any], TensorDictBase], batch: TensorDictBase) -> None:
        def call(*inputs: Any) -> list[Tensor]:
            leaves = dict(zip(keys, inputs, strict=True))
            out = function(TensorDict(leaves, batch.shape, batch.device))
            self.names = list(out.keys())
            self.reached = [key for key, x in leaves.items() if x.grad is not None]
            self.first = [*out.values(), *(leaves[key].grad for key in self.reached)]
            return self.first

        keys, values = zip(*batch.items(True, True), strict=True)
        # Copies, since two keys that hold one tensor would become one input.
        inputs = [x.detach().contiguous().clone().requires_grad_(x.requires_grad) for x in values]
        with _private.as_if_compiling():
            module = make_fx(call)(*inputs)
        if onednn_pays():
            multiply_with_onednn(module.graph)
        self._module, self._state = module, _state_as_inputs(module)
        self._compiled: Any = None
        module.recompile()

    def run(self, inputs: list[Tensor]) -> list[Tensor]:
        """The outputs for a batch's tensors, and then the gradients.

        It compiles only now. So if that fails, the call has changed nothing and can be made again.
        """
        if self._compiled is None:
            examples = [*self._state, *(x.clone() for x in inputs)]
            with _signals.interruptible(), _ONE_AT_A_TIME:
                self._compiled = _private.compile_graph(self._module, examples)
        return self._compiled(*self._state, *inputs)


def _state_as_inputs(module: fx.GraphModule) -> list[Tensor]:
    """Make leading inputs of the tensors that the graph holds. The compiler would freeze them."""
    graph, first = module.graph, next(iter(module.graph.nodes))
    found: dict[Any, tuple[fx.Node, Tensor]] = {}
    for node in graph.find_nodes(op="get_attr"):
        tensor = attrgetter(node.target)(module)
        if not isinstance(tensor, Tensor):
            continue
        memory = tensor.device, tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype
        if memory not in found:
            with graph.inserting_before(first):
                found[memory] = graph.placeholder(f"state_{len(found)}"), tensor.detach()
        node.replace_all_uses_with(found[memory][0])
        graph.erase_node(node)
    return [tensor for _, tensor in found.values()]
