"""Compiling a function from a record of the operators that one real call of it ran.

``torch.compile`` reads Python, which is slow for a loss of TorchRL's, and it leaves the backward
pass and the optimiser outside its graph. A record takes a second, holds all three, and runs on
plain tensors.
"""

import numbers
import threading
from collections.abc import Callable
from functools import partial
from operator import attrgetter
from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor, fx, nn
from torch.fx.experimental.proxy_tensor import get_proxy_mode, make_fx
from torch.fx.passes.split_module import split_module

from torchrl_wpo import _private, _signals

_ONE_AT_A_TIME = threading.Lock()  # tracing changes global state
_PRODUCTS = (torch.ops.aten.mm.default, torch.ops.aten.addmm.default)
_LAST_COMPILED = "last_compiled"
_LEAST_SIDE = 16  # below it, oneDNN's call costs more than it saves


class PlainAttributes:
    """The numbers, flags and strings in a module and those inside it. A record freezes them."""

    def __init__(self, root: nn.Module) -> None:
        # A loss keeps its networks out of its own children.
        held = [x for x in vars(root).values() if isinstance(x, nn.Module)]
        modules = {module for top in (root, *held) for module in top.modules()}
        self._places = [
            (vars(module), name)
            for module in modules
            if not type(module).__module__.startswith(("torch.nn.", "tensordict."))
            for name, value in vars(module).items()
            if isinstance(value, numbers.Number | str)
        ]
        self._values = self._read()

    def _read(self) -> list[Any]:
        return [owner.get(name) for owner, name in self._places]

    def have_changed(self) -> bool:
        return self._read() != self._values


def stop_compiling() -> None:
    """In a :class:`Traced` function, the operators after this call are repeated just as they are.

    That suits those which take all the weights at once. They are quick, and slow to compile.
    """
    if (mode := get_proxy_mode()) is not None:
        next(iter(reversed(mode.tracer.graph.nodes))).meta[_LAST_COMPILED] = True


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

    _module: Any  # whose first part is any callable

    def __init__(self, function: Callable[[Any], TensorDictBase], batch: TensorDictBase) -> None:
        def call(*inputs: Any) -> list[Tensor]:
            leaves = dict(zip(keys, inputs, strict=True))
            out = dict(function(batch.copy().update(leaves)).items(True, True))
            self.names = list(out)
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
        rest, self._state = _uncompiled(module.graph), _state_as_inputs(module)
        self._module = split_module(
            module, module, lambda x: int(x in rest), keep_original_order=True
        )
        graph = self._module.submod_0
        del self._module.submod_0
        self._module.submod_0 = partial(self._compile, graph)

    def _compile(self, graph: fx.GraphModule, *inputs: Tensor) -> Any:
        """It waits for the second call, which can be made again if this fails."""
        with _signals.interruptible(), _ONE_AT_A_TIME:
            compiled = self._module.submod_0 = _private.compile_graph(graph, list(inputs))
        return compiled(*inputs)

    def run(self, inputs: list[Tensor]) -> list[Tensor]:
        """The outputs for a batch's tensors, and then the gradients."""
        return self._module.forward(*self._state, *inputs)


def _uncompiled(graph: fx.Graph) -> set[fx.Node]:
    """The nodes after :func:`stop_compiling`. Those that compute nothing leave the graph."""
    nodes = list(graph.nodes)
    last = next((i for i, x in enumerate(nodes) if _LAST_COMPILED in x.meta), len(nodes))
    for node in reversed(nodes[last + 1 :]):
        if node.target is torch.ops.aten.detach.default or str(node.target).startswith("profiler."):
            node.replace_all_uses_with(node.args[0])
            graph.erase_node(node)
    return set(nodes[last + 1 :])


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
            found[memory][0].meta = node.meta
        node.replace_all_uses_with(found[memory][0])
        graph.erase_node(node)
    return [tensor for _, tensor in found.values()]


def _shape_only(left: Tensor, right: Tensor, bias: Tensor | None = None) -> Tensor:
    return left.new_empty(len(left), right.shape[1])


# The compiler takes oneDNN's own operator only for weights that are constant.
_library = torch.library.Library("torchrl_wpo", "FRAGMENT")
_library.define(
    "product(Tensor left, Tensor right, Tensor? bias=None) -> Tensor",
    tags=[torch.Tag.flexible_layout],
)
_library.impl("product", _private.onednn_product, "CPU")
_library.impl("product", _shape_only, "Meta")


def onednn_pays() -> bool:
    """On AMD's processors, MKL leaves AVX-512 unused, and has half of oneDNN's rate."""
    has_both = torch.backends.mkl.is_available() and torch.backends.mkldnn.is_available()
    is_amd = "AMD" in torch.cpu.get_capabilities().get("cpu_name", "")
    return has_both and is_amd and torch.backends.cpu.get_cpu_capability() == "AVX512"


def multiply_with_onednn(graph: fx.Graph) -> None:
    """Rewrite the graph's float32 products on the CPU."""
    for node in graph.nodes:
        if node.target not in _PRODUCTS or node.kwargs:
            continue
        *bias, left, right = node.args
        result, first = node.meta["val"], left.meta.get("val")
        if first is None or result.dtype != torch.float32 or result.device.type != "cpu":
            continue
        by_column = all(x.meta.get("val", result).shape == result.shape[1:] for x in bias)
        if by_column and min(*result.shape, first.shape[1]) >= _LEAST_SIDE:
            node.target, node.args = torch.ops.torchrl_wpo.product.default, (left, right, *bias)
