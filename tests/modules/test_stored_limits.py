"""A head's weights keep their meaning, in any module or loss that saves them."""

import copy
import io
from functools import partial
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from pipelines import actor_of
from tensordict import TensorDict
from torch import nn
from torchrl.data import Bounded
from torchrl.modules import ValueOperator
from torchrl.objectives import ClipPPOLoss, SACLoss

from torchrl_wpo import NPGLoss, WPOLoss
from torchrl_wpo.modules import CholeskyHead, LowRankHead, TanhMultivariateNormal

STORED = Path(__file__).parents[1] / "fixtures/state_dicts"
HOLDERS = {
    "actor": lambda actor: actor,
    "SACLoss": lambda actor: SACLoss(actor, ValueOperator(nn.Linear(5, 1))),
    "WPOLoss": lambda actor: WPOLoss(actor, ValueOperator(nn.Linear(5, 1)), kl_mean_weight=1.0),
    "ClipPPOLoss": lambda actor: ClipPPOLoss(actor, ValueOperator(nn.Linear(3, 1))),
    "NPGLoss": lambda actor: NPGLoss(actor, ValueOperator(nn.Linear(3, 1))),
}


def make_actor(**limits):
    head = CholeskyHead(2, **limits)
    network = nn.Sequential(nn.Linear(3, head.in_features), head)
    network[0].weight.data *= 8  # so that the limits bind
    return actor_of(network, ["loc", "scale_tril"], TanhMultivariateNormal, Bounded(-1, 1, (2,)))


def factor(holder):
    is_loss = hasattr(holder, "actor_network")
    actor = holder.get_stateful_net("actor_network", copy=False) if is_loss else holder
    return actor.get_dist_params(TensorDict(observation=torch.eye(3), batch_size=3))["scale_tril"]


def through_a_file(state):
    file = io.BytesIO()
    torch.save(state, file)
    return torch.load(io.BytesIO(file.getvalue()))


@pytest.mark.parametrize("holder", HOLDERS)
@pytest.mark.parametrize(("name", "limits"), [("default", {}), ("spectrum", {"limit": "spectrum"})])
def test_the_program_that_saved_a_state_dict_without_limits_reads_it_as_before(
    holder, name, limits
):
    stored = torch.load(STORED / "cholesky_0.3.0.pt")[name]
    loaded, again = (HOLDERS[holder](make_actor(**limits)) for _ in range(2))
    loaded.load_state_dict(stored[holder])
    again.load_state_dict(through_a_file(loaded.state_dict()))
    torch.testing.assert_close(factor(loaded), stored["scale_tril"])
    torch.testing.assert_close(factor(again), stored["scale_tril"])


@pytest.mark.parametrize(
    ("saver", "loader"),
    [*zip(HOLDERS, HOLDERS, strict=True), ("SACLoss", "WPOLoss"), ("ClipPPOLoss", "NPGLoss")],
)
@pytest.mark.parametrize("limits", [{}, {"limit": "entries", "max_condition": 3.3}])
def test_stored_limits_replace_those_of_the_head_that_loads_them(saver, loader, limits):
    saved = HOLDERS[saver](make_actor(**limits))
    loaded = copy.deepcopy(HOLDERS[loader](make_actor(limit="spectrum", max_condition=2)))
    loaded.load_state_dict(through_a_file(saved.state_dict()))
    assert torch.equal(factor(loaded), factor(saved))


def test_the_limits_come_along_from_a_ppo_loss_that_is_not_functional():
    saved = ClipPPOLoss(
        make_actor(max_condition=2), ValueOperator(nn.Linear(3, 1)), functional=False
    )
    loaded = HOLDERS["NPGLoss"](make_actor())
    loaded.load_state_dict(saved.state_dict())
    assert torch.equal(factor(loaded), factor(saved))


@pytest.mark.parametrize("holder", ["actor", "SACLoss"])
def test_a_partial_load_without_the_actors_weights_leaves_its_limits(holder):
    loaded = HOLDERS[holder](make_actor())
    before = factor(loaded)
    critics = {key: x for key, x in loaded.state_dict().items() if "qvalue" in key}
    loaded.load_state_dict(critics, strict=False)
    assert torch.equal(factor(loaded), before)


@given(st.integers(101, 10**6), st.sampled_from([CholeskyHead, partial(LowRankHead, rank=1)]))
def test_an_assigned_limit_survives_a_mean_of_checkpoints(hundredths, make):
    saved, loaded = make(2), make(2)
    saved.max_condition = hundredths / 100
    loaded.load_state_dict({key: sum([x] * 3) / 3 for key, x in saved.state_dict().items()})
    assert loaded.max_condition == saved.max_condition


def test_a_cast_to_half_precision_leaves_the_limits():
    head = CholeskyHead(2, max_condition=1.001).bfloat16()
    head(torch.zeros(head.in_features))
    assert (head.limit, head.max_condition) == ("spectrum", 1.001)


def test_the_limits_travel_with_the_tensors_that_a_collector_sends_its_workers():
    learner, worker = make_actor(limit="entries", max_condition=3), make_actor()
    TensorDict.from_module(worker).data.update_(TensorDict.from_module(learner).data)
    assert torch.equal(factor(worker), factor(learner))


def test_heads_that_were_pickled_whole_save_their_limits():
    cholesky, low_rank = torch.load(STORED / "pickled_heads_0.3.0.pt", weights_only=False)
    first, second = CholeskyHead(2, limit="spectrum"), LowRankHead(2, 1)
    first.load_state_dict(cholesky.state_dict())
    second.load_state_dict(low_rank.state_dict())
    assert (first.limit, first.max_condition, second.max_condition) == ("entries", 100, 5)
