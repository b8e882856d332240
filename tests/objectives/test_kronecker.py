"""``NPGLoss(fisher="kfac")``, against dense Fisher matrices that are formed here."""

import pytest
import torch
import zoo
from pipelines import actor_of, assert_near, backward_step, on_policy_batch, seeded, weights
from tensordict.nn import AddStateIndependentNormalScale
from torch import distributions as D
from torch import nn
from torchrl.modules import IndependentNormal
from torchrl.objectives import ClipPPOLoss

from torchrl_wpo import NPGLoss
from torchrl_wpo.trainers import LineSearchStepper

pytestmark = pytest.mark.filterwarnings("ignore")
PLAIN = {"max_kl": None, "entropy_bonus": False}


def step_of(actor, batch, **options):
    loss = NPGLoss(actor, **PLAIN | {"fisher": "kfac"} | options)
    return backward_step(loss(batch)["loss_objective"], actor)


def gradient_of(actor, batch):
    log_prob = actor.get_dist(batch.copy()).log_prob(batch["action"])
    return backward_step(-(log_prob * batch["advantage"][:, 0]).mean(), actor)


def gaussian(network, actions, learns_scale=False):
    scale = AddStateIndependentNormalScale(actions, scale_mapping="exp", init_value=-0.5)
    network = nn.Sequential(network, scale.requires_grad_(learns_scale)).double()
    return actor_of(network, ["loc", "scale"], IndependentNormal)


def skewed_batch(actor, rows):
    """Its features are correlated and off centre, so the natural step is far from the gradient."""
    batch = on_policy_batch(actor, rows, dtype=torch.float64)
    batch["observation"] = 1 + batch["observation"] @ torch.ones(3, 3).triu().double()
    with torch.no_grad():
        dist = actor.get_dist(batch.copy())
        batch["action"] = dist.sample()
        batch["action_log_prob"] = dist.log_prob(batch["action"])
    batch["advantage"] += batch["action"].reshape(rows, -1)[:, :1] * batch["observation"][:, 1:2]
    return batch


def with_ones(rows):
    return torch.cat([rows, torch.ones(len(rows), 1)], 1)


def as_matrix(flat, layer):
    weight, bias = flat.split([layer.weight.numel(), layer.out_features])
    return torch.cat([weight.view_as(layer.weight), bias[:, None]], 1)


def test_one_linear_layer_under_a_fixed_scale_takes_the_exact_step():
    actor = gaussian(layer := nn.Linear(3, 1), 1)
    batch = skewed_batch(actor, 50)
    rows = with_ones(batch["observation"])
    fisher = rows.T @ rows / 50 * torch.e  # the variance is 1/e
    expected = torch.linalg.solve(fisher, as_matrix(gradient_of(actor, batch), layer)[0])
    expected *= (2 * 0.02 / (expected @ fisher @ expected)).sqrt()
    assert_near(step_of(actor, batch, damping=0.0, max_kl=0.02), expected, 1e-7)


@pytest.mark.parametrize("kind", ["gaussian", "categorical"])
def test_each_layer_solves_with_its_damped_kronecker_product(kind):
    first, last = nn.Linear(3, 4), nn.Linear(4, 3)
    network = nn.Sequential(first, nn.Tanh(), last).double()
    is_gaussian = kind == "gaussian"
    actor = gaussian(network, 3) if is_gaussian else actor_of(network, ["logits"], D.Categorical)
    batch = skewed_batch(actor, 40_000)
    with torch.no_grad():
        hidden = first(batch["observation"]).tanh()
        p = last(hidden).softmax(-1)
        own = torch.diag_embed(p) - p[:, :, None] * p[:, None]
        own = torch.e * torch.eye(3).double().expand_as(own) if is_gaussian else own
        back = last.weight * (1 - hidden**2)[:, None]
        outputs = (back.mT @ own @ back).mean(0), own.mean(0)
    found, gradient = (
        x.split([16, 15]) for x in (step_of(actor, batch), gradient_of(actor, batch))
    )
    for i, (layer, rows) in enumerate([(first, batch["observation"]), (last, hidden)]):
        x, d = with_ones(rows).T @ with_ones(rows) / len(rows), outputs[i]
        ratio = (x.diag().mean() / d.diag().mean()).sqrt()
        x, d = (m + r * 0.1**0.5 * torch.eye(len(m)) for m, r in ((x, ratio), (d, 1 / ratio)))
        expected = torch.linalg.solve(torch.kron(d, x), as_matrix(gradient[i], layer).flatten())
        assert_near(as_matrix(found[i], layer).flatten(), expected, 0.02)


def test_a_scale_that_no_state_affects_takes_a_share_of_its_natural_step():
    actor = gaussian(nn.Linear(3, 2), 2, learns_scale=True)
    batch = skewed_batch(actor, 40_000)
    batch["advantage"] += batch["action"].square().sum(-1, keepdim=True)
    expected = 0.25 * gradient_of(actor, batch)[-2:] / (2 + 0.1)
    assert_near(step_of(actor, batch, scale_share=0.25)[-2:], expected, 0.04)


def test_many_other_weights_take_the_exact_step_of_their_block():
    convolution = nn.Conv1d(3, 40, 1)
    layers = nn.Unflatten(-1, (3, 1)), convolution, nn.Flatten(-2), nn.Tanh(), nn.Linear(40, 2)
    actor = gaussian(nn.Sequential(*layers), 2)
    batch = skewed_batch(actor, 30)
    found = step_of(actor, batch, cg_iterations=60)[:160]
    layers[-1].requires_grad_(False)
    assert_near(found, step_of(actor, batch, fisher="exact", cg_iterations=60), 1e-5)


@pytest.mark.parametrize("name", zoo.ZOO)
def test_every_actor_steps_uphill_by_the_asked_kl(name):
    case = zoo.build(name)
    batch, actor = case.rollout(), case.actor
    damped = step_of(actor, batch, damping=1e14, scale_share=1.0)
    gradient = step_of(actor, batch, damping=1e14, fisher="exact")
    assert_near(damped, gradient, 1e-3)
    assert step_of(actor, batch) @ gradient > 0
    loss = NPGLoss(actor, fisher="kfac", max_kl=1e-8, entropy_bonus=False, fisher_samples=500)
    objective, before = loss.frozen_objective(batch), weights(actor)
    with torch.no_grad():
        objective()
        LineSearchStepper(loss, backtrack=False)(batch)
        objective()
    size = max(objective.kl, 0.1 / 4 * (weights(actor) - before).square().sum())
    assert float(size) == pytest.approx(
        1e-8, rel=0.02 if case.gaussian else 0.3
    )  # or it is sampled


def test_a_nearly_certain_choice_is_not_thrown_away():
    """Its Fisher matrix is tiny, so a step of that quadratic KL would change every choice."""
    actor = actor_of(layer := nn.Linear(3, 2).double(), ["logits"], D.Categorical)
    with torch.no_grad():
        layer.weight.zero_()
        layer.bias.copy_(torch.tensor([12.0, 0]))
    batch = skewed_batch(actor, 100)
    batch["advantage"] = -torch.ones_like(batch["advantage"])
    assert step_of(actor, batch, max_kl=0.01).square().sum() == pytest.approx(4 * 0.01 / 0.1)


def test_the_factors_are_a_mean_over_batches_that_a_bad_one_cannot_spoil():
    actor = gaussian(layer := nn.Linear(3, 1), 1)
    loss = NPGLoss(actor, fisher="kfac", damping=0.0, **PLAIN)
    batches = [skewed_batch(actor, 2) for _ in range(12)]  # each alone has a singular matrix
    broken = batches[0].clone().set("observation", torch.full((2, 3), torch.nan).double())
    for batch in batches:
        loss(broken)
        for _ in range(8):
            assert backward_step(loss(batch)["loss_objective"], actor).isfinite().all()
    rows = with_ones(torch.cat([*batches, batches[0]])["observation"])
    gradient = as_matrix(gradient_of(actor, batches[0]), layer)[0]
    expected = torch.linalg.solve(rows.T @ rows, gradient)
    found = backward_step(loss(batches[0])["loss_objective"], actor)
    assert_near(found / found.norm(), expected / expected.norm(), 1e-6)


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_masked_rows_count_for_nothing(reduction):
    actor = gaussian(nn.Linear(3, 1), 1)
    batch = skewed_batch(actor, 30)
    expected = step_of(actor, batch[:20], damping=0.0, max_kl=0.01)
    batch["collector", "mask"] = torch.arange(30) < 20
    batch["observation"][20:] *= 100
    loss = NPGLoss(actor, fisher="kfac", damping=0.0, entropy_bonus=False, reduction=reduction)
    value = loss(batch)["loss_objective"]
    found = backward_step(value.sum() / 20 if value.ndim else value, actor)
    assert_near(found, expected, 1e-6)


def test_its_state_is_still_that_of_ppo_and_it_follows_a_frozen_layer():
    network = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 2))
    actor = gaussian(network, 2)
    batch, loss = skewed_batch(actor, 30), NPGLoss(actor, fisher="kfac", clip_epsilon=0.2, **PLAIN)
    loss(batch)
    ClipPPOLoss(actor, None).load_state_dict(loss.state_dict())
    network[0].requires_grad_(False)
    found = backward_step(seeded(loss, batch)["loss_objective"], actor)
    assert_near(found, seeded(step_of, actor, batch), 1e-9)
    with pytest.raises(ValueError, match="two ways"):
        step_of(actor, batch, regression="npg")
