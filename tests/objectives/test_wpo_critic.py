"""Targets, bootstraps and the KL penalties."""

import math

import pytest
import torch
from pipelines import (
    bandit_loss,
    family_actor,
    free_actor,
    minus_gradient,
    mlp_critic,
    states,
    total,
    transitions,
    weights,
)
from tensordict import TensorDict
from tensordict.nn import TensorDictModule
from torch import distributions as D
from torch import nn
from torchrl.data import MultiStep
from torchrl.modules import MLP, ValueOperator
from torchrl.objectives import SoftUpdate, ValueEstimators

from torchrl_wpo import WPOLoss
from torchrl_wpo.objectives import CriticObjective


def episode(terminated):
    """Five steps of reward 1. Q is 0 in them, and 100 in the states that follow them."""
    done = torch.arange(5).unsqueeze(-1) == 4
    zero = torch.zeros(5, 1, dtype=torch.float64)
    after = {
        "observation": zero + 100,
        "reward": zero + 1,
        "done": done,
        "terminated": done & terminated,
    }
    return TensorDict(observation=zero, action=zero, next=after, batch_size=[5])


def targets(batch, estimator=ValueEstimators.TD0, **options):
    loss = bandit_loss(
        free_actor(D.Normal, loc=[0.0], scale=[1.0]), lambda s, a: s + 0 * a, **options
    )
    loss.make_value_estimator(estimator, gamma=1.0)
    loss(batch)
    return batch["td_error"].tolist()


@pytest.mark.parametrize(
    ("n", "terminated", "expected"),
    [
        (1, False, [101, 101, 101, 101, 101]),
        (1, True, [101, 101, 101, 101, 1]),
        (3, False, [103, 103, 103, 102, 101]),
        (3, True, [103, 103, 3, 2, 1]),
    ],
)
def test_truncation_bootstraps_and_termination_does_not(n, terminated, expected):
    n_step = MultiStep(1.0, n)
    n_step.done_keys = ["done"]
    assert targets(n_step(episode(terminated))) == expected


def test_other_value_estimators():
    assert targets(episode(False), ValueEstimators.TD1) == pytest.approx([105, 104, 103, 102, 101])


def test_skip_done_states_ignores_what_follows_a_termination():
    batch = episode(True)
    batch["next", "observation"][4] = math.nan
    assert targets(batch, skip_done_states=True)[4] == 1


@pytest.mark.parametrize(
    ("bootstrap", "expected"), [("mean", 0.0), ("max", 1 / math.sqrt(math.pi))]
)
def test_bootstrap_over_two_actions(bootstrap, expected):
    actor = free_actor(D.Normal, loc=[0.0], scale=[1.0])
    loss = bandit_loss(actor, lambda s, a: s + a, bootstrap=bootstrap, bootstrap_samples=2)
    loss.make_value_estimator(gamma=1.0)
    batch = episode(False).expand(10_000, 5).clone()
    loss(batch)
    assert batch["td_error"].mean().item() == pytest.approx(101 + expected, abs=0.02)


@pytest.mark.parametrize(("ensemble", "expected"), [("min", 1.0), ("mean", 2.0)])
def test_the_ensemble_and_that_a_list_of_critics_keeps_its_weights(ensemble, expected):
    class Slope(nn.Linear):
        def forward(self, observation, action):
            return super().forward(action)

    critics = [
        ValueOperator(Slope(1, 1, False, dtype=torch.float64), ["observation", "action"])
        for _ in range(2)
    ]
    for critic, slope in zip(critics, (1, 3), strict=True):
        nn.init.constant_(critic.module.weight, slope)
    actor = free_actor(D.Normal, loc=[5.0], scale=[0.1])
    loss = WPOLoss(actor, critics, entropy_bonus=False, ensemble=ensemble)
    assert minus_gradient(loss.actor_loss(states())[0], actor)[0] == expected


def test_each_loss_trains_its_own_weights():
    loss = WPOLoss(family_actor("tanh"), mlp_critic(), delay_qvalue=False)
    groups = {
        "loss_actor": list(loss.actor_network_params.values(True, True)),
        "loss_qvalue": list(loss.qvalue_network_params.values(True, True)),
        "loss_alpha": [loss.log_alpha],
    }
    out = loss(transitions(8))
    for key in groups:  # one backward pass each, with no retained graph, as SAC scripts do
        loss.zero_grad()
        out[key].backward()
        for name, group in groups.items():
            assert all((p.grad is not None) == (name == key) for p in group)


@pytest.mark.parametrize(("target", "direction"), [(5.0, 1), (-5.0, -1)])
def test_alpha_moves_towards_the_target_entropy(target, direction):
    loss = WPOLoss(family_actor("tanh"), mlp_critic(), target_entropy=target, delay_qvalue=False)
    loss(transitions(8))["loss_alpha"].backward()
    assert -loss.log_alpha.grad.sign() == direction


def batch_norm_critic():
    network = MLP(5, 1, num_cells=[8], norm_class=nn.BatchNorm1d, norm_kwargs={"num_features": 8})
    return ValueOperator(network, ["observation", "action"])


@pytest.mark.parametrize("joint_batch", [False, True])
def test_the_targets_normalisation_statistics_follow_the_critics(joint_batch):
    loss = WPOLoss(
        family_actor("tanh"), [batch_norm_critic(), batch_norm_critic()], joint_batch=joint_batch
    )
    SoftUpdate(loss, tau=0.01)
    loss(transitions(32))
    loss.qvalue_network.eval()
    loss(transitions(32))
    online, target = (
        p["module", "1", "running_mean"]
        for p in (loss.qvalue_network_params, loss.target_qvalue_network_params)
    )
    assert online.abs().sum() > 0
    assert torch.equal(online, target)


@pytest.mark.parametrize("make", [batch_norm_critic, lambda: mlp_critic(dropout=0.5)])
def test_the_action_gradient_sees_no_dropout_and_no_other_sample(make):
    actor, batch = family_actor("tanh"), transitions(16)
    loss = WPOLoss(actor, [make(), make()], delay_qvalue=False)
    steps = []
    for training in (False, True):
        torch.manual_seed(1)
        loss.qvalue_network.train(training)
        steps.append(minus_gradient(loss.actor_loss(batch)[0], actor))
    assert torch.equal(*steps)
    assert total(loss(batch)).isfinite()


def test_a_critic_objective_replaces_the_regression():
    class Halves(CriticObjective):
        def value(self, prediction):
            return prediction.sum(-1)

        def forward(self, prediction, target):
            return (prediction - target.unsqueeze(-1) / 2).square().sum(-1)

    critic = TensorDictModule(
        MLP(5, 2, num_cells=[8]), ["observation", "action"], ["state_action_value"]
    )
    loss = WPOLoss(
        family_actor("tanh"),
        [critic],
        num_qvalue_nets=1,
        critic_objective=Halves(),
        delay_qvalue=False,
    )
    batch = transitions(8)
    batch["next", "terminated"].fill_(True)
    halves = critic(batch.copy())["state_action_value"] - batch["next", "reward"] / 2
    torch.testing.assert_close(loss(batch)["loss_qvalue"], halves.square().sum(-1).mean())


class TestKLPenalties:
    @staticmethod
    def moved(**options):
        """A loss whose actor has gone from N(0, 2²) to N(1, 1), with a flat Q."""
        actor = free_actor(D.Normal, loc=[0.0], scale=[2.0])
        loss = bandit_loss(actor, lambda s, a: 0 * a, **options)
        SoftUpdate(loss, tau=0.01)
        for parameter in actor.parameters():
            parameter.data.fill_(1.0)
        return actor, loss, loss(episode(False))

    def test_fixed_weights_give_the_ordinary_gradient(self):
        actor, _, out = self.moved(kl_mean_weight=3.0, kl_scale_weight=5.0)
        assert out["kl_mean"].item() == pytest.approx(1 / 8)
        assert out["kl_scale"].item() == pytest.approx(1.5 - math.log(2))
        assert minus_gradient(out["loss_actor"], actor).tolist() == pytest.approx([-3 / 4, 5 * 3])

    def test_a_dual_rises_only_when_its_bound_is_broken(self):
        actor, loss, out = self.moved(kl_mean_bound=1.0, kl_scale_bound=0.1)
        assert minus_gradient(out["loss_alpha"], loss.kl_penalty).sign().tolist() == [-1, 1]
        assert [key for key in loss.out_keys if key.startswith("loss")] == [
            "loss_actor",
            "loss_qvalue",
            "loss_alpha",
        ]
        assert weights(actor).tolist() == [1, 1]


@pytest.mark.parametrize("count", [1, 2])
def test_a_list_of_critics_keeps_its_weights_and_is_trained(count):
    critics = [mlp_critic() for _ in range(count)]
    loss = WPOLoss(family_actor("tanh"), critics, num_qvalue_nets=count)
    given = TensorDict.from_modules(*critics).data
    assert (loss.qvalue_network_params.data == given).all()
    assert (loss.target_qvalue_network_params.data == given).all()
    loss.critic_loss(transitions(8)).backward()
    torch.optim.SGD(loss.parameters(), lr=0.1).step()
    moved = loss.qvalue_network_params.data != given
    assert all(changed.any() for changed in moved.values(True, True))
