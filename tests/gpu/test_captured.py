"""An update that is captured as a CUDA graph takes the steps of an eager one."""

import pytest
import torch
from commands import CLOCK, run
from folders import actor_weights, chosen, flattened, metric, saved
from update_options import FAMILIES, FEW_ROWS, LOSS_OPTIONS

from torchrl_wpo import WPOLoss

# The first five of the seven updates prepare the capture.
ON_THE_GPU = [*FEW_ROWS, "device=cuda", "total_frames=112", "+env.kwargs.count=16"]


def weights_after(folder, *overrides):
    with torch._inductor.config.patch(fallback_random=True):
        run(folder, *ON_THE_GPU, *overrides)
    return flattened(saved(folder)["learner"]["loss"])


def assert_agree(folder, overrides, *switches):
    expected = weights_after(folder / "eager", *overrides, "update.cuda_graph=false")
    actual = weights_after(folder / "captured", *overrides, *switches)
    torch.testing.assert_close(actual, expected, atol=2e-4, rtol=1e-3)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("options", LOSS_OPTIONS)
def test_a_captured_update_is_the_eager_one(family, options, machine, tmp_path):
    assert_agree(tmp_path, [*family.split(), *LOSS_OPTIONS[options]], "update.cuda_graph=true")
    assert machine is None or machine.replays >= 2


@pytest.mark.parametrize("family", ["gaussian", "cholesky", "low_rank", "mixture"])
def test_a_compiled_and_captured_update_is_the_eager_one(family, real, tmp_path):
    assert_agree(tmp_path, [f"policy={family}"], "update.compile=true", "update.cuda_graph=true")


@pytest.mark.parametrize("compiles", [False, True])
def test_noise_differs_between_replays(compiles, request, tmp_path):
    """The state is always the same and the weights stay, so only noise changes the estimate."""
    if compiles:
        request.getfixturevalue("real")
    one_state = ["env.factory=null", CLOCK, "+env.kwargs.length=1", "algo.lr=1e-30"]
    switches = ["device=cuda", "update.cuda_graph=true", f"update.compile={compiles}"]
    run(tmp_path, *FEW_ROWS, *one_state, *switches, "total_frames=144", "log_interval=16")
    assert len({entropy for _, entropy in metric(tmp_path, "train/entropy")}) == 9


def test_an_optional_capture_that_fails_only_warns(watched, before_each_call, tmp_path, capfd):
    eager, failed = tmp_path / "eager", tmp_path / "failed"
    run(eager, *ON_THE_GPU, "update.cuda_graph=false")
    before_each_call(WPOLoss, "forward", lambda _, batch: batch["action"].sum().item())
    run(failed, *ON_THE_GPU, "update.cuda_graph=auto")
    assert capfd.readouterr().err.count("cannot be captured") == 1
    assert chosen(failed)["update"]["cuda_graph"] is False
    # The update whose capture fails is taken twice, so later draws differ.
    moved = actor_weights(eager) - actor_weights(eager, 0)
    assert (actor_weights(failed) - actor_weights(eager)).norm() < 0.5 * moved.norm()
