"""Quicker float32 matrix products on AMD's processors that have AVX-512.

MKL leaves those instructions unused there, and has half of oneDNN's rate. Without them, MKL leads.
"""

import torch
from torch import Tensor, fx

from torchrl_wpo import _private

_PRODUCTS = (torch.ops.aten.mm.default, torch.ops.aten.addmm.default)
_LEAST_SIDE = 16  # below it, oneDNN's call costs more than it saves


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
