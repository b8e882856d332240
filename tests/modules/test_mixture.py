import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from torchrl_wpo.modules import MixtureHead


@given(st.integers(0, 2**16), st.integers(2, 8), st.sampled_from([2, 50, 1e4]))
def test_the_ratio_of_the_weights_reaches_its_limit_and_no_more(seed, count, limit):
    torch.manual_seed(seed)
    head = MixtureHead(2, num_components=count, max_odds=limit)
    outputs = torch.randn(40, head.in_features) * torch.logspace(-1, 30, 40).unsqueeze(-1)
    weights = head(outputs)[0].softmax(-1)
    assert (weights.amax(-1) / weights.amin(-1)).max() == pytest.approx(limit, rel=1e-4)


@given(st.integers(0, 2**16), st.integers(2, 8), st.sampled_from([1.5, 4, 20]))
def test_the_ratio_of_the_scales_reaches_its_limit_and_no_more(seed, count, limit):
    torch.manual_seed(seed)
    head = MixtureHead(2, num_components=count, max_scale_ratio=limit)
    outputs = torch.randn(40, head.in_features) * torch.logspace(-1, 30, 40).unsqueeze(-1)
    scale = head(outputs)[2]
    assert (scale.amax(-2) / scale.amin(-2)).max() == pytest.approx(limit, rel=1e-3)


def test_small_logits_pass_unchanged():
    head = MixtureHead(2)
    output = torch.linspace(-0.01, 0.01, head.in_features)
    torch.testing.assert_close(head(output)[0], output[:4])


@pytest.mark.parametrize("limit", [1, -3, math.inf, math.nan])
@pytest.mark.parametrize("name", ["max_odds", "max_scale_ratio"])
def test_an_impossible_limit_is_refused(name, limit):
    with pytest.raises(ValueError, match=name):
        MixtureHead(2, **{name: limit})
