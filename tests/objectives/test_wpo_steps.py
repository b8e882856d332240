"""WPO's step against quadrature and published values."""

import math

import numpy as np
import oracles
import pytest
import torch
from numpy.testing import assert_allclose
from pipelines import (
    Logistic,
    bandit_loss,
    family_actor,
    free_actor,
    minus_gradient,
    mlp_critic,
    states,
    transitions,
    weights,
    wpo_step,
)
from torch import distributions as D
from torchrl.modules import IndependentNormal, TanhNormal
from torchrl.objectives import SACLoss

from torchrl_wpo import WPOLoss
from torchrl_wpo.modules import GaussianMixture, TanhGaussianMixture, TanhMultivariateNormal
from torchrl_wpo.trainers import LineSearchStepper

H, B = torch.tensor(oracles.H), torch.tensor(oracles.B)
CASE_A = {"loc": [0.5, -1.0], "scale_tril": [[1.0, 0.0], [0.6, 0.5]]}
CASE_C = {"logits": [0.4, 0.0], "loc": [[-2.0], [3.0]], "scale": [[1.5], [1.0]]}


def quadratic(a):
    return a @ B - ((a @ H) * a).sum(-1) / 2


def near(a):
    return -((a - 0.6) ** 2)


def two_peaks(a):
    return a**2 - a**4 / 100


@pytest.mark.parametrize("fisher", ["distribution", "parameters"])
def test_case_a(fisher):
    step = wpo_step(free_actor(D.MultivariateNormal, **CASE_A), quadratic, fisher=fisher, damping=0)
    assert_allclose(step, [0.5, -1.25, -2.3, 0, -1.225, -0.35], atol=0.02)


@pytest.mark.parametrize(
    ("kind", "params"),
    [
        (TanhNormal, {"loc": [0.3], "scale": [0.5]}),
        (TanhMultivariateNormal, {"loc": [0.3], "scale_tril": [[0.5]]}),
        (TanhGaussianMixture, {"logits": [0.0], "loc": [[0.3]], "scale": [[0.5]]}),
    ],
)
@pytest.mark.parametrize(
    ("transport", "expected"), [("latent", [0.65792, -0.58053]), ("action", [0.72304, -1.3247])]
)
def test_case_b(kind, params, transport, expected):
    options = {"transport": transport, "num_samples": 1_000_000, "damping": 1e-3}
    step = wpo_step(free_actor(kind, **params), near, **options)
    assert_allclose(step[-2:], expected, atol=0.02)


def test_the_oracle_gives_the_published_values():
    def squashed(theta, a):
        return oracles.normal(theta, np.arctanh(a)) - np.log1p(-(a**2))

    latent = oracles.steps_on_a_line(oracles.normal, [0.3, 0.5], lambda u: near(np.tanh(u)), -5, 5)
    assert_allclose(latent[1:], [[0.65792, -0.58053], [0.16448, -0.07257]], atol=1e-4)
    action = oracles.steps_on_a_line(squashed, [0.3, 0.5], near, -1, 1)
    assert_allclose(action[1], [0.72304, -1.3247], atol=1e-3)
    mixture = oracles.steps_on_a_line(oracles.two_normals, [0.4, -2, 3, 1.5, 1], two_peaks, -14, 14)
    assert_allclose(mixture[0], [-0.11954, -1.02246, 1.65292, 0.62609, 0.82819], atol=1e-4)
    assert_allclose(mixture[1], [-0.10909, -3.34666, 4.54174, 1.60914, 0.71064], atol=1e-4)


@pytest.mark.parametrize("options", [{}, {"antithetic": True}, {"fisher": "parameters"}])
def test_case_c(options):
    actor = free_actor(GaussianMixture, **CASE_C)
    step = wpo_step(actor, two_peaks, damping=1e-6, block_fisher=False, **options)
    step = [step[0] - step[1], *step[2:]]  # only the logits' difference matters
    assert_allclose(step, [-0.10909, -3.34666, 4.54174, 1.60914, 0.71064], atol=0.06)


def test_case_d():
    step = wpo_step(free_actor(D.Beta, concentration1=[2.5], concentration0=[4.0]), near)
    assert_allclose(step, [18.5247, 21.6698], rtol=0.02)


@pytest.mark.parametrize(
    "velocity", ["cube_root", "power", "radial", lambda x: x.sign() * x.abs() ** (1 / 3)]
)
def test_case_e(velocity):
    actor = free_actor(D.Normal, loc=[1.0], scale=[1.0])
    step = wpo_step(actor, lambda a: -(a**2) / 2, velocity=velocity)
    assert_allclose(step, [-0.7496, -0.60692], atol=0.01)


def test_a_family_with_only_sample_and_log_prob():
    expected = oracles.steps_on_a_line(oracles.logistic, [0.2, 0.7], np.sin, -20, 20)[1]
    step = wpo_step(free_actor(Logistic, centre=[0.2], width=[0.7]), lambda a: a.sin(), damping=0)
    assert_allclose(step, expected, atol=0.01)


def test_entropy_goes_inside_the_velocity_map_with_uneven_bounds():
    alpha, theta = 0.4, [0.3, 0.5]

    def soft_q(u):
        log_slope = np.log(2 / np.cosh(u) ** 2)
        return near(1 + 2 * np.tanh(u)) - alpha * (oracles.normal(theta, u) - log_slope)

    expected = oracles.steps_on_a_line(oracles.normal, theta, soft_q, -5, 5, np.cbrt)[1]
    actor = free_actor(TanhNormal, {"low": -1.0, "high": 3.0}, loc=[0.3], scale=[0.5])
    step = wpo_step(actor, near, entropy_bonus=True, alpha_init=alpha, velocity="cube_root")
    assert_allclose(step, expected, atol=0.01)


def test_the_expected_step_is_sacs_gradient():
    actor = family_actor("tanh")
    actor[-1].distribution_kwargs = {
        "low": torch.tensor([-1.0, 0.5]),
        "high": torch.tensor([3.0, 1.0]),
    }
    critics = [mlp_critic(), mlp_critic()]
    batch = transitions(4).expand(50_000, 4).reshape(-1)
    steps, values = [], []
    for kind in (SACLoss, WPOLoss):
        out = kind(actor, critics, alpha_init=0.3, delay_qvalue=False)(batch.copy())
        steps.append(minus_gradient(out["loss_actor"], actor))
        values.append(
            [out[key].item() for key in ("loss_actor", "loss_qvalue", "entropy", "alpha")]
        )
    assert (steps[0] - steps[1]).norm() < 0.02 * steps[0].norm()
    assert_allclose(*values, atol=0.02)


@pytest.mark.parametrize("family", ["normal", "cholesky"])
@pytest.mark.parametrize("control_variate", [False, True])
def test_closed_forms_equal_the_torch_func_path(family, control_variate):
    """The solve over free weights takes its cross term and score from torch.func."""
    params = CASE_A if family == "cholesky" else {"loc": [0.5, -1.0], "scale": [0.7, 1.3]}
    kind = D.MultivariateNormal if family == "cholesky" else IndependentNormal
    steps = []
    for fisher in ("distribution", "parameters"):
        torch.manual_seed(1)
        options = {"num_samples": 3, "damping": 0, "control_variate": control_variate}
        steps.append(wpo_step(free_actor(kind, **params), quadratic, fisher=fisher, **options))
    assert_allclose(*steps, atol=1e-8)


def test_a_saturated_policy_scores_its_own_samples():
    actor = free_actor(TanhNormal, loc=[12.0], scale=[0.1]).float()
    loss = bandit_loss(actor, lambda a: a, entropy_bonus=True, num_samples=10_000)
    value, report = loss.actor_loss(states())
    expected = -np.log(0.1 * np.sqrt(2 * np.pi * np.e)) + 2 * 12 - np.log(4)
    assert report["log_prob"].item() == pytest.approx(expected, abs=0.05)
    assert_allclose(minus_gradient(value, actor), [-2, 10], atol=0.5)


def test_action_transport_grows_with_saturation():
    actor = free_actor(TanhNormal, loc=[2.0], scale=[0.5])
    assert wpo_step(actor, lambda a: a, transport="action")[0] == pytest.approx(23.0, rel=0.02)


def test_block_fisher_matches_the_full_one_when_components_are_far_apart():
    params = {**CASE_C, "loc": [[-6.0], [6.0]], "scale": [[0.5], [0.7]]}
    full, block = (
        wpo_step(free_actor(GaussianMixture, **params), two_peaks, block_fisher=on, damping=1e-6)
        for on in (False, True)
    )
    assert_allclose(block, full, atol=0.06)
    assert abs(full[0]) < 0.01  # no weight moves between them


@pytest.mark.parametrize("bad", [-1.0, math.nan, math.inf])
def test_a_search_in_which_every_trial_fails_changes_no_bit(bad):
    actor = free_actor(D.Normal, loc=torch.randn(50), scale=torch.ones(50))
    start, moved = weights(actor), []

    def value(action):
        moved.append(not torch.equal(weights(actor), start))
        return action.sum(-1) + (1e6 * bad if moved[-1] else 0.0)

    loss = bandit_loss(actor, value, fisher="parameters")
    batch = transitions(4, dtype=torch.float64).set("action", torch.zeros(4, 50).double())
    assert LineSearchStepper(loss, shrink=0.5, trials=5)(batch)["rejected"] == 1
    assert sum(moved) == 5
    assert torch.equal(weights(actor), start)
