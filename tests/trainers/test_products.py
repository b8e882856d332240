"""The rewrite of a traced graph's matrix products."""

import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.fx.experimental.proxy_tensor import make_fx

from torchrl_wpo.trainers.tracing import multiply_with_onednn


@given(*[st.sampled_from([1, 16, 40])] * 3, st.sampled_from([None, "row", "whole"]))
def test_products_are_the_same_through_onednn(rows, inner, columns, bias):
    inputs = [torch.randn(inner, rows).T, torch.randn(inner, columns)]
    inputs += {None: [], "row": [torch.randn(columns)], "whole": [torch.randn(rows, columns)]}[bias]

    def product(left, right, *bias):
        return torch.addmm(*bias, left, right) if bias else left @ right

    module = make_fx(product)(*inputs)
    multiply_with_onednn(module.graph)
    module.recompile()
    assert ("torchrl_wpo" in module.code) == (min(rows, inner, columns) > 1 and bias != "whole")
    torch.testing.assert_close(module(*inputs), product(*inputs), atol=1e-4, rtol=1e-4)
