"""An update that is captured as a CUDA graph takes the steps of an eager one."""

import pytest
import torch
from pipelines import FAMILIES, transitions
from steppers import stepper, trained

SHIPPED = [family for family in FAMILIES if family != "own"]
OPTIONS = [
    {"control_variate": True, "num_samples": 2, "antithetic": True, "velocity": "radial"},
    {"fisher": "parameters", "cg_iterations": 2, "skip_done_states": True},
]


def assert_agree(family, options, **switches):
    batches = [transitions(16).cuda() for _ in range(8)]
    expected, actual = (
        trained(stepper(family, "cuda", options=options, **chosen), batches, critics=False)
        for chosen in ({}, switches)
    )
    torch.testing.assert_close(actual.cpu(), expected.cpu(), atol=2e-4, rtol=1e-3)


@pytest.mark.parametrize("family", SHIPPED)
@pytest.mark.parametrize("options", OPTIONS)
def test_a_captured_update_is_the_eager_one(family, options, machine):
    assert_agree(family, options, cuda_graph=True)
    assert machine is None or machine.replays >= 2


@pytest.mark.parametrize("family", ["tanh", "tanh_cholesky", "low_rank", "mixture"])
def test_a_compiled_and_captured_update_is_the_eager_one(family, real):
    assert_agree(family, {}, compile=True, cuda_graph=True)


@pytest.mark.parametrize("compiles", [False, True])
def test_noise_differs_between_replays(compiles, request):
    if compiles:
        request.getfixturevalue("real")
    update = stepper("tanh", "cuda", lr=0.0, compile=compiles, cuda_graph=True)
    batch = transitions(8).cuda()
    assert len({update(batch)["entropy"].item() for _ in range(9)}) == 9


def test_an_optional_capture_that_fails_only_warns(watched, caplog):
    update = stepper("tanh", "cuda", cuda_graph=True, optional=["cuda_graph"])
    update.loss.register_forward_hook(lambda loss, inputs, out: out["entropy"].item() and None)
    batches = [transitions(16).cuda() for _ in range(7)]
    actual = trained(update, batches, critics=False)
    assert caplog.text.count("cannot be captured") == 1
    expected = trained(stepper("tanh", "cuda"), batches, critics=False)
    torch.testing.assert_close(actual.cpu(), expected.cpu(), atol=2e-3, rtol=0)
