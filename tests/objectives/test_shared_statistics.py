"""A critic sees the statistics that the user updates, though the loss holds copies of them."""

import copy

import pytest
import torch
from pipelines import actor_of, total, transitions
from tensordict.nn import NormalParamExtractor
from torch import nn
from torchrl.data import Bounded
from torchrl.modules import TanhNormal, ValueOperator
from torchrl.objectives import SACLoss, SoftUpdate

from torchrl_wpo import WPOLoss
from torchrl_wpo.modules import Normalizer

SEEN = []


class Centring(nn.Module):
    """A normaliser of the user's own."""

    def __init__(self, size):
        super().__init__()
        self.register_buffer("mean", torch.zeros(size))
        self.register_buffer("unit", torch.ones(size))

    def update(self, x):
        self.mean = x.mean(0)

    def forward(self, x):
        return x - self.mean


class Critic(nn.Module):
    def __init__(self, normalizer):
        super().__init__()
        self.normalizer, self.layer = normalizer, nn.Linear(5, 1)

    def forward(self, observation, action):
        features = self.normalizer(observation)
        SEEN.append(features.mean().item())
        return self.layer(torch.cat([features, action], -1))


def make_loss(normalizer, in_actor=True, listed=False):
    front = normalizer if in_actor else nn.Tanh()
    network = nn.Sequential(front, nn.Linear(3, 4), NormalParamExtractor())
    actor = actor_of(network, ["loc", "scale"], TanhNormal, Bounded(-1, 1, (2,)))
    critics = [ValueOperator(Critic(normalizer), ["observation", "action"]) for _ in range(2)]
    loss = WPOLoss(actor, critics if listed else critics[0])
    SoftUpdate(loss, tau=0.01)
    return loss


def largest_mean_seen(loss, batch):
    SEEN.clear()
    total(loss(batch.copy())).backward()
    return max(map(abs, SEEN))


@pytest.fixture
def batch():
    batch = transitions(64)
    for side in (batch, batch["next"]):
        side["observation"] += 1000
    return batch


@pytest.mark.parametrize("listed", [False, True])
@pytest.mark.parametrize(
    ("kind", "in_actor"), [(Normalizer, True), (Normalizer, False), (Centring, True)]
)
def test_the_critics_and_their_targets_follow_an_update(kind, in_actor, listed, batch):
    loss = make_loss(normalizer := kind(3), in_actor, listed)
    assert largest_mean_seen(loss, batch) > 10
    normalizer.update(batch["observation"])
    assert largest_mean_seen(loss, batch) < 0.5
    assert largest_mean_seen(copy.deepcopy(loss), batch) < 0.5


@pytest.mark.parametrize("in_actor", [False, True])
def test_a_state_dict_brings_them_back(in_actor, batch):
    saved, loaded = (
        make_loss(normalizer := Normalizer(3), in_actor),
        make_loss(Normalizer(3), in_actor),
    )
    normalizer.update(batch["observation"])
    loaded.load_state_dict(saved.state_dict())
    assert largest_mean_seen(loaded, batch) < 0.5


@pytest.mark.parametrize("kind", [SACLoss, WPOLoss])
def test_a_state_dict_from_before_a_normaliser_counted_distances_loads(kind, batch):
    def make():
        networks = make_loss(normalizer := Normalizer(3))
        return kind(networks.actor_network, networks.qvalue_network), normalizer

    (saved, before), (loaded, after) = make(), make()
    before.update(batch["observation"])
    later = ("origin", "distances", "flattens")
    loaded.load_state_dict({k: x for k, x in saved.state_dict().items() if not k.endswith(later)})
    assert torch.equal(after(batch["observation"]), before(batch["observation"]))
