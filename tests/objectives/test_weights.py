"""Which weights a step moves, and how it gets their Jacobian."""

import copy
import pickle
import re
import warnings

import pytest
import torch
import zoo
import zoo_parts as parts
from pipelines import assert_near, backward_step, on_policy_batch, weights
from tensordict.nn import TensorDictModule
from torch import nn
from torchrl.modules import ProbabilisticActor
from torchrl.objectives import ClipPPOLoss

from torchrl_wpo import NPGLoss
from torchrl_wpo.trainers import LineSearchStepper

PLAIN = {"max_kl": None, "damping": 1e7, "entropy_bonus": False}


def gradients(actor, batch, trained):
    """Ours under a huge damping, and ClipPPOLoss's."""
    ours = 1e7 * backward_step(NPGLoss(actor, **PLAIN)(batch)["loss_objective"], trained)
    theirs = ClipPPOLoss(actor, None, entropy_bonus=False)(batch)["loss_objective"]
    return ours, backward_step(theirs, trained)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("perceptron", []),
        ("shared_agents", []),
        ("aliased_weight", []),
        ("numpy_hook", ["plain autograd"]),
        ("lstm", ["plain autograd"]),
        ("attention", ["plain autograd"]),
        ("once_differentiable", ["central differences"]),
    ],
)
def test_each_fallback_serves_only_where_it_must_and_is_close_in_float32(name, expected, recwarn):
    case = zoo.build(name)
    batch = case.rollout()
    # An unfinished solve magnifies float32's rounding, whichever Jacobian it uses.
    converged = {"entropy_bonus": False, "cg_iterations": 100}
    exact = backward_step(NPGLoss(case.actor, **converged)(batch)["loss_objective"], case.actor)
    recwarn.clear()
    warnings.simplefilter("always")
    batch = batch.apply(lambda x: x.float() if x.is_floating_point() else x)
    out = NPGLoss(case.actor.float(), **converged)(batch)
    assert_near(backward_step(out["loss_objective"], case.actor).double(), exact, 0.003)
    told = "\n".join(str(warning.message) for warning in recwarn)
    assert re.findall(r"falls back on ([\w ]+)", told) == expected


class ClippedGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return grad.sign()


def test_a_gradient_that_is_no_derivative_is_refused_and_nothing_moves():
    case = zoo.layer(parts.Call(ClippedGradient.apply))
    batch, before = case.rollout(torch.float32), weights(case.actor)
    with pytest.raises(RuntimeError, match=r"no second derivative.*Freeze the weights"):
        NPGLoss(case.actor)(batch)
    assert torch.equal(weights(case.actor), before)
    case.actor[0].module[0].requires_grad_(False)
    assert_near(*gradients(case.actor.double(), case.rollout(), case.actor), 1e-4)


def test_a_fault_in_the_users_layer_is_raised_as_it_is():
    case = zoo.layer(parts.Call(lambda x: x if not x.requires_grad else 1 / 0))
    with pytest.raises(ZeroDivisionError):
        NPGLoss(case.actor)(case.rollout(torch.float32))


def test_an_encoder_that_ran_before_the_loss_joins_the_step():
    case, encoder = zoo.build("perceptron"), nn.Linear(3, 3).double()
    batch = case.rollout()
    batch["observation"] = encoder(batch["observation"])
    batch["action_log_prob"] = case.actor.get_dist(batch.copy()).log_prob(batch["action"]).detach()
    assert_near(*gradients(case.actor, batch, nn.ModuleList([case.actor, encoder])), 1e-4)


def test_a_rollout_that_recorded_its_gradients_is_data():
    case = zoo.build("independent_normal")
    batch, loss = case.rollout(), NPGLoss(case.actor)
    expected = backward_step(loss(batch)["loss_objective"], case.actor)
    zero = sum((weight - weight.detach()).sum() for weight in case.actor.parameters())
    for key in ("observation", "action", "action_log_prob"):
        batch[key] = batch[key] + zero
    assert_near(backward_step(loss(batch)["loss_objective"], case.actor), expected, 1e-9)


def test_a_weight_that_no_module_registers_takes_the_step():
    gain = nn.Parameter(torch.ones(4))
    case = zoo.layer(parts.Call(lambda x: gain * x))
    batch = case.rollout(torch.float32)
    assert_near(*gradients(case.actor, batch, nn.ParameterList([gain])), 1e-3)
    LineSearchStepper(NPGLoss(case.actor))(batch)
    assert (gain != 1).all()


def test_hooks_on_gradients_run_once_and_not_inside_the_solve():
    case, seen = zoo.build("lstm"), []
    batch, loss = case.rollout(), NPGLoss(case.actor, entropy_bonus=False)
    expected = backward_step(loss(batch)["loss_objective"], case.actor)
    next(case.actor.parameters()).register_hook(seen.append)
    assert_near(backward_step(loss(batch)["loss_objective"], case.actor), expected, 1e-9)
    assert len(seen) == 1


def test_a_layer_that_keeps_its_output_can_still_be_pickled():
    case = zoo.build("kept_activation")
    NPGLoss(case.actor)(case.rollout())
    (kept,) = (m.last for m in case.actor.modules() if isinstance(m, parts.Remembering))
    assert pickle.loads(pickle.dumps(kept)).shape == (6, 4)


def test_an_actor_that_is_always_random_is_one_function_to_the_solve_and_the_search():
    noise = torch.randn(6, 4)
    fixed = zoo.layer(parts.Call(lambda x: x + noise), nn.Tanh())
    random = zoo.layer(parts.Call(lambda x: x + torch.randn(6, 4)), nn.Tanh())
    random.actor.load_state_dict(fixed.actor.state_dict())
    batch, steps = fixed.rollout(torch.float32), []
    for actor in (fixed.actor, random.actor):
        torch.manual_seed(0)
        loss = NPGLoss(actor, entropy_bonus=False)
        steps.append(backward_step(loss(batch)["loss_objective"], actor))
    assert_near(*steps, 1e-5)
    objective = loss.frozen_objective(batch)
    assert objective() == objective()


@pytest.mark.parametrize("resumed", [False, True])
def test_the_stepper_follows_layers_that_are_frozen_and_unfrozen_later(resumed):
    case = zoo.build("perceptron")
    critic, stem = case.critic().double(), case.actor[0].module[0]
    critic.module[0].requires_grad_(False)
    stem.requires_grad_(False)
    loss = NPGLoss(case.actor, critic)
    stepper = LineSearchStepper(loss)

    def moved():
        before = [weights(part) for part in (stem, critic.module[0], critic.module[2])]
        stepper(case.rollout())
        after = [weights(part) for part in (stem, critic.module[0], critic.module[2])]
        return [not torch.equal(*pair) for pair in zip(before, after, strict=True)]

    assert moved() == [False, False, True]
    loss.requires_grad_(True)
    assert moved() == [True, True, True]
    if resumed:
        state, stepper = copy.deepcopy(stepper.state_dict()), LineSearchStepper(loss)
        stepper.load_state_dict(state)
    stem.requires_grad_(False)
    critic.module[2].requires_grad_(False)
    assert moved() == [False, True, False]
    assert stepper.optimizer.state[critic.module[0].weight]["step"] == 2


def test_complex_weights_take_the_step():
    case = zoo.layer(parts.Rotation(4))
    batch = case.rollout(torch.float32)
    assert_near(*gradients(case.actor, batch, case.actor), 1e-3)
    assert LineSearchStepper(NPGLoss(case.actor))(batch)["rejected"] == 0


def test_a_cached_parametrisation_takes_the_step():
    case = zoo.build("weight_norm")
    batch = case.rollout()
    with nn.utils.parametrize.cached():
        assert_near(*gradients(case.actor, batch, case.actor), 1e-4)


def test_a_scan_over_time_takes_the_step_of_the_default_backend():
    case = zoo.build("gru")
    batch, loss = case.rollout(), NPGLoss(case.actor, entropy_bonus=False)
    expected = backward_step(loss(batch)["loss_objective"], case.actor)
    gru = case.actor[0].module[1]
    gru.recurrent_backend = "scan"
    assert_near(backward_step(loss(batch)["loss_objective"], case.actor), expected, 1e-9)
    assert gru.recurrent_backend == "scan"


def test_without_functional_it_follows_tensors_that_were_replaced():
    case, other = zoo.build("perceptron"), zoo.build("perceptron")
    loss = NPGLoss(case.actor, functional=False, **PLAIN)
    case.actor.load_state_dict(other.actor.state_dict(), assign=True)
    batch = case.rollout()
    actual = 1e7 * backward_step(loss(batch)["loss_objective"], case.actor)
    assert_near(actual, gradients(case.actor, batch, case.actor)[1], 1e-4)


def test_the_stepper_trains_a_value_head_that_sits_inside_the_actor():
    trunk, policy, value = nn.Linear(3, 4), nn.Linear(4, 2), nn.Linear(4, 1)
    network = parts.Call(lambda t, p, v, x: (p(t(x)), v(t(x))), trunk, policy, value)
    both = TensorDictModule(network, ["observation"], ["logits", "state_value"])
    actor = ProbabilisticActor(both, ["logits"], distribution_class=torch.distributions.Categorical)
    batch, loss = on_policy_batch(actor, 16), NPGLoss(actor, both)
    expected = weights(trunk) + backward_step(loss(batch)["loss_objective"], trunk)
    stepper, before = LineSearchStepper(loss, backtrack=False, critic_steps=2), weights(value)
    with torch.no_grad():
        stepper(batch)
    torch.testing.assert_close(weights(trunk), expected)
    assert (weights(value) != before).all()
    resumed = LineSearchStepper(loss)
    resumed.load_state_dict(stepper.state_dict())
    resumed(batch)
    assert resumed.optimizer.state[value.weight]["step"] == 3
