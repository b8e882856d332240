"""The flow's second term, against the reference values and sums over every action."""

import itertools
import math

import numpy as np
import oracles
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from pipelines import (
    Free,
    actor_of,
    assert_near,
    bandit_loss,
    free_actor,
    minus_gradient,
    states,
    wpo_step,
)
from tensordict import TensorDict
from torch import distributions as D
from torch import nn
from torchrl.modules import MaskedCategorical, OneHotCategorical, ValueOperator

from torchrl_wpo import WPOLoss, modules

Q = torch.tensor([1.0, 2, 4], dtype=torch.float64)
LOGITS = np.log([0.25, 0.25, 0.5])
WARM = {"entropy_bonus": True, "alpha_init": 0.5, "fixed_alpha": True, "num_samples": 1}
CASE_H = [-1.21781, -0.21781, 1.43562]


@pytest.mark.parametrize(("reweight", "gap", "mean"), [(1.0, 6, 1.25), ("auto", 0, 1)])
def test_case_g_a_mixture_moves_weight_between_far_modes(reweight, gap, mean):
    actor = free_actor(modules.GaussianMixture, logits=[0, 0], loc=[[-3], [3]], scale=[[0.5]] * 2)
    step = wpo_step(actor, lambda a: a, reweight=reweight, damping=1e-6)
    np.testing.assert_allclose([step[1] - step[0], *step[2:]], [gap, mean, mean, 0, 0], atol=0.06)


@pytest.mark.parametrize(
    ("kind", "value"),
    [
        (D.Categorical, lambda a: Q[a]),
        (D.OneHotCategorical, lambda a: a @ Q),
        (OneHotCategorical, lambda a: a.double() @ Q),
    ],
)
def test_case_h_is_exact_with_one_sample(kind, value):
    actor = free_actor(kind, logits=LOGITS)
    np.testing.assert_allclose(wpo_step(actor, value, **WARM), CASE_H, atol=1e-5)
    np.testing.assert_allclose(wpo_step(actor, value, **WARM, reweight=2) / 2, CASE_H, atol=1e-5)


def test_a_categorical_class_of_the_users_own_takes_the_sampled_step():
    class Own(D.Distribution):
        arg_constraints = {}  # noqa: RUF012

        def __init__(self, logits):
            self.inner = D.Categorical(logits=logits)
            super().__init__(self.inner.batch_shape, validate_args=False)

        def sample(self, sample_shape=()):
            return self.inner.sample(sample_shape)

        def log_prob(self, value):
            return self.inner.log_prob(value)

    options = WARM | {"num_samples": 100_000, "damping": 1e-6}
    step = wpo_step(free_actor(Own, logits=LOGITS), lambda a: Q[a], **options)
    np.testing.assert_allclose(step - step.mean(), CASE_H, atol=0.03)


@pytest.mark.parametrize("antithetic", [False, True])
def test_a_gaussians_mean_gains_its_variance_even_from_the_fewest_samples(antithetic):
    """With its partner as a sample's baseline, Δμ would double and Δσ would vanish."""
    actor = free_actor(D.Normal, loc=[0.5], scale=[0.8])
    options = {"num_samples": 1 + antithetic, "antithetic": antithetic, "reweight": 2.0}
    step = wpo_step(actor, lambda a: 1000 + a - a**2 / 4, states(200_000), **options)
    _, transport, natural = oracles.steps_on_a_line(
        oracles.normal, [0.5, 0.8], lambda a: a - a**2 / 4, -8, 9
    )
    np.testing.assert_allclose(step, transport + 2 * natural, atol=0.02)


def fitness_by_sums(logits, table, alpha):
    """For each independent choice, f at each class, averaged over the other choices."""
    probs = [np.exp(x) / np.exp(x).sum() for x in logits]
    found = np.zeros_like(logits)
    for action in itertools.product(*map(range, table.shape)):
        for j, k in enumerate(action):
            others = math.prod(probs[i][c] for i, c in enumerate(action) if i != j)
            found[j, k] += others * table[action]
    return found - alpha * np.log(probs)


@settings(max_examples=8, deadline=None, derandomize=True)
@given(st.integers(0, 10**6), st.integers(1, 3), st.integers(2, 4))
def test_each_independent_choice_takes_its_own_step(seed, count, classes):
    rng = np.random.default_rng(seed)
    logits, table = rng.normal(size=(count, classes)), rng.normal(size=[classes] * count)
    values = torch.tensor(table)
    actor = free_actor(D.Categorical, logits=logits)
    step = wpo_step(actor, lambda a: values[a.unbind(-1)], **WARM | {"num_samples": 20_000})
    expected = fitness_by_sums(logits, table, 0.5)
    np.testing.assert_allclose(
        step, (expected - expected.mean(1, keepdims=True)).ravel(), atol=0.04
    )


def test_a_bernoullis_logit_takes_the_whole_difference():
    logits, table = np.array([0.3, -1.0]), np.array([[0.0, 1], [2, -3]])
    values, actor = torch.tensor(table), free_actor(D.Bernoulli, logits=logits)
    options = WARM | {"num_samples": 100_000}
    step = wpo_step(actor, lambda a: values[a.long().unbind(-1)], **options)
    expected = fitness_by_sums(np.stack([0 * logits, logits], 1), table, 0.5)
    np.testing.assert_allclose(step, expected[:, 1] - expected[:, 0], atol=0.03)


@pytest.mark.parametrize("max_log_odds", [None, 4.1])
def test_a_random_subset_of_many_choices_gives_the_same_step_on_average(max_log_odds):
    values = torch.linspace(100, 102, 200, dtype=torch.float64)
    actor = free_actor(D.Categorical, logits=np.zeros(200))
    options = WARM | {"max_log_odds": max_log_odds}  # a limit that does not bind
    steps = [wpo_step(actor, lambda a: values[a], states(20), **options) for _ in range(200)]
    assert_near(torch.tensor(np.mean(steps, 0)), values - values.mean(), 0.1)


@pytest.mark.parametrize("alpha", [0.1, 1.0])
def test_max_log_odds_moves_only_the_goal_of_a_hopeless_choice(alpha):
    options = WARM | {"alpha_init": alpha, "max_log_odds": 25}
    step = wpo_step(free_actor(D.Categorical, logits=np.zeros(3)), lambda a: Q[a], **options)
    np.testing.assert_allclose(step - step[2], [max(-3, -25 * alpha), -2, 0], atol=1e-6)


def masked(mask, count=1, **options):
    network = Free([*LOGITS, 5.0])
    actor = actor_of(network, ["logits"], MaskedCategorical, **options)
    actor[-1].in_keys = actor[-1].dist_keys = ["logits", "mask"]
    return actor, states(count).set("mask", torch.tensor(mask).expand(count, 4))


@pytest.mark.parametrize("neg_inf", [-math.inf, -1e4])
def test_a_forbidden_choice_has_no_say_whatever_its_value(neg_inf):
    actor, batch = masked([True, True, True, False], neg_inf=neg_inf)
    values = torch.cat([Q, torch.tensor([math.nan])])
    np.testing.assert_allclose(
        wpo_step(actor, lambda a: values[a], batch, **WARM), [*CASE_H, 0], atol=1e-5
    )


def test_logits_that_the_network_masked_itself_count_as_forbidden():
    actor, values = free_actor(D.Categorical, logits=[*LOGITS, -1e8]), torch.cat([Q, Q[:1]])
    np.testing.assert_allclose(
        wpo_step(actor, lambda a: values[a], **WARM), [*CASE_H, 0], atol=1e-5
    )


def test_the_automatic_target_counts_only_the_allowed_choices():
    actor, batch = masked([True, True, True, False])
    loss = bandit_loss(actor, lambda a: 1.0 * a, entropy_bonus=True, target_entropy="auto")
    batch["action"] = torch.zeros(1, dtype=torch.long)
    batch["next"] = batch.exclude("action").update(ending(False))
    loss(batch)["loss_alpha"].backward()
    assert loss.log_alpha.grad == pytest.approx(1.5 * math.log(2) - 0.3 * math.log(3), abs=1e-6)


class CustomEntropy(D.Categorical):
    def entropy(self):
        return super().entropy()


@pytest.mark.parametrize(
    ("kind", "params"),
    [
        (D.Categorical, {"probs": [0.5, 0.5, 0]}),
        (D.Categorical, {"logits": [0, 0, -math.inf]}),
        (CustomEntropy, {"logits": [0, 0, -1e8]}),
    ],
)
def test_each_way_to_mask_gives_a_target_that_can_be_reached(kind, params):
    options = {"entropy_bonus": True, "target_entropy": "auto", "num_actions": 3}
    loss = bandit_loss(free_actor(kind, **params), lambda a: 1.0 * a, **options)
    loss.target_entropy_weight = 0.5
    assert loss.actor_loss(states())[1]["target"].item() == pytest.approx(0.5 * math.log(2))


def test_logits_that_forbid_everything_are_refused():
    loss = bandit_loss(free_actor(D.Categorical, logits=[-math.inf] * 3), lambda a: Q[a])
    with pytest.raises(ValueError, match="forbids every choice"):
        loss.actor_loss(states())


def ending(done):
    flag = torch.full((1, 1), done)
    return {"reward": torch.ones(1, 1, dtype=torch.float64), "done": flag, "terminated": flag}


def test_a_mask_that_forbids_everything_is_refused_unless_the_episode_has_ended():
    actor, batch = masked([True] * 4)
    loss, empty = bandit_loss(actor, lambda a: 1.0 * a), masked([False] * 4)[1]
    batch["action"] = torch.zeros(1, dtype=torch.long)
    out = loss(batch.set("next", empty.copy().update(ending(True))))
    assert all(value.isfinite() for value in out.values())
    for bad in (batch.set("next", empty.copy().update(ending(False))), None):
        with pytest.raises(ValueError, match="mask of 'action' forbids every choice"):
            loss.actor_loss(empty) if bad is None else loss(bad)


def test_the_step_over_the_weights_is_the_same_for_a_table():
    options = WARM | {"fisher": "parameters", "damping": 1e-9}
    step = wpo_step(free_actor(D.Categorical, logits=LOGITS), lambda a: Q[a], **options)
    np.testing.assert_allclose(step - step.mean(), CASE_H, atol=1e-4)


class Table(nn.Module):
    def __init__(self, values):
        super().__init__()
        self.values = nn.Parameter(torch.tensor(values))

    def forward(self, state):
        return self.values[state]


def test_a_table_of_logits_follows_mirror_descent_and_converges_linearly():
    gamma, (transition, reward, start) = 0.9, oracles.random_mdp(np.random.default_rng(0), 20, 4)
    best = start @ oracles.value_iteration(transition, reward, gamma).max(-1)
    logits, critic = Table(np.zeros((20, 4))), Table(np.zeros((20, 4)))
    loss = WPOLoss(
        actor_of(logits, ["logits"], D.Categorical),
        [ValueOperator(critic, ["observation"], ["action_value"])],
        num_qvalue_nets=1,
        entropy_bonus=False,
        reduction="sum",
    )
    batch, gaps = TensorDict(observation=torch.arange(20), batch_size=[20]), []
    for k in range(70):
        policy, size = logits.values.detach().softmax(-1).numpy(), gamma**-k
        values = oracles.action_values(transition, reward, gamma, policy)
        gaps.append(best - start @ (policy * values).sum(-1))
        loss.qvalue_network_params["module", "values"].data.copy_(torch.tensor(values))
        step = minus_gradient(loss.actor_loss(batch)[0], logits)
        logits.values.data += size * step.view(20, 4)
        mirrored = policy * np.exp(size * (values - values.max(-1, keepdims=True)))
        mirrored /= mirrored.sum(-1, keepdims=True)
        np.testing.assert_allclose(logits.values.detach().softmax(-1), mirrored, atol=1e-9)
    assert all(gap <= gaps[0] * gamma**k for k, gap in enumerate(gaps))
    assert gaps[-1] < 1e-6


@pytest.mark.parametrize("reweight", [-0.1, math.nan, "on"])
def test_a_bad_rate_is_refused_by_name(reweight):
    with pytest.raises(ValueError, match="reweight must be"):
        bandit_loss(free_actor(D.Categorical, logits=LOGITS), lambda a: Q[a], reweight=reweight)
