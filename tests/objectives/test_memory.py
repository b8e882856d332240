"""Recurrent actors and critics, on sequences with episode starts and padding."""

import pytest
import torch
import zoo
import zoo_parts as parts
from pipelines import assert_near, backward_step, seeded, total
from tensordict.nn import TensorDictModule, TensorDictSequential
from torch import nn
from torchrl.modules import MLP, GRUModule, LSTMModule
from torchrl.objectives import SACLoss

from torchrl_wpo import NPGLoss, WPOLoss

OPTIONS = {"target_entropy": -2.0, "delay_qvalue": False, "alpha_init": 1e-20}


def recurrent_critic(kind=LSTMModule, **options):
    """Its memory holds the earlier actions too."""
    states = ["h", "c"] if kind is LSTMModule else ["h"]
    return TensorDictSequential(
        TensorDictModule(MLP(5, 4, num_cells=[]), ["observation", "action"], ["pair"]),
        kind(
            4,
            4,
            in_keys=["pair", *states],
            out_keys=["seen", *[("next", s) for s in states]],
            **options,
        ),
        TensorDictModule(nn.Linear(4, 1), ["seen"], ["state_action_value"]),
    ).double()


def sequences(name="gru", shape=(2, 6)):
    case = zoo.build(name)
    case.shape = shape
    return case.actor, case.rollout()


@pytest.mark.parametrize("kind", [LSTMModule, GRUModule])
@pytest.mark.parametrize("deactivate_vmap", [False, True])
@pytest.mark.parametrize("shape", [(2, 6), (9,)])
def test_a_recurrent_critic_gives_sacs_gradients(kind, deactivate_vmap, shape):
    (actor, batch), critic = sequences(shape=shape), recurrent_critic(kind)
    theirs = SACLoss(actor, critic, deactivate_vmap=True, **OPTIONS)
    ours = WPOLoss(actor, critic, deactivate_vmap=deactivate_vmap, **OPTIONS)
    ours.load_state_dict(theirs.state_dict())
    expected = backward_step(total(seeded(theirs, batch.clone())), theirs)
    assert_near(backward_step(total(seeded(ours, batch)), ours), expected, 1e-6)


@pytest.mark.parametrize("options", [{}, {"joint_batch": True, "bootstrap_samples": 2}])
def test_no_memory_crosses_an_episodes_start_in_the_target(options):
    """As from a collector, no next state is marked as a start."""
    actor, batch = sequences(shape=(6,))
    batch["next", "is_init"] = torch.zeros(6, 1, dtype=torch.bool)
    batch["next", "terminated"] = torch.zeros(6, 1, dtype=torch.bool)
    other, loss = batch.clone(), WPOLoss(actor, recurrent_critic(), **OPTIONS, **options)
    for key in ("observation", ("next", "observation")):
        other[key][:3] += 1
    for rows in (batch, other):
        seeded(loss, rows)
    assert (batch["td_error"] != other["td_error"]).tolist() == [True] * 3 + [False] * 3


def test_samples_are_not_joined_into_one_sequence():
    actor, batch = sequences(shape=(6,))
    batch["is_init"] = torch.zeros(6, 1, dtype=torch.bool)
    loss = WPOLoss(actor, recurrent_critic(), num_samples=3, **OPTIONS)
    steps = [backward_step(seeded(loss, b)["loss_actor"], actor) for b in (batch, batch[None])]
    assert_near(*steps, 1e-9)


@pytest.mark.parametrize("kind", ["npg", "distribution", "parameters"])
def test_padding_has_no_effect(kind):
    actor, batch = sequences("lstm")
    batch["collector", "mask"] = torch.arange(6) < torch.tensor([[4], [2]])
    other = batch.clone()
    for key in ("observation", ("next", "observation"), ("next", "reward"), "advantage"):
        other[key][~batch["collector", "mask"]] = 7.0
    if kind == "npg":
        loss = NPGLoss(actor, normalize_advantage=True)
    else:
        loss = WPOLoss(actor, recurrent_critic(), fisher=kind, **OPTIONS)
    assert_near(*(backward_step(total(seeded(loss, b)), loss) for b in (batch, other)), 1e-9)


def test_padding_that_forbids_every_action_has_no_effect():
    case = zoo.build("masked")
    batch, loss = case.rollout(), NPGLoss(case.actor)
    expected = backward_step(loss(batch[:4])["loss_objective"], case.actor)
    batch["collector", "mask"] = torch.arange(6) < 4
    batch["mask"][4:] = False
    assert_near(backward_step(loss(batch)["loss_objective"], case.actor), expected, 1e-9)
    assert loss.frozen_objective(batch)().isfinite()


def test_one_sequence_is_never_shuffled_for_the_fisher_matrix():
    actor, batch = sequences(shape=(9,))
    losses = [NPGLoss(actor, fisher_fraction=x, entropy_bonus=False) for x in (0.5, 1.0)]
    assert_near(*(backward_step(loss(batch)["loss_objective"], actor) for loss in losses), 1e-9)


def test_the_line_search_reads_sequences_as_the_loss_does():
    actor, batch = sequences()
    loss = NPGLoss(actor, entropy_bonus=False)
    torch.testing.assert_close(loss.frozen_objective(batch)(), batch["advantage"].mean())


@pytest.mark.parametrize("deactivate_vmap", [False, True])
@pytest.mark.parametrize("wrap", ["checkpoint", "reentrant", "hook"])
def test_a_critic_that_torch_func_cannot_follow_gives_the_plain_ones_gradients(
    wrap, deactivate_vmap
):
    actor, batch = sequences("perceptron", (6,))
    steps = []
    for plain in (True, False):
        torch.manual_seed(0)
        layer = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 1))
        if plain or wrap == "hook":
            layer = parts.Call(lambda f, x: f(x), layer)
        else:
            layer = parts.checkpointed(layer, reentrant=wrap == "reentrant")
        if not plain and wrap == "hook":
            layer.register_forward_hook(lambda m, x, y: y.detach().numpy().sum() and None)
        critic = TensorDictSequential(
            TensorDictModule(MLP(5, 4, num_cells=[]), ["observation", "action"], ["pair"]),
            TensorDictModule(layer, ["pair"], ["state_action_value"]),
        )
        loss = WPOLoss(actor, critic.double(), deactivate_vmap=deactivate_vmap, **OPTIONS)
        steps.append(backward_step(total(seeded(loss, batch)), loss))
    assert_near(*steps, 1e-9)
