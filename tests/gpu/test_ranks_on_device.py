"""NCCL exchanges only tensors that are on the GPU."""

from types import SimpleNamespace

import torch
import torch.distributed as dist
from pipelines import family_actor, on_policy_batch
from torch import nn
from torchrl.modules import ValueOperator

from torchrl_wpo import NPGLoss
from torchrl_wpo.trainers import LineSearchStepper, across_ranks


def test_the_stepper_sends_nothing_from_the_host(monkeypatch):
    """The other rank is a mock that adds nothing."""
    actor, sent = family_actor("normal"), []
    batch = on_policy_batch(actor, 8).cuda()
    loss = NPGLoss(actor.to("cuda"), ValueOperator(nn.Linear(3, 1)).to("cuda"))
    loss.make_value_estimator(gamma=0.9)
    loss.register_buffer("users_own", torch.zeros(()))
    assert loss.value_estimator.gamma.is_cuda
    for name in ("broadcast", "all_reduce"):
        monkeypatch.setattr(dist, name, lambda tensor, *_: sent.append(tensor.is_cuda))
    monkeypatch.setattr(dist, "is_initialized", lambda: True)
    monkeypatch.setattr(dist, "get_world_size", lambda: 2)
    monkeypatch.setattr(dist, "get_global_rank", lambda group, rank: rank)
    with across_ranks(SimpleNamespace(size=lambda: 2)):
        LineSearchStepper(loss)(batch)
    assert set(sent) == {True}
