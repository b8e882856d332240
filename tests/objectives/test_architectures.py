"""Both losses learn through a pixel encoder, and through a recurrent actor on sequences."""

import pytest
import torch
from pipelines import total
from tensordict import TensorDict
from tensordict.nn import NormalParamExtractor, TensorDictModule, TensorDictSequential
from torch import nn
from torchrl.modules import (
    MLP,
    ConvNet,
    GRUModule,
    LSTMModule,
    ProbabilisticActor,
    TanhNormal,
    ValueOperator,
    set_recurrent_mode,
)

from torchrl_wpo import NPGLoss, WPOLoss
from torchrl_wpo.trainers import LineSearchStepper


def pixel_encoder(out_key):
    network = ConvNet(1, num_cells=[4], kernel_sizes=3, strides=3, activation_class=nn.Tanh)
    return TensorDictModule(network, ["pixels"], [out_key])


def pixel_task():
    """The best action is ±0.5, as the top or the bottom of the picture is lit."""
    sign = torch.randint(2, (64, 1)) * 2.0 - 1
    pixels = sign[..., None, None] * torch.linspace(-1, 1, 6)[:, None].expand(1, 6, 6)
    return TensorDict(pixels=pixels, goal=sign / 2, batch_size=[64])


def sequence_task():
    """The best action is ±0.5, as the first of three observations says. The others are blank."""
    sign = torch.randint(2, (32, 1, 1)) * 2.0 - 1
    first = (torch.arange(3) == 0).reshape(1, 3, 1).expand(32, 3, 1)
    return TensorDict(
        cue=sign * first, is_init=first, goal=(sign / 2).expand(32, 3, 1), batch_size=[32, 3]
    )


def build(kind):
    if kind == "pixels":
        encoder, task = pixel_encoder("features"), pixel_task
        critic = TensorDictSequential(
            pixel_encoder("seen"),
            ValueOperator(MLP(17, 1, num_cells=[32], activation_class=nn.ReLU), ["seen", "action"]),
        )
    else:
        module = {"gru": GRUModule, "lstm": LSTMModule}[kind]
        encoder, task = module(1, 16, in_key="cue", out_key="features"), sequence_task
        critic = ValueOperator(
            MLP(2, 1, num_cells=[32], activation_class=nn.ReLU), ["goal", "action"]
        )
    head = nn.Sequential(nn.Linear(16, 2), NormalParamExtractor())
    network = TensorDictSequential(encoder, TensorDictModule(head, ["features"], ["loc", "scale"]))
    actor = ProbabilisticActor(
        network, ["loc", "scale"], distribution_class=TanhNormal, return_log_prob=True
    )
    return actor, critic, task


@torch.no_grad()
def play(actor, task):
    batch = task()
    dist = actor.get_dist(batch.copy())
    action = dist.sample()
    done = torch.ones_like(action, dtype=torch.bool)
    reward = -(action - batch["goal"]).square()
    batch["next"] = batch.copy().update({"reward": reward, "done": done, "terminated": done})
    return batch.update(
        {"action": action, "action_log_prob": dist.log_prob(action), "advantage": reward}
    )


@pytest.mark.parametrize("kind", ["pixels", "gru", "lstm"])
@set_recurrent_mode(True)
def test_wpo(kind):
    actor, critic, task = build(kind)
    loss = WPOLoss(
        actor,
        critic,
        num_samples=2,
        alpha_init=0.02,
        target_entropy=-1.0,
        fixed_alpha=True,
        delay_qvalue=False,
    )
    optimizer = torch.optim.Adam(loss.parameters(), lr=1e-2)
    for _ in range(200):
        optimizer.zero_grad()
        total(loss(play(actor, task))).backward()
        optimizer.step()
    assert play(actor, task)["advantage"].mean() > -0.1  # a blind policy gets −0.25 at best


@pytest.mark.parametrize("kind", ["pixels", "gru", "lstm"])
@set_recurrent_mode(True)
def test_trpo(kind):
    actor, _, task = build(kind)
    stepper = LineSearchStepper(NPGLoss(actor, max_kl=0.05, normalize_advantage=True))
    for _ in range(30):
        stepper(play(actor, task))
    assert play(actor, task)["advantage"].mean() > -0.1
