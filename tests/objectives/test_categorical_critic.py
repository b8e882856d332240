"""The categorical objective, the reward scale and the batch-normalised critic."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from pipelines import family_actor, total, transitions
from scipy import signal, special, stats
from tensordict.nn import TensorDictModule
from torch import nn

from torchrl_wpo import WPOLoss
from torchrl_wpo.modules import BatchNormCritic, Normalizer, RewardScaler, project_weights
from torchrl_wpo.objectives import CategoricalObjective

OTHER_LAYERS = nn.Sequential(nn.RMSNorm(2), nn.Linear(2, 2), nn.LayerNorm(2))


def label_of(objective, target):
    """The loss's gradient in the logits is their softmax less the label."""
    logits = torch.zeros(objective.bins, dtype=torch.float64, requires_grad=True)
    objective(logits, torch.tensor(target, dtype=torch.float64)).backward()
    return 1 / objective.bins - logits.grad


@given(st.floats(-3, 7))
def test_the_loss_is_the_cross_entropy_to_a_gaussian(target):
    logits = torch.randn(21, dtype=torch.float64)
    density = stats.norm(target, 0.75 * 0.5).pdf(np.linspace(-3, 7, 21))
    expected = -density @ special.log_softmax(logits.numpy()) / density.sum()
    actual = CategoricalObjective((-3, 7), 21)(logits, torch.tensor(target, dtype=torch.float64))
    assert actual.item() == pytest.approx(expected, abs=1e-4)


@given(st.floats(-1, 5))
def test_the_best_logits_give_back_a_target_between_bins(target):
    objective = CategoricalObjective((-3, 7), 21)
    assert objective.value(label_of(objective, target).log()) == pytest.approx(target, abs=1e-3)


def test_a_target_beyond_the_support_counts_as_its_end():
    objective = CategoricalObjective((0, 1), 5)
    torch.testing.assert_close(label_of(objective, 1e30), label_of(objective, 1.0))


def test_the_support_follows_a_scaler_through_a_state_dict():
    scaler, fresh = RewardScaler(), CategoricalObjective(RewardScaler())
    objective = CategoricalObjective(scaler)
    scaler.update(torch.tensor([[-8.0]]), torch.tensor([[False]]))
    fresh.load_state_dict(objective.state_dict())
    fixed, logits, target = CategoricalObjective((-10, 10)), torch.randn(4, 51), torch.randn(4)
    for other in (objective, fresh):
        torch.testing.assert_close(other.value(logits), fixed.value(logits))
        torch.testing.assert_close(other(logits, target), fixed(logits, target))


@given(st.integers(0, 2**31), st.floats(0, 1), st.integers(1, 29))
def test_the_scale_is_the_largest_return_however_the_batches_fall(seed, gamma, cut):
    random = np.random.default_rng(seed)
    reward, done = random.normal(size=(3, 30)), random.random((3, 30)) < 0.1
    largest = max(
        np.abs(signal.lfilter([1], [1, -gamma], episode)).max()
        for lane, ends in zip(reward, done, strict=True)
        for episode in np.split(lane, np.flatnonzero(ends[:-1]) + 1)
    )
    scaler = RewardScaler(gamma)
    for part in (slice(cut), slice(cut, None)):
        scaler.update(*(torch.tensor(x[:, part, None]) for x in (reward, done)))
    assert scaler(torch.tensor(largest)).item() == pytest.approx(1)


def test_the_number_of_environments_may_change():
    scaler = RewardScaler(1.0)
    for count, time in ((2, 3), (3, 4)):
        scaler.update(torch.ones(count, time, 1), torch.zeros(count, time, 1, dtype=torch.bool))
    assert scaler.scale == 4


@pytest.mark.parametrize(
    ("call", "named"),
    [
        (lambda: CategoricalObjective((1, 0)), "low first"),
        (lambda: CategoricalObjective((0, float("inf"))), "finite"),
        (lambda: CategoricalObjective((0, 1), 1), "bins"),
        (lambda: CategoricalObjective((0, 1)).value(torch.zeros(4, 1)), "51 logits"),
        (lambda: RewardScaler(1.5), "gamma"),
        (lambda: RewardScaler().update(torch.ones(4, 5), torch.ones(4, 5).bool()), "time, 1"),
        (lambda: RewardScaler(min_scale=0), "min_scale"),
        (lambda: Normalizer(3).update(torch.ones(6, 4)), "3 features"),
        (lambda: project_weights(nn.ModuleDict({"hidden": OTHER_LAYERS})), "BatchNormCritic"),
    ],
)
def test_bad_input_is_named(call, named):
    with pytest.raises(ValueError, match=named):
        call()


def categorical_loss(**options):
    critic = TensorDictModule(
        BatchNormCritic(5, 21, hidden=[32, 32]), ["observation", "action"], ["state_action_value"]
    )
    objective = CategoricalObjective((-2, 2), 21)
    options |= {"critic_objective": objective, "joint_batch": True, "delay_qvalue": False}
    return WPOLoss(family_actor("tanh"), critic, alpha_init=0.01, **options)


def test_projection_gives_unit_rows_and_leaves_q_and_other_weights():
    loss, batch = categorical_loss(), transitions(64)
    before = loss.qvalue_network_params.detach().clone()
    values = []
    for _ in range(2):
        torch.manual_seed(0)
        values.append(loss.critic_loss(batch))
        project_weights(loss.qvalue_network_params)
    torch.testing.assert_close(*values, atol=0, rtol=1e-3)
    for name, weight in loss.qvalue_network_params.named_parameters():
        if name.endswith(("hidden.0.weight", "hidden.3.weight")):
            torch.testing.assert_close(weight.norm(dim=-1), torch.ones(2, 32))
        else:
            assert torch.equal(weight, before[tuple(name.split("."))])


@pytest.mark.parametrize(("shape", "loop"), [((128,), False), ((16, 8), True)])
def test_together_they_solve_a_bandit(shape, loop):
    loss, best = categorical_loss(deactivate_vmap=loop), torch.tensor([0.5, -0.3])
    optimizer = torch.optim.Adam(loss.parameters(), 2e-2)
    for _ in range(120):
        batch = transitions(*shape).set("action", 2 * torch.rand(*shape, 2) - 1)
        batch["next", "reward"] = 1 - (batch["action"] - best).square().sum(-1, keepdim=True)
        batch["next", "terminated"].fill_(True)
        optimizer.zero_grad()
        total(loss(batch)).backward()
        optimizer.step()
        project_weights(loss.qvalue_network_params)
    action = loss.actor_network.get_dist(batch).deterministic_sample.flatten(0, -2)
    torch.testing.assert_close(action.mean(0), best, atol=0.15, rtol=0)
