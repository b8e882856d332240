"""Properties that the theory claims for WPO's step."""

import numpy as np
import oracles
import pytest
import torch
from numpy.testing import assert_allclose
from pipelines import (
    Free,
    Logistic,
    actor_of,
    bandit_loss,
    free_actor,
    minus_gradient,
    states,
    weights,
    wpo_step,
)
from tensordict import TensorDict
from test_wpo_steps import CASE_A, CASE_C, near, quadratic, two_peaks
from torch import distributions as D
from torch import nn
from torchrl.modules import IndependentNormal

from torchrl_wpo import NPGLoss
from torchrl_wpo.modules import GaussianMixture
from torchrl_wpo.trainers import LineSearchStepper


def npg_step(actor, function, count=200_000):
    batch = states(count)
    with torch.no_grad():
        dist = actor.get_dist(batch.copy())
        batch["action"] = dist.sample()
        batch["action_log_prob"] = dist.log_prob(batch["action"])
    q = function(batch["action"]).reshape(-1, 1)
    batch["advantage"] = q - q.mean()
    loss = NPGLoss(actor, max_kl=None, damping=1e-6, entropy_bonus=False, fisher_samples=1)
    return minus_gradient(loss(batch)["loss_objective"], actor).numpy()


def test_a_baseline_changes_nothing():
    batch = TensorDict(observation=torch.randn(5, 1, dtype=torch.float64), batch_size=[5])
    steps = []
    for function in (quadratic, lambda s, a: quadratic(a) + 1e3 * s[..., 0].exp()):
        torch.manual_seed(1)
        actor = free_actor(D.MultivariateNormal, **CASE_A)
        steps.append(wpo_step(actor, function, batch, num_samples=2))
    assert_allclose(*steps, atol=1e-12)


def test_only_the_step_over_the_weights_is_covariant():
    class Warped(Free):
        def forward(self, observation):
            x, y = super().forward(observation)
            return 3 * x + y, y.exp()

    def moved(fisher):
        """The change of (μ, σ), to first order, at μ = 1 and σ = 1."""
        torch.manual_seed(1)
        actor = actor_of(Warped([1 / 3], [0.0]), ["loc", "scale"], D.Normal)
        return np.array([[3, 1], [0, 1]]) @ wpo_step(
            actor, near, fisher=fisher, damping=0, num_samples=8
        )

    torch.manual_seed(1)
    plain = wpo_step(free_actor(D.Normal, loc=[1.0], scale=[1.0]), near, num_samples=8)
    assert_allclose(moved("parameters"), plain, atol=1e-8)
    assert np.abs(moved("distribution") - plain).max() > 1


@pytest.mark.parametrize("velocity", ["identity", "cube_root", "radial"])
def test_the_energy_falls_along_the_flow(velocity):
    actor = free_actor(D.MultivariateNormal, **CASE_A)
    loss = bandit_loss(actor, quadratic, velocity=velocity, num_samples=2000)
    optimizer = torch.optim.SGD(actor.parameters(), lr=0.03)
    energies = []
    for _ in range(20):
        mean, factor = (p.detach().numpy() for p in actor.parameters())
        spread = np.trace(oracles.H @ factor @ factor.T)
        energies.append((mean @ oracles.H @ mean + spread) / 2 - oracles.B @ mean)
        optimizer.zero_grad()
        value, report = loss.actor_loss(states())
        value.backward()
        optimizer.step()
        assert report["energy_rate"] > 0
    assert (np.diff(energies) < 0).all()


def test_the_energy_rate():
    actor = free_actor(D.Normal, loc=[1.0], scale=[0.5])
    loss = bandit_loss(actor, lambda a: -(a**2) / 2, num_samples=100_000)
    assert loss.actor_loss(states())[1]["energy_rate"].item() == pytest.approx(1.25, abs=0.02)


def test_a_vanishing_covariance_gives_the_deterministic_policy_gradient():
    class Narrow(nn.Linear):
        def forward(self, observation):
            loc = super().forward(observation)
            return loc, torch.full_like(loc, 1e-7)

    network = Narrow(3, 2, dtype=torch.float64)
    observation = torch.randn(6, 3, dtype=torch.float64)
    expected = minus_gradient(-quadratic(network(observation)[0]).mean(), network)
    actor = actor_of(network, ["loc", "scale"], IndependentNormal)
    step = wpo_step(
        actor, quadratic, TensorDict(observation=observation, batch_size=[6]), num_samples=1
    )
    assert_allclose(step, expected, atol=1e-5)


def test_wpo_and_npg_move_the_mean_alike_only_if_the_covariance_is_isotropic():
    def cosine(factor):
        actor = free_actor(D.MultivariateNormal, loc=CASE_A["loc"], scale_tril=factor)
        wpo, npg = wpo_step(actor, quadratic)[:2], npg_step(actor, quadratic)[:2]
        assert_allclose(npg, np.array(factor) @ np.array(factor).T @ wpo, atol=0.03)
        return wpo @ npg / np.linalg.norm(wpo) / np.linalg.norm(npg)

    assert cosine([[0.7, 0.0], [0.0, 0.7]]) > 0.999
    assert cosine(CASE_A["scale_tril"]) == pytest.approx(0.64, abs=0.04)


def test_npg_reference_values():
    step = npg_step(free_actor(D.MultivariateNormal, **CASE_A), quadratic)
    assert_allclose(step, [-0.25, -0.4625, -1.48, 0, -1.163, -0.0625], atol=0.04)
    step = npg_step(free_actor(GaussianMixture, **CASE_C), two_peaks)
    expected = [-3.42831, -7.36938, 4.39612, 1.78719, 0.4727]
    assert_allclose([step[0] - step[1], *step[2:]], expected, atol=0.15)


class SharedMean(Free):
    """One mean for two states, whose scales are 0.1 and 1."""

    def forward(self, observation):
        return super().forward(observation)[0], 0.1 + 0.9 * observation


def test_the_projected_step_can_point_downhill_and_the_search_then_rejects_it():
    batch = TensorDict(observation=torch.tensor([[0.0], [1.0]]).double(), batch_size=[2])
    batch["action"] = torch.zeros(2, 1).double()
    batch["next"] = batch.select("observation").update(
        {"reward": batch["action"], "done": batch["action"].bool()}
    )
    actor = actor_of(SharedMean([0.0]), ["loc", "scale"], D.Normal)

    def q(s, a):
        return (1 - 6 * s) * a

    step = wpo_step(actor, q, batch, fisher="parameters", damping=0, num_samples=1)
    assert step[0] == pytest.approx(95 / 101)
    out = LineSearchStepper(bandit_loss(actor, q, fisher="parameters"))(batch)
    assert out["rejected"] == 1
    assert weights(actor).tolist() == [0.0]


@pytest.mark.parametrize(
    ("kind", "params"),
    [(D.Normal, {"loc": [3.0], "scale": [0.5]}), (Logistic, {"centre": [3.0], "width": [0.5]})],
)
def test_the_search_shortens_a_step_that_overshoots(kind, params):
    batch = states(64)
    batch["action"] = batch["observation"]
    batch["next"] = batch.select("observation").update(
        {"reward": batch["action"], "done": batch["action"].bool()}
    )
    actor = free_actor(kind, **params)
    loss = bandit_loss(actor, near, fisher="parameters", num_samples=64)
    out = LineSearchStepper(loss, step_size=8.0, shrink=0.5)(batch)
    assert 0 < out["step_size"] < 1
    assert abs(weights(actor)[0] - 0.6) < 2.4


class TestControlVariate:
    @staticmethod
    def steps(actor, function, count, **options):
        loss = bandit_loss(actor, function, **options)
        for _ in range(30):
            loss.actor_loss(states(512))
        loss.eval()
        return torch.stack(
            [minus_gradient(loss.actor_loss(states())[0], actor) for _ in range(count)]
        )

    @pytest.mark.parametrize(
        "options", [{}, {"num_samples": 2, "antithetic": True}, {"fisher": "parameters"}]
    )
    def test_cuts_the_variance_at_a_quadratic_optimum(self, options):
        actor = free_actor(IndependentNormal, loc=[0.0, 0.0], scale=[0.5, 2.0])
        plain, corrected = (
            self.steps(
                actor,
                lambda a: -(a**2 * torch.tensor([1, 4])).sum(-1),
                100,
                control_variate=on,
                **options,
            )
            for on in (False, True)
        )
        assert plain.var(0).sum() > 20 * corrected.var(0).sum()

    @pytest.mark.parametrize(
        ("kind", "params", "function"),
        [
            (D.MultivariateNormal, CASE_A, quadratic),
            (GaussianMixture, CASE_C, two_peaks),
            (D.Beta, {"concentration1": [3.5], "concentration0": [4.0]}, near),
            (Logistic, {"centre": [0.2], "width": [0.7]}, near),
        ],
    )
    def test_is_unbiased_with_four_samples(self, kind, params, function):
        actor = free_actor(kind, **params)
        options = {"num_samples": 4, "fisher_samples": 32, "damping": 0.05}
        loss = bandit_loss(actor, function, control_variate=True, **options)
        for _ in range(5):
            loss.actor_loss(states(256))
        assert loss.control_variate.moments.abs().sum() > 0
        step = minus_gradient(loss.actor_loss(states(20_000))[0], actor).numpy()
        plain = wpo_step(actor, function, states(20_000), **options)
        assert np.linalg.norm(step - plain) < 0.03 * np.linalg.norm(plain)

    def test_learns_in_training_mode_only_and_loads_into_a_fresh_loss(self):
        def make():
            return bandit_loss(
                free_actor(D.Normal, loc=[0.0], scale=[1.0]), near, control_variate=True
            )

        loss, fresh = make(), make()
        loss.actor_loss(states(8))
        moments = loss.control_variate.moments.clone()
        loss.eval().actor_loss(states(8))
        fresh.load_state_dict(loss.state_dict())
        assert moments.numel() == 4
        assert torch.equal(fresh.control_variate.moments, moments)
