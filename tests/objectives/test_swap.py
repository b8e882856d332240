"""What a script that was written for SACLoss or ClipPPOLoss goes on to do with its loss."""

import warnings

import pytest
import torch
import zoo
from pipelines import (
    assert_near,
    backward_step,
    family_actor,
    mlp_critic,
    on_policy_batch,
    seeded,
    total,
    transitions,
    weights,
)
from tensordict.nn import TensorDictSequential
from torch import nn
from torchrl.modules import MLP, PercentileValueNorm, ValueOperator
from torchrl.objectives import ClipPPOLoss, SACLoss, SoftUpdate

from torchrl_wpo import NPGLoss, WPOLoss
from torchrl_wpo.modules import project_weights

pytestmark = pytest.mark.filterwarnings("ignore:No target network updater")


def stale_batch(actor):
    batch = on_policy_batch(actor, 32)
    return batch.set("action_log_prob", batch["action_log_prob"] + 0.3 * torch.randn(32))


def npg(**options):
    torch.manual_seed(0)
    return NPGLoss(actor=family_actor("normal"), critic=ValueOperator(nn.Linear(3, 1)), **options)


def wpo(family="tanh", **options):
    torch.manual_seed(0)
    return WPOLoss(family_actor(family), mlp_critic(), **options)


def assert_alike(first, second, batch):
    outs = [seeded(loss, batch.clone()) for loss in (first, second)]
    torch.testing.assert_close(*(out.to_dict() for out in outs))
    assert set(first.out_keys) == set(second.out_keys)
    torch.testing.assert_close(
        backward_step(total(outs[0]), first), backward_step(total(outs[1]), second)
    )


@pytest.mark.parametrize(
    ("built", "name", "value"),
    [
        ({}, "loss_function", "l2"),
        ({}, "entropy_bonus", False),
        ({"entropy_bonus": False}, "entropy_bonus", True),
        ({"entropy_bonus": False, "target_entropy": -7.0}, "entropy_bonus", True),
        ({}, "velocity", "radial"),
        ({"velocity": "power"}, "velocity_exponent", 0.5),
        ({}, "control_variate", True),
        ({}, "reduction", "none"),
        ({"family": "mixture"}, "damping", 0.5),
        ({"family": "mixture", "block_fisher": False}, "fisher_samples", 7),
        ({"family": "mixture"}, "num_samples", 200),
        ({"family": "mixture"}, "block_fisher", False),
        ({"family": "mixture"}, "fisher", "parameters"),
        ({"kl_scale_weight": 1.0}, "kl_mean_weight", 5.0),
        ({"kl_scale_bound": 1.0}, "kl_scale_bound", 5.0),
    ],
)
def test_a_setting_of_wpo_that_is_assigned_later_acts_as_if_built_so(built, name, value):
    later, fresh = wpo(**built), wpo(**{**built, name: value})
    setattr(later, name, value)
    for loss in (later, fresh):
        next(loss.actor_network.parameters()).data += 0.1  # away from the target actor
    assert_alike(later, fresh, transitions(8))


@pytest.mark.parametrize(
    ("built", "name", "value"),
    [
        ({"entropy_bonus": False}, "entropy_bonus", True),
        ({"critic_coeff": 0.0}, "critic_coeff", 0.5),
        ({}, "clip_epsilon", 0.1),
        ({"clip_epsilon": 0.1}, "clip_epsilon", (0.1, 0.3)),
        ({"clip_epsilon": 0.1}, "clip_epsilon", None),
        ({}, "max_kl", None),
        ({}, "loss_critic_type", "l2"),
    ],
)
def test_a_setting_of_npg_that_is_assigned_later_acts_as_if_built_so(built, name, value):
    later, fresh = npg(**built), npg(**{**built, name: value})
    setattr(later, name, value)
    assert_alike(later, fresh, stale_batch(later.actor_network))


def test_an_assignment_that_cannot_hold_is_refused_by_name():
    for loss, name, value in [
        (wpo(), "kl_mean_weight", 1.0),
        (wpo(kl_mean_weight=1.0), "kl_mean_bound", 0.1),
        (wpo(), "transport", "both"),
        (wpo(), "loss_function", "huber"),
        (npg(), "reduction", "avg"),
        (npg(), "damping", -1),
    ]:
        with pytest.raises((AttributeError, ValueError), match=name):
            setattr(loss, name, value)
    case = zoo.build("perceptron", torch.float32)  # it has no spec
    loss = WPOLoss(case.actor, mlp_critic(), entropy_bonus=False)
    loss.load_state_dict(loss.state_dict())
    loss.entropy_bonus = True
    with pytest.raises(RuntimeError, match="target_entropy"):
        loss(transitions(4))


def test_a_schedule_writes_to_the_clipping_range():
    loss, batch = npg(), stale_batch(npg().actor_network)
    loss.clip_epsilon.copy_(0.1)
    assert_alike(loss, npg(clip_epsilon=0.1), batch)
    loss.clip_epsilon_high.copy_(0.3)
    loss.clip_epsilon_low = 0.05
    assert_alike(loss, npg(clip_epsilon=(0.05, 0.3)), batch)


@pytest.mark.parametrize(
    "options",
    [
        {"delay_actor": True},
        {"delay_actor": True, "max_importance_ratio": 1.2},
        {"max_importance_ratio": 1.1},
        {"advantage_norm": PercentileValueNorm()},
        {"clip_epsilon": (0.1, 0.3), "clip_value": 0.1},
        {"functional": False},
    ],
)
def test_ppos_keywords_and_its_state_dict_carry_over(options):
    if "advantage_norm" in options:
        options["advantage_norm"].update(100 * torch.randn(64, 1))
    torch.manual_seed(1)
    actor, critic = family_actor("normal"), ValueOperator(nn.Linear(3, 1))
    theirs = ClipPPOLoss(actor, critic, **options)
    next(actor.parameters()).data += 0.2
    ours = npg(max_kl=None, damping=1e6, **{**options, "clip_epsilon": None})
    ours.load_state_dict(theirs.state_dict())
    batch = stale_batch(actor).set("state_value", torch.randn(32, 1))
    expected, out = theirs(batch), ours(batch)
    torch.testing.assert_close(
        {key: out[key] for key in expected.to_dict()}, {k: v.mean() for k, v in expected.items()}
    )
    gradient = backward_step(expected["loss_objective"] + expected["loss_entropy"], actor)
    assert_near(1e6 * backward_step(out["loss_objective"], ours.actor_network), gradient, 1e-4)


def test_a_loss_that_does_not_clip_saves_what_it_always_did():
    assert "clip_epsilon" not in npg().state_dict()
    loss = npg(clip_epsilon=0.3)
    loss.load_state_dict(npg().state_dict())
    assert loss.clip_epsilon == pytest.approx(0.3)


def test_sacs_state_dict_starts_the_target_actor_as_the_loaded_actor():
    torch.manual_seed(1)
    theirs = SACLoss(family_actor("tanh"), mlp_critic(), alpha_init=0.3)
    ours = wpo(kl_mean_weight=1.0, kl_scale_bound=0.1, control_variate=True)
    ours.load_state_dict(theirs.state_dict())
    out = ours(transitions(8))
    assert torch.equal(weights(ours.actor_network), weights(theirs.actor_network))
    assert (out["kl_mean"], out["kl_scale"], out["alpha"]) == pytest.approx((0, 0, 0.3))
    with pytest.raises(RuntimeError, match="log_alpha"):
        ours.load_state_dict({k: v for k, v in theirs.state_dict().items() if k != "log_alpha"})


@pytest.mark.parametrize("kind", ["npg", "wpo"])
def test_a_sum_scales_a_step_that_no_kl_sizes(kind):
    steps = []
    for reduction in ("mean", "sum"):
        if kind == "npg":
            loss, key = npg(max_kl=None, reduction=reduction), "loss_objective"
            batch = stale_batch(loss.actor_network)
        else:
            loss, key = wpo(fisher="parameters", reduction=reduction), "loss_actor"
            batch = transitions(32)
        batch["collector", "mask"] = torch.arange(32) < 20
        steps.append(backward_step(loss(batch)[key], loss.actor_network))
    assert_near(steps[1], 20 * steps[0], 1e-5)


@pytest.mark.parametrize("clip_epsilon", [0, 0.0, (0, 0.2), (0.2, 0)])
def test_a_range_may_be_empty_on_either_side(clip_epsilon):
    ours = npg(max_kl=None, damping=1e6, clip_epsilon=clip_epsilon)
    actor, batch = ours.actor_network, stale_batch(ours.actor_network)
    expected = ClipPPOLoss(actor, ours.critic_network, clip_epsilon=clip_epsilon)(batch)
    gradient = backward_step(expected["loss_objective"] + expected["loss_entropy"], actor)
    assert_near(1e6 * backward_step(ours(batch)["loss_objective"], actor), gradient, 1e-4)


@pytest.mark.parametrize("clip_epsilon", [None, 0.2])
def test_a_ppo_loop_stays_near_the_batch_or_is_told_how_to(clip_epsilon):
    loss = npg(clip_epsilon=clip_epsilon, cg_iterations=2)
    batch = on_policy_batch(loss.actor_network, 256)
    batch["advantage"] = batch["action"].sum(-1, keepdim=True)
    optimizer = torch.optim.Adam(loss.parameters(), 3e-3)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for rows in torch.cat([torch.randperm(256) for _ in range(10)]).view(80, -1):
            optimizer.zero_grad()
            total(loss(batch[rows])).backward()
            optimizer.step()
    told = [w for w in caught if "clip_epsilon=0.2" in str(w.message)]
    assert len(told) == (clip_epsilon is None)
    assert (loss(batch)["kl_approx"] < 0.15) == (clip_epsilon is not None)


def test_a_control_variate_that_began_in_inference_mode_trains():
    loss = wpo(control_variate=True)
    with torch.inference_mode():
        loss(transitions(8))
    before = loss.control_variate.moments.clone()
    total(loss(transitions(8))).backward()
    assert not torch.equal(loss.control_variate.moments, before)


def test_the_target_of_a_shared_trunk_lags_as_in_sac():
    lags = []
    for kind in (SACLoss, WPOLoss):
        torch.manual_seed(0)
        actor = zoo.build("shared_trunk", torch.float32).actor
        head = ValueOperator(MLP(6, 1, num_cells=[4]), ["hidden", "action"])
        critic = TensorDictSequential(actor[0], head)
        loss = kind(actor, critic, separate_losses=True, target_entropy=-2.0)
        updater, trunk = SoftUpdate(loss, tau=0.01), next(actor.parameters())
        trunk.data += 0.1
        updater.step()
        loss(transitions(8))
        target = loss.target_qvalue_network_params["module", "0", "module", "0", "weight"]
        lags.append(float((trunk.detach() - target).mean()))
    assert lags == pytest.approx([0.1, 0.1])


def test_project_weights_refuses_a_layer_norm_critic():
    critic = nn.Module()
    critic.hidden = nn.Sequential(nn.Linear(5, 8, bias=False), nn.LayerNorm(8), nn.Linear(8, 1))
    before = weights(critic)
    with pytest.raises(ValueError, match="no weights of a BatchNormCritic"):
        project_weights(critic)
    assert torch.equal(weights(critic), before)


def test_a_batch_that_batch_normalisation_collected_in_training_mode_is_named():
    case = zoo.layer(nn.BatchNorm1d(4))
    case.shape = (64,)
    case.actor[0].module[0].module[0].bias.data += 5
    with pytest.warns(UserWarning, match="batch normalisation in evaluation mode"):
        NPGLoss(case.actor, clip_epsilon=0.2)(case.rollout(torch.float32))


def test_a_schedule_leaves_the_selected_outputs_alone():
    loss = npg().select_out_keys("loss_objective")
    loss.critic_coeff = 0.5
    assert loss.out_keys == ["loss_objective"]


def test_a_saved_target_entropy_of_zero_gives_way_when_the_bonus_is_switched_on():
    loss = wpo(entropy_bonus=False)
    loss.load_state_dict({**loss.state_dict(), "_target_entropy": torch.tensor(0.0)})
    loss.entropy_bonus = True
    assert loss.target_entropy == -2
