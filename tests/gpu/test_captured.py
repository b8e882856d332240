"""An update that is captured as a CUDA graph takes the steps of an eager one."""

import gc
import weakref

import pytest
import torch
from commands import CLOCK, QUICK, refusal, run
from folders import chosen, flattened, metric, saved
from update_options import FAMILIES, FEW_ROWS, LOSS_OPTIONS

from torchrl_wpo import WPOLoss, fit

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


@pytest.mark.parametrize("normalization", ["layer", "batch"])
def test_the_pair_of_graphs_is_the_eager_pair(normalization, machine, tmp_path):
    pair = ["algo.actor_interval=3", "algo.updates_per_step=0.1875"]
    pair.append(f"algo.critic_normalization={normalization}")
    assert_agree(tmp_path, pair, "update.cuda_graph=true")
    assert machine is None or machine.replays >= 6


def test_a_captured_update_follows_the_schedule_of_the_rate(tmp_path):
    assert_agree(tmp_path, ["algo.lr=0.03", "algo.lr_schedule=linear"], "update.cuda_graph=true")


@pytest.mark.parametrize("compiles", [False, True])
def test_noise_differs_between_replays(compiles, request, tmp_path):
    """The state is always the same and the weights stay, so only noise changes the estimate."""
    if compiles:
        request.getfixturevalue("real")
    one_state = ["env.factory=null", CLOCK, "+env.kwargs.length=1", "algo.lr=1e-30"]
    switches = ["device=cuda", "update.cuda_graph=true", f"update.compile={compiles}"]
    run(tmp_path, *FEW_ROWS, *one_state, *switches, "total_frames=144", "log_interval=16")
    assert len({entropy for _, entropy in metric(tmp_path, "train/entropy")}) == 9


def read_on_the_host(loss, batch):
    batch["action"].sum().item()


def test_an_update_that_waits_is_found_out_before_any_capture(
    machine, before_each_call, tmp_path, capfd
):
    expected = weights_after(tmp_path / "eager", "update.cuda_graph=false")
    before_each_call(WPOLoss, "forward", read_on_the_host)
    actual = weights_after(tmp_path / "auto", "update.cuda_graph=auto")
    assert capfd.readouterr().err.count("cannot be captured") == 1
    assert chosen(tmp_path / "auto")["update"]["cuda_graph"] is False
    torch.testing.assert_close(actual, expected, atol=2e-4, rtol=1e-3)
    message = refusal(weights_after, tmp_path / "true", "update.cuda_graph=true")
    assert "update.cuda_graph=auto" in message


def test_a_capture_that_fails_unforeseen_stops_the_run(watched, before_each_call, tmp_path):
    before_each_call(WPOLoss, "forward", lambda *given: watched.graph and read_on_the_host(*given))
    assert "update.cuda_graph=false" in refusal(weights_after, tmp_path, "update.cuda_graph=auto")


def test_no_graph_can_be_freed_while_another_is_captured(before_each_call, monkeypatch, tmp_path):
    graphs, collecting, make = [], [], torch.cuda.CUDAGraph

    def remembered():
        graphs.append(weakref.ref(graph := make()))
        return graph

    def note(loss, batch):
        if graphs:
            collecting.append(gc.isenabled())

    monkeypatch.setattr(torch.cuda, "CUDAGraph", remembered)
    before_each_call(WPOLoss, "forward", note)
    weights_after(tmp_path)
    assert collecting == [False]
    assert [graph() for graph in graphs] == [None]


@pytest.mark.parametrize(("frames", "compiles"), [(20_000, False), (200_000, True)])
def test_a_gpu_compiles_only_a_long_run(frames, compiles, tmp_path):
    sizes = [f"total_frames={frames}", "algo.replay_size=1000", "log_interval=100", *QUICK[:1]]
    fit(*sizes, "eval.max_steps=1", device="cuda", folder=tmp_path, callbacks=lambda _: True)
    assert chosen(tmp_path)["update"]["compile"] is compiles
