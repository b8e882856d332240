"""What a TorchRL user expects of any loss."""

import subprocess
import sys

import pytest
import torch
from pipelines import (
    FAMILIES,
    actor_of,
    family_actor,
    minus_gradient,
    mlp_critic,
    total,
    transitions,
)
from tensordict.nn import (
    NormalParamExtractor,
    TensorDictModule,
    TensorDictSequential,
)
from torch import nn
from torchrl.data import Bounded, Composite
from torchrl.modules import MLP, ProbabilisticActor, TanhNormal, ValueOperator
from torchrl.objectives import SACLoss, SoftUpdate

from torchrl_wpo import WPOLoss


def make(family="tanh", **options):
    loss = WPOLoss(family_actor(family), mlp_critic(), **options)
    SoftUpdate(loss, tau=0.01)
    return loss


def seeded_gradient(loss, batch):
    torch.manual_seed(1)
    return minus_gradient(total(loss(batch)), loss)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("shape", [(), (4,), (2, 3)])
@pytest.mark.parametrize("fisher", ["distribution", "parameters"])
def test_every_family_with_any_batch_shape(family, shape, fisher):
    loss = make(family, fisher=fisher, num_samples=2, antithetic=True, control_variate=True)
    batch = transitions(*shape)
    out = loss(batch)
    assert set(out.keys()) == {*loss.out_keys, "energy_rate"}
    assert batch["td_error"].shape == shape
    step = minus_gradient(out["loss_actor"], loss.actor_network)
    assert step.isfinite().all()
    assert step.norm() > 0


def test_it_returns_sacs_keys_and_leaves_the_batch_alone():
    batch, actor, critic = transitions(4), family_actor("tanh"), mlp_critic()
    before = batch.clone()
    ours = WPOLoss(actor, critic, delay_qvalue=False)(batch)
    assert (batch.exclude("td_error") == before).all()
    assert set(ours.keys()) == {
        *SACLoss(actor, critic, delay_qvalue=False)(batch).keys(),
        "energy_rate",
    }


def test_nested_keys_and_several_observations():
    action, inputs = ("agent", "move"), [("agent", "eyes"), "ears"]
    network = TensorDictModule(MLP(3, 4, num_cells=[8]), inputs, ["raw"])
    actor = ProbabilisticActor(
        TensorDictSequential(
            network, TensorDictModule(NormalParamExtractor(), ["raw"], ["loc", "scale"])
        ),
        in_keys=["loc", "scale"],
        out_keys=[action],
        spec=Composite({action: Bounded(-1, 1, (2,))}),
        distribution_class=TanhNormal,
    )
    critic = TensorDictModule(MLP(5, 1, num_cells=[8]), [*inputs, action], [("agent", "q")])
    loss = WPOLoss(actor, critic, delay_qvalue=False)
    loss.set_keys(
        action=action,
        state_action_value=("agent", "q"),
        reward=("agent", "prize"),
        done=("agent", "over"),
        terminated=("agent", "dead"),
        priority=("agent", "error"),
    )
    batch = transitions(4)
    batch.rename_key_("action", action)
    for side in (batch, batch["next"]):
        side[inputs[0]], side[inputs[1]] = side.pop("observation").split([2, 1], -1)
    for old, new in [("reward", "prize"), ("done", "over"), ("terminated", "dead")]:
        batch.rename_key_(("next", old), ("next", "agent", new))
    assert seeded_gradient(loss, batch).isfinite().all()
    assert batch["agent", "error"].shape == (4,)
    assert loss.target_entropy == -2


def test_a_matrix_action():
    class Critic(nn.Linear):
        def forward(self, observation, action):
            return super().forward(torch.cat([observation, action.flatten(-2)], -1))

    network = nn.Sequential(nn.Linear(3, 12), nn.Unflatten(-1, (2, 6)), NormalParamExtractor())
    actor = actor_of(network, ["loc", "scale"], TanhNormal, Bounded(-1, 1, (2, 3)), event_dims=2)
    loss = WPOLoss(
        actor,
        ValueOperator(Critic(9, 1), ["observation", "action"]),
        velocity="radial",
        delay_qvalue=False,
    )
    assert loss.target_entropy == -6
    assert seeded_gradient(loss, transitions(4).set("action", torch.rand(4, 2, 3))).isfinite().all()


@pytest.mark.parametrize("fisher", ["distribution", "parameters"])
def test_masked_rows_have_no_effect(fisher):
    loss, batch = make(fisher=fisher, control_variate=True), transitions(6)
    batch["collector", "mask"] = torch.arange(6) < 4
    other = batch.clone()
    other["observation"][4:] = 50
    other["next", "reward"][4:] = 1e6
    seeded_gradient(loss, other)
    torch.testing.assert_close(seeded_gradient(loss.eval(), batch), seeded_gradient(loss, other))


def test_reductions_and_priority_weights():
    loss, batch, weight = make(reduction="none"), transitions(4), torch.tensor([0.0, 1, 2, 5])

    def actor_and_critic(reduction, batch, finish=lambda x: x):
        loss.reduction = reduction
        torch.manual_seed(1)
        out = loss(batch.copy())
        return minus_gradient(
            finish(out["loss_actor"] + out["loss_qvalue"] + out["loss_alpha"]), loss
        )

    close = torch.testing.assert_close
    close(actor_and_critic("none", batch, torch.mean), actor_and_critic("mean", batch))
    close(actor_and_critic("none", batch, torch.sum), actor_and_critic("sum", batch))
    weighted = actor_and_critic("mean", batch.copy().set("priority_weight", weight))
    close(weighted, actor_and_critic("none", batch, lambda x: x @ weight / 8))


@pytest.mark.parametrize("family", ["tanh", "tanh_cholesky", "tanh_mixture"])
def test_float64(family):
    loss = WPOLoss(
        family_actor(family).double(),
        mlp_critic().double(),
        delay_qvalue=False,
        control_variate=True,
    )
    assert loss(transitions(4, dtype=torch.float64))["loss_actor"].dtype == torch.float64


@pytest.mark.parametrize("family", ["tanh", "tanh_cholesky", "tanh_mixture"])
def test_autocast_leaves_the_geometry_in_float32(family):
    loss, batch = make(family), transitions(64)
    plain = seeded_gradient(loss, batch)
    torch.manual_seed(1)
    with torch.autocast("cpu", torch.bfloat16):
        out = loss(batch)
    assert {value.dtype for value in out.values()} == {torch.float32}
    assert torch.cosine_similarity(minus_gradient(total(out), loss), plain, 0) > 0.99


def test_a_state_dict_restores_everything():
    options = {"control_variate": True, "kl_mean_bound": 0.1}
    loss, fresh, batch = make(**options), make(**options), transitions(4)
    total(loss(batch)).backward()
    torch.optim.SGD(loss.parameters(), lr=0.1).step()
    fresh.load_state_dict(loss.state_dict())
    assert torch.equal(seeded_gradient(loss, batch), seeded_gradient(fresh, batch))


def test_without_entropy_it_needs_no_spec_and_loss_alpha_is_zero():
    actor = actor_of(
        nn.Sequential(nn.Linear(3, 4), NormalParamExtractor()), ["loc", "scale"], TanhNormal
    )
    out = WPOLoss(actor, mlp_critic(), entropy_bonus=False, delay_qvalue=False)(transitions(4))
    out["loss_alpha"].backward()
    assert out["loss_alpha"] == 0


def test_it_runs_without_gradients_and_without_vmap():
    loss, batch = make(), transitions(4)
    expected = seeded_gradient(loss, batch)
    loss.deactivate_vmap = True
    torch.testing.assert_close(seeded_gradient(loss, batch), expected)
    with torch.no_grad():
        assert total(loss(batch)).isfinite()


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("num_samples", 0),
        ("num_samples", 1.5),
        ("antithetic", True),
        ("velocity", "cubic"),
        ("transport", "both"),
        ("fisher", "exact"),
        ("damping", -1),
        ("bootstrap", "min"),
        ("reduction", "avg"),
        ("loss_function", "huber"),
        ("kl_mean_bound", 0),
    ],
)
def test_an_invalid_option_is_named(name, value):
    with pytest.raises(ValueError, match=name):
        make(**{name: value})


def test_a_missing_key_or_a_wrong_shape_is_named():
    loss = make()
    for key in ("action", "observation", ("next", "reward"), ("next", "observation")):
        with pytest.raises(KeyError, match=key if isinstance(key, str) else key[-1]):
            loss(transitions(4).exclude(key))
    with pytest.raises(ValueError, match=r"reward.*\(4,\).*\(4, 1\)"):
        loss(transitions(4).set(("next", "reward"), torch.zeros(4)))
    with pytest.raises(ValueError, match=r"action.*\(4, 3\).*\(4, 2\)"):
        loss(transitions(4).set("action", torch.zeros(4, 3)))


def test_importing_the_losses_stays_light():
    code = "import sys, torchrl_wpo; print({'hydra', 'wandb', 'gymnasium'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
