"""Saving a trained policy as a program for torch alone."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from torchrl_wpo import _private
from torchrl_wpo.envs.agent import Agent


class _AnyBatch(nn.Module):
    """An agent between operations that never name the number of batch dimensions, or a dtype."""

    def __init__(self, agent: Agent) -> None:
        super().__init__()
        self.agent, self._spaces = agent, agent.observations.spaces

    def forward(self, *observations: Tensor) -> Tensor:
        leaves, shape = self._spaces.leaves, self._spaces.action.shape
        rows = [
            value.reshape(-1, *leaf.shape).to(getattr(torch, leaf.dtype), copy=True)
            for value, leaf in zip(observations, leaves, strict=True)
        ]
        like = observations[0]  # it will take the result's shape
        for _ in leaves[0].shape:
            like = like.select(-1, 0)
        for _ in shape:
            like = like.unsqueeze(-1)
        return self.agent(*rows).reshape_as(like * torch.zeros(shape))


def example_inputs(agent: Agent, *batch: int) -> tuple[Tensor, ...]:
    return tuple(
        torch.ones((*batch, *leaf.shape), dtype=getattr(torch, leaf.dtype))
        for leaf in agent.observations.spaces.leaves
    )


def export_policy(agent: Agent, path: Path) -> None:
    """Save the map from raw observations to actions, for one observation or any batch of them."""
    example, batch = example_inputs(agent, 2), torch.export.Dim("batch")
    shapes = {"observations": tuple({0: batch} for _ in example)}
    program = torch.export.export(_AnyBatch(agent), example, dynamic_shapes=shapes)
    _forget_the_examples(program)
    with path.open("wb") as file:
        torch.export.save(program, file)
    # The step above leans on how torch records a program, so its result is checked.
    saved = torch.export.load(path).module()
    for inputs in (example, example_inputs(agent)):
        torch.testing.assert_close(saved(*inputs), agent(*inputs))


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
        for check in list(rows.users):
            if "assert_tensor_metadata" in str(check.target):
                graph.erase_node(check)
        node.meta["val"] = node.meta["val"].new_empty(())  # a scalar has no size to check
    program.example_inputs = (tuple(torch.zeros(()) for _ in inputs), {})
    _private.drop_shape_guards(program)
    program.graph_module.recompile()
