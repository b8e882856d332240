"""A closed form serves only a class whose behaviour it describes."""

import pytest
import torch
import zoo
import zoo_parts as parts
from pipelines import (
    assert_near,
    bandit_loss,
    free_actor,
    on_policy_batch,
    seeded,
    states,
    wpo_step,
)
from torch import distributions as D
from torchrl.modules import TanhNormal

from torchrl_wpo import NPGLoss
from torchrl_wpo.modules import TanhMultivariateNormal


def shifted(parent):
    class Shifted(parent):
        def sample(self, sample_shape=()):
            return super().sample(sample_shape) + 3

        def log_prob(self, value):
            return super().log_prob(value - 3)

    return Shifted


def peak(at):
    return lambda action: -(action - at).square()


@pytest.mark.parametrize(
    ("parent", "params"),
    [
        (D.Normal, {"loc": [0.1], "scale": [0.5]}),
        (TanhNormal, {"loc": [0.1], "scale": [0.5]}),
        (TanhMultivariateNormal, {"loc": [0.1], "scale_tril": [[0.5]]}),
        (D.Beta, {"concentration1": [8.0], "concentration0": [9.0]}),
    ],
)
def test_a_subclass_that_shifts_its_actions_takes_its_parents_step_on_a_shifted_q(parent, params):
    actor = free_actor(shifted(parent), **params)
    options = {"num_samples": 100_000, "transport": "action", "damping": 0.0}
    expected = wpo_step(free_actor(parent, **params), peak(0.9), **options)
    assert wpo_step(actor, peak(3.9), **options) == pytest.approx(expected, rel=0.05)
    batch = on_policy_batch(actor, 8, dtype=torch.float64)
    assert NPGLoss(actor)(batch)["kl_approx"].abs() < 1e-9


def test_a_squashed_subclass_moves_its_own_latent_samples():
    """It acts with twice its scale, so this is case B with half of its Δσ."""
    actor = free_actor(parts.Wider, loc=[0.3], scale=[0.25])
    assert wpo_step(actor, peak(0.6)) == pytest.approx([0.65792, -0.58053 / 2], rel=0.02)
    parent = free_actor(TanhNormal, loc=[0.3], scale=[0.5])
    log_probs = [
        bandit_loss(x, peak(0), num_samples=100_000).actor_loss(states())[1]["log_prob"].item()
        for x in (actor, parent)
    ]
    assert log_probs[0] == pytest.approx(log_probs[1], abs=0.01)


def test_a_subclass_that_overrides_only_rsample_is_sampled_by_it():
    class Moved(D.Normal):
        def rsample(self, sample_shape=()):
            return super().rsample(sample_shape) + 3

        def log_prob(self, value):
            return super().log_prob(value - 3)

    step = wpo_step(free_actor(Moved, loc=[0.0], scale=[1.0]), peak(4.0))
    assert step == pytest.approx([2, -2], rel=0.03)


def test_learned_bounds_take_a_step_and_fixed_ones_keep_the_closed_form():
    case = zoo.family(
        TanhNormal,
        ["loc", "scale", "high"],
        parts.Call(lambda x: (x[:, :2], *x[:, 2:].exp().chunk(2, -1))),
        6,
    )
    loss = NPGLoss(case.actor)
    loss(case.rollout(torch.float32))["loss_objective"].backward()
    assert list(case.actor.parameters())[-1].grad[4:].abs().min() > 0


def test_a_velocity_stays_on_the_simplex():
    """Q is constant on the simplex, though its gradient is not zero."""
    actor = free_actor(D.Dirichlet, concentration=[3.0, 4.0, 5.0])
    assert abs(wpo_step(actor, lambda a: a.sum(-1), num_samples=100)).max() < 1e-9
    pair = wpo_step(
        free_actor(D.Dirichlet, concentration=[2.5, 4.0]),
        lambda a: peak(0.6)(a[..., 0]),
        damping=0.0,
    )
    assert pair == pytest.approx([18.5247 / 2, 21.6698 / 2], rel=0.05)  # Beta's, shared by two


@pytest.mark.parametrize(
    "name", ["masked_one_hot", "padded_indices", "bernoulli", "cholesky", "beta"]
)
def test_each_family_draws_as_its_distribution_does(name):
    case, seen = zoo.build(name), []
    batch = case.rollout()

    def value(observation, action):
        seen.append(action.detach() + 0)
        return action.reshape(len(observation), -1).double().sum(-1)

    loss = bandit_loss(case.actor, value, bootstrap="max", bootstrap_samples=4000)
    with torch.no_grad():
        loss.qvalue_loss(batch)
    dist = case.actor.get_dist(batch["next"].copy())
    ours, theirs = seen[0].unflatten(0, (4000, -1)), dist.sample([4000])

    def log_probs(actions):
        many = batch["next"].expand(4000, *batch.shape).reshape(-1)
        return case.actor.get_dist(many).log_prob(actions.flatten(0, 1)).unflatten(0, (4000, -1))

    assert log_probs(ours).min() > -50
    for measure in (torch.Tensor.double, log_probs):
        difference = (measure(ours) - measure(theirs)).mean(0)
        assert difference.abs().max() < 0.1 * measure(theirs).std(0).max()

    loss.num_samples = 4000
    log_prob = loss.actor_loss(batch["next"].set("action", batch["action"]))[1]["log_prob"]
    torch.testing.assert_close(log_prob, log_probs(theirs).mean(0), atol=0.1, rtol=0)


@pytest.mark.parametrize(
    ("kind", "params"),
    [
        (D.Normal, {"loc": [0.1, 0.4], "scale": [0.5, 2.0]}),
        (TanhMultivariateNormal, {"loc": [0.1, 0.4], "scale_tril": [[0.5, 0], [0.3, 0.8]]}),
        (D.Beta, {"concentration1": [8.0, 3.0], "concentration0": [9.0, 4.0]}),
    ],
)
def test_each_closed_form_solves_with_the_fisher_matrix_of_the_step_over_weights(kind, params):
    """Here the weights are the distribution's parameters, so the two steps are one."""
    actor = free_actor(kind, **params)

    def step(fisher):
        options = {"fisher": fisher, "damping": 0.0, "cg_iterations": 30, "reweight": 1.0}
        return torch.tensor(
            wpo_step(actor, lambda a: peak(0.6)(a).sum(-1), num_samples=4, **options)
        )

    assert_near(seeded(step, "distribution"), seeded(step, "parameters"), 1e-6)
