"""Every actor of the zoo, through both losses, against TorchRL's losses and dense matrices."""

import contextlib

import pytest
import torch
import zoo
from pipelines import Known, assert_near, backward_step, seeded
from tensordict.nn import TensorDictModule
from torch import distributions as D
from torch import nn
from torchrl.envs import ExplorationType, set_exploration_type
from torchrl.modules import set_recurrent_mode
from torchrl.objectives import ClipPPOLoss, SACLoss

from torchrl_wpo import NPGLoss, WPOLoss
from torchrl_wpo.trainers import LineSearchStepper

pytestmark = pytest.mark.filterwarnings("ignore:`torch.jit.script", "ignore:None of the inputs")
SAC = {"target_entropy": -2.0, "delay_qvalue": False, "deactivate_vmap": True}


def inner(dist):
    """What torch knows the KL divergence of. A squash changes no divergence."""
    if isinstance(dist, zoo.parts.Wider):
        dist = dist.twin()
    if isinstance(dist, zoo.parts.Softened):
        return D.Categorical(dist.mixed())
    if isinstance(dist, D.Categorical):
        return D.Categorical(logits=dist.logits.clamp_min(-50))
    return inner(dist.base_dist) if hasattr(dist, "base_dist") else dist


def dense_fisher(case, batch):
    """``JᵀHJ``: H is the Hessian of torch's KL divergence, and J takes one pass for each row."""
    with set_recurrent_mode(True), set_exploration_type(ExplorationType.DETERMINISTIC):
        dist = inner(case.actor.get_dist(batch.copy()))
    names = {D.MultivariateNormal: ["loc", "scale_tril"], D.Categorical: ["logits"]}
    names[D.Bernoulli] = ["logits"]
    names = names.get(type(dist)) or list(dist.arg_constraints)
    params = [getattr(dist, name) for name in names]
    flat = torch.cat([param.flatten() for param in params])

    def at(values):
        pieces = values.split([param.numel() for param in params])
        given = {n: x.view_as(p) for n, x, p in zip(names, pieces, params, strict=True)}
        if "scale_tril" in given:
            given["scale_tril"] = given["scale_tril"].tril()
        return type(dist)(**given)

    def kl(values):
        if isinstance(dist, D.Laplace):  # its KL has a kink, so take its known Fisher matrix
            return (
                (values - flat.detach()) / dist.scale.detach().flatten().repeat(2)
            ).square().sum() / 2
        return D.kl_divergence(at(flat.detach()), at(values)).sum()

    hessian = torch.autograd.functional.hessian(kl, flat.detach(), vectorize=True)
    jacobian = torch.stack([backward_step(-entry, case.actor) for entry in flat])
    return jacobian, hessian / torch.Size(case.states).numel()


def damped_solve(jacobian, hessian, gradient):
    fisher = jacobian.T @ hessian @ jacobian
    return torch.linalg.solve(fisher + 0.1 * torch.eye(len(fisher)), gradient), fisher


def check_npg(case, batch, jacobian, hessian):
    actor, options = case.actor, {"entropy_coeff": 0.1, "entropy_bonus": has_entropy(case, batch)}
    theirs = ClipPPOLoss(actor, case.critic().double(), **options)
    expected = theirs(batch)
    gradient = backward_step(expected["loss_objective"] + expected.get("loss_entropy", 0), actor)

    zoo.set_random_layers(actor, training=True)  # the loss must switch them off by itself
    loss = NPGLoss(actor, theirs.critic_network, max_kl=None, damping=1e7, **options)
    out = loss(batch)
    assert_near(1e7 * backward_step(out["loss_objective"], actor), gradient, 1e-4)
    for key in set(expected.keys()) - {"explained_variance"}:
        torch.testing.assert_close(
            out[key], expected[key].mean().to(out[key]), atol=1e-6, rtol=1e-6
        )

    natural, fisher = damped_solve(jacobian, hessian, gradient)
    loss.damping, loss.cg_iterations, loss.max_kl = 0.1, 40, 0.01
    loss.fisher_samples = 16 if case.exact else 5000
    sized = natural * (0.02 / (natural @ fisher @ natural)).sqrt()
    assert_near(
        backward_step(loss(batch)["loss_objective"], actor), sized, 1e-3 if case.exact else 0.1
    )


def has_entropy(case, batch):
    """Estimated entropies differ by their noise, so only closed forms are compared."""
    with torch.no_grad(), set_recurrent_mode(True), contextlib.suppress(NotImplementedError):
        return case.actor.get_dist(batch.copy()).entropy().isfinite().all().item()
    return False


def check_wpo(case, batch, jacobian, hessian):
    actor, critic = case.actor, case.critic(action=True).double()
    losses = [kind(actor, critic, alpha_init=0.2, **SAC) for kind in (SACLoss, WPOLoss)]
    theirs, ours = losses
    ours.load_state_dict(theirs.state_dict())
    many = torch.cat([batch] * 2000)
    expected, actual = (backward_step(seeded(x.actor_loss, many.copy())[0], actor) for x in losses)
    assert_near(actual, expected, 0.1)  # their entropy terms agree in expectation

    theirs.log_alpha.data.fill_(-50)
    ours.entropy_bonus = False
    expected, actual = (backward_step(seeded(x.actor_loss, batch.copy())[0], actor) for x in losses)
    assert_near(actual, expected, 1e-6)

    # SAC's gradient is Jᵀ(Δμ, Δσ), which gives the step over the weights wherever J has full rank.
    per_state = torch.linalg.lstsq(jacobian.T, expected, driver="gelsd").solution
    if torch.linalg.matrix_rank(jacobian) == len(jacobian):
        cross = jacobian.T @ hessian @ per_state * torch.Size(case.states).numel()
        ours.fisher, ours.damping, ours.cg_iterations = "parameters", 0.1, 40
        zoo.set_random_layers(actor, training=True)
        actual = backward_step(seeded(ours.actor_loss, batch)[0], actor)
        assert_near(actual, damped_solve(jacobian, hessian, cross)[0], 1e-3)


def check_cross_term(case, batch):
    """Under a huge damping, the step over the weights is the gradient of ``∇ₐ log π · ∇ₐQ``."""
    actor, critic = case.actor, case.critic(action=True).double()
    dist = actor.get_dist(batch.copy())
    action = seeded(dist.sample).requires_grad_()
    value = critic(batch.copy().set(case.key("action"), action))["state_action_value"]
    (velocity,) = torch.autograd.grad(value.sum(), action)
    if isinstance(dist, D.Dirichlet):
        velocity = velocity - velocity.mean(-1, keepdim=True)
    (score,) = torch.autograd.grad(dist.log_prob(action).sum(), action, create_graph=True)
    expected = backward_step(-(score * velocity).sum(-1).mean(), actor)
    options = {"fisher": "parameters", "damping": 1e8, "transport": "action", "num_qvalue_nets": 1}
    loss = WPOLoss(actor, critic, entropy_bonus=False, **options, **SAC)
    for copy, weight in zip(
        loss.qvalue_network_params.parameters(), critic.parameters(), strict=True
    ):
        copy.data.copy_(weight)
    assert_near(1e8 * backward_step(seeded(loss.actor_loss, batch)[0], actor), expected, 1e-4)


def check_reweighting(case, batch):
    """Under a huge damping, the step over the weights is the gradient that REINFORCE estimates."""

    def value(observation, action):
        numbers = action.reshape(*observation.shape[:-1], -1).double()
        return (observation[..., 0] + (numbers.cumsum(-1) ** 2).sum(-1)).sin()

    many, key = torch.cat([batch] * 4000), case.key("action")
    dist = case.actor.get_dist(many.copy())
    action = dist.sample()
    gain = value(many[case.key("observation")], action) - 0.2 * dist.log_prob(action).detach()
    expected = backward_step(-((gain - gain.mean()) * dist.log_prob(action)).mean(), case.actor)
    critic = TensorDictModule(Known(value), [case.key("observation"), key], ["state_action_value"])
    options = {"fisher": "parameters", "damping": 1e8, "alpha_init": 0.2, "num_samples": 2000}
    loss = WPOLoss(case.actor, [critic], num_qvalue_nets=1, **options, **SAC)
    assert_near(1e8 * backward_step(loss(batch)["loss_actor"], case.actor), expected, 0.15)


@pytest.mark.parametrize("name", zoo.ZOO)
def test_both_losses_take_the_right_step(name):
    case = zoo.build(name)
    batch = case.rollout()
    jacobian, hessian = dense_fisher(case, batch)
    check_npg(case, batch, jacobian, hessian)
    zoo.set_random_layers(case.actor, training=False)
    if case.gaussian:
        check_wpo(case, batch, jacobian, hessian)
    elif batch[case.key("action")].is_floating_point() and name != "bernoulli":
        check_cross_term(case, batch)
    else:
        check_reweighting(case, batch)


@pytest.mark.parametrize("name", zoo.ZOO)
def test_the_step_is_the_same_inside_the_usual_contexts(name):
    """``test_contexts.py`` tries more of them, with both losses, on a few actors."""
    case = zoo.build(name, torch.float32)
    batch = case.rollout(torch.float32)
    zoo.set_random_layers(case.actor, training=True)
    loss = NPGLoss(case.actor, case.critic(), cg_iterations=2, entropy_bonus=False)
    with torch.inference_mode():
        assert loss(batch.clone())["kl_approx"].abs() < 1e-4
    expected = backward_step(seeded(loss, batch)["loss_objective"], case.actor)
    start = nn.utils.parameters_to_vector(w for w in case.actor.parameters() if w.requires_grad)
    with torch.autocast("cpu", torch.bfloat16), torch.autograd.graph.save_on_cpu():
        size = seeded(LineSearchStepper(loss), batch)["step_size"]
    end = nn.utils.parameters_to_vector(w for w in case.actor.parameters() if w.requires_grad)
    assert_near((end - start).detach(), size * expected, 0.01)
