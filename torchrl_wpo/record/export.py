"""Saving a trained policy as a program for torch alone, or for an ONNX runtime."""

import copy
import io
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from torchrl_wpo import _private
from torchrl_wpo._errors import RunError, require_extra
from torchrl_wpo._files import write_whole
from torchrl_wpo.agent.agent import MEMORY, Agent
from torchrl_wpo.agent.observations import as_held, requirements
from torchrl_wpo.modules import Normalizer

SUFFIXES = (".pt2", ".onnx")


def signature(agent: Agent) -> dict[str, tuple[tuple[int, ...], torch.dtype]]:
    """The shape and type of each input of an export, by its name, without a batch."""
    inputs = {x.name: (x.stacked_shape, getattr(torch, x.dtype)) for x in agent.observations.fields}
    if agent.memory_size:
        inputs[_unused(MEMORY, inputs)] = ((agent.memory_size,), torch.float32)
    return inputs


def _unused(name: str, taken: Any) -> str:
    return _unused(f"{name}_", taken) if name in taken else name


class _Rows(nn.Module):
    """Gives each array of the action. An agent with memory takes that last, and gives it last.

    Args:
        agent: the policy.
        asserts: refuse bad values by assertions. ONNX has none, so there they fail a lookup.
    """

    def __init__(self, agent: Agent, asserts: bool = True) -> None:
        super().__init__()
        self.agent, self._asserts = agent, asserts

    def forward(self, *inputs: Tensor) -> tuple[Any, ...]:
        agent, read = self.agent, self.agent.observations
        arrays: list[Tensor] = []
        required: list[tuple[Tensor, str]] = []
        for array, field in zip(inputs, read.fields, strict=False):
            arrays.append(as_held(array, field))
            required += requirements(array, arrays[-1], field)
        required += read.requirements(read(*arrays))
        memory = None
        if agent.memory_size:
            memory = inputs[-1].to(torch.float32, copy=True)
            required.append((memory.isfinite(), "The memory is not finite."))
        if self._asserts:
            for holds, message in required:
                _private.assert_in_graph(holds.all(), message)
        action, memory = agent.act(arrays, memory)
        if not self._asserts:
            faults = torch.stack([(~holds).long().sum() for holds, _ in required]).sum()
            action = action.unsqueeze(0).index_select(0, faults.reshape(1)).squeeze(0)
        arrays = agent.actions.action.unpacked(action)
        return (*arrays, memory) if agent.memory_size else tuple(arrays)


def _as_returned(agent: Agent, outputs: Sequence[Tensor]) -> Any:
    """The action in the environment's containers, and beside it any memory."""
    if agent.memory_size:
        return agent.actions.action.nested(outputs[:-1]), outputs[-1]
    return agent.actions.action.nested(outputs)


class _AnyBatch(nn.Module):
    """An agent between operations that never name the number of batch dimensions, or a dtype."""

    def __init__(self, agent: Agent) -> None:
        super().__init__()
        self.rows, self._inputs = _Rows(agent), list(signature(agent).values())

    def forward(self, *inputs: Tensor) -> Any:
        agent, rows, batches = self.rows.agent, [], []
        for array, (shape, _) in zip(inputs, self._inputs, strict=True):
            rows.append(array.reshape(-1, *shape))
            for size in reversed(shape):
                array = array.split([size], -1)[0].select(-1, 0)  # which refuses any other size
            batches.append(array.to(torch.float32, copy=True))
        batch = torch.stack(batches).sum(0)  # which refuses batches that differ
        out = self.rows(*rows)
        likes = []
        for part in agent.actions.action.arrays:
            like = batch
            for _ in part.shape:
                like = like.unsqueeze(-1)
            likes.append(like * torch.zeros(part.shape))
        if agent.memory_size:
            likes.append(inputs[-1])
        return _as_returned(agent, [x.reshape_as(like) for x, like in zip(out, likes, strict=True)])


def example_inputs(agent: Agent, *batch: int) -> tuple[Tensor, ...]:
    """Inputs that a policy accepts: each index is its space's first, and each mask allows all."""
    masks, examples = agent.observations.spaces.mask_fields, []
    fields = [*agent.observations.fields, None]
    for (shape, dtype), field in zip(signature(agent).values(), fields, strict=False):
        value = torch.ones((), dtype=dtype)
        if field is not None and field.classes:
            value = torch.tensor(field.start).reshape(field.shape)
        elif field in masks and dtype != torch.bool:
            value = 2 * value
        examples.append(value.expand((*batch, *shape)).clone())
    return tuple(examples)


def check_destination(path: Path, float32: bool = False) -> None:
    if path.suffix not in SUFFIXES:
        raise RunError(f"{path} must end in {' or '.join(SUFFIXES)}.")
    if path.suffix == ".onnx":
        for module in ("onnxscript", "onnxruntime"):
            require_extra(module, "onnx", "An export to ONNX")
    elif float32:
        raise RunError("float32 is for an ONNX file. A .pt2 file takes any floating-point type.")


def export_policy(agent: Agent, path: Path, float32: bool = False) -> None:
    """Save the map from raw observations to actions, in the format that the suffix names.

    The file is made and checked in memory, since torch aborts the process if its own write fails.
    """
    check_destination(path, float32)
    agent = copy.deepcopy(agent).cpu().requires_grad_(False)
    example, batch = example_inputs(agent, 2), torch.export.Dim("batch")
    shapes = {"inputs": tuple({0: batch} for _ in example)}
    if path.suffix == ".onnx":
        content = _as_onnx(agent, example, shapes, float32)
    else:
        content = _as_program(agent, example, shapes)
    path.parent.mkdir(parents=True, exist_ok=True)
    write_whole(path, content)


def _as_onnx(agent: Agent, example: tuple[Tensor, ...], shapes: Any, float32: bool) -> bytes:
    import onnxruntime

    names, rows = list(signature(agent)), _Rows(copy.deepcopy(agent), asserts=False).eval()
    for part in rows.modules():
        if isinstance(part, Normalizer):  # the exporter would round so small a number to zero
            part.epsilon = torch.tensor(part.epsilon, dtype=torch.float64)  # type: ignore[assignment]
    outputs = [f"action.{part.name}" for part in agent.actions.action.parts] or ["action"]
    if agent.memory_size:
        outputs.append("next_memory")
    outputs = [_unused(name, names) for name in outputs]
    program = torch.export.export(rows, example, dynamic_shapes=shapes).run_decompositions({})
    _drop_the_unused(program)
    # Its optimiser drops constants that are close to 0 or 1, which a tiny observation needs.
    options: dict[str, Any] = {"optimize": False, "verbose": False}
    made: Any = torch.onnx.export(program, input_names=names, output_names=outputs, **options)
    proto, inputs = made.model_proto, example_inputs(agent, 3)
    if float32:
        _to_float32(proto.graph)
        inputs = tuple(map(_narrowed, inputs))
    model = proto.SerializeToString()
    session = onnxruntime.InferenceSession(model, providers=["CPUExecutionProvider"])
    found = session.run(outputs, {name: x.numpy() for name, x in zip(names, inputs, strict=True)})
    pairs = zip(map(torch.as_tensor, found), _Rows(agent)(*inputs), strict=True)
    if not all(x.double().allclose(y.double(), rtol=1e-3, atol=1e-4) for x, y in pairs):
        hint = " Its observations may be too large or too small for float32." if float32 else ""
        raise RunError(f"The ONNX file would not give the policy's actions.{hint}")
    return model


def _narrowed(array: Tensor) -> Tensor:
    return array.float() if array.dtype == torch.float64 else array


def _to_float32(graph: Any) -> None:
    """Make floats of all the doubles in an ONNX graph, for the runtimes that have none."""
    from onnx import TensorProto, numpy_helper

    attributes = [attribute for node in graph.node for attribute in node.attribute]
    for tensor in (*graph.initializer, *(attribute.t for attribute in attributes)):
        if tensor.data_type == TensorProto.DOUBLE:
            array = torch.tensor(numpy_helper.to_array(tensor)).float().numpy()
            tensor.CopyFrom(numpy_helper.from_array(array, tensor.name))
    for attribute in attributes:
        if attribute.name in ("to", "dtype") and attribute.i == TensorProto.DOUBLE:
            attribute.i = TensorProto.FLOAT
    for value in (*graph.input, *graph.output, *graph.value_info):
        if value.type.tensor_type.elem_type == TensorProto.DOUBLE:
            value.type.tensor_type.elem_type = TensorProto.FLOAT


def _drop_type_checks(graph: Any) -> None:
    for node in list(graph.nodes):
        if "assert_tensor_metadata" in str(node.target):
            graph.erase_node(node)


def _drop_the_unused(program: Any) -> None:
    """The action needs no covariance, and ONNX has no operator for its factorisation."""
    _drop_type_checks(program.graph)
    program.graph.eliminate_dead_code()
    program.graph_module.recompile()


def _as_program(agent: Agent, example: tuple[Tensor, ...], shapes: Any) -> bytes:
    program = torch.export.export(_AnyBatch(agent), example, dynamic_shapes=shapes)
    _forget_the_examples(program)
    torch.export.save(program, file := io.BytesIO())
    # The step above leans on how torch records a program, so its result is checked.
    saved = torch.export.load(io.BytesIO(file.getvalue())).module()
    for inputs in (example, example_inputs(agent)):
        torch.testing.assert_close(saved(*inputs), _as_returned(agent, _Rows(agent)(*inputs)))
    return file.getvalue()


def _forget_the_examples(program: Any) -> None:
    """``torch.export`` holds every input to its example's dtype and number of dimensions."""
    graph, aten = program.graph, torch.ops.aten
    names = program.graph_signature.user_inputs
    inputs = [node for node in graph.find_nodes(op="placeholder") if node.name in names]
    for node in inputs:
        rows = next(user for user in node.users if user.target is aten.reshape.default)
        for size in [user for user in node.users if user.target is aten.sym_size.int]:
            first = next(n for n in graph.nodes if n.op != "placeholder")
            if first is not rows:
                first.prepend(rows)
            size.replace_input_with(node, rows)
        node.meta["val"] = node.meta["val"].new_empty(())  # a scalar has no size to check
    _drop_type_checks(graph)
    program.example_inputs = (tuple(torch.zeros(()) for _ in inputs), {})
    _private.drop_shape_guards(program)
    program.graph_module.recompile()
