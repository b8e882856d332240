"""What the stand-in refuses. On a real GPU the same tests show that CUDA refuses it too."""

import pytest
import torch
from tensordict.nn import CudaGraphModule


@pytest.mark.parametrize(
    "fault",
    [
        lambda x: x + torch.ones(3),
        lambda x: torch.cat([x, torch.ones(3)]),
        lambda x: torch.nn.Linear(3, 1)(x),
        lambda x: torch.ones(3)[x.long()],
        lambda x: torch.zeros(()).add_(x.sum()),
        lambda x: x.numpy(),
    ],
)
def test_mixing_devices_is_refused(fault):
    with pytest.raises((RuntimeError, TypeError), match=r"(?i)device|numpy"):
        fault(torch.ones(3, device="cuda"))


def test_what_cuda_allows_is_allowed():
    x = torch.ones(3, device="cuda", requires_grad=True)
    y = (x * torch.tensor(2.0))[torch.tensor([0, 1])]
    y.sum().backward()
    assert x.grad.is_cuda
    assert x.grad.tolist() == [2, 2, 0]
    assert torch.vmap(torch.sin)(y).device == x.device
    assert y.cpu().is_cpu


@pytest.mark.parametrize(
    "fault",
    [
        lambda x: x * x.sum().item(),
        lambda x: x[x > 0],
        lambda x: x.cpu(),
        lambda x: x + torch.tensor([1.0, 2.0, 3.0], device="cuda"),
    ],
)
def test_a_capture_cannot_meet_the_host(fault, watched):
    """A failed capture would leave a real GPU unusable for the other tests."""
    x = torch.ones(3, device="cuda")
    with pytest.raises(RuntimeError, match="captured"), torch.cuda.graph(torch.cuda.CUDAGraph()):
        fault(x)


def test_the_gpu_and_the_host_draw_from_their_own_generators():
    hosts, gpus = torch.get_rng_state(), torch.cuda.get_rng_state()
    first = torch.rand(3, device="cuda"), torch.randn_like(torch.ones(3, device="cuda"))
    assert torch.equal(torch.get_rng_state(), hosts)
    torch.rand(3)
    torch.cuda.set_rng_state(gpus)
    assert torch.equal(torch.rand(3, device="cuda"), first[0])
    assert not torch.equal(torch.rand(3, device="cuda"), first[0])


@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
@pytest.mark.parametrize("wait", [lambda x: x.sum().item(), lambda x: torch.normal(x, x)])
def test_a_wait_can_be_made_an_error(wait):
    x = torch.ones(3, device="cuda")
    torch.cuda.set_sync_debug_mode("error")
    try:
        with pytest.raises(RuntimeError, match="synchronizing"):
            wait(x)
    finally:
        torch.cuda.set_sync_debug_mode("default")


def test_a_graph_follows_memory_and_not_python():
    state = {"total": torch.zeros((), device="cuda"), "step": torch.ones((), device="cuda")}
    state["factor"] = 1

    def add(x):
        state["total"].add_(x * state["step"] * state["factor"])
        return state["total"] + 0

    graph, one = CudaGraphModule(add, warmup=2), torch.ones((), device="cuda")
    for _ in range(4):
        before = graph(one).item()
    old = state["step"].fill_(10)
    state.update(step=torch.zeros_like(old), factor=0)
    assert graph(one).item() == before + 10
