"""``UpdateStepper(compile=True)`` against a user's own eager loop, with TorchRL's own losses.

The networks are TorchRL's too, with two layers of 128, at HalfCheetah's sizes and a batch of 256.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from tensordict import TensorDict
from tensordict.nn import NormalParamExtractor, TensorDictModule
from timing import race, report
from torch import nn
from torchrl.data import Bounded
from torchrl.modules import MLP, Actor, ProbabilisticActor, TanhNormal, ValueOperator
from torchrl.objectives import SACLoss, SoftUpdate, TD3Loss

from torchrl_wpo import WPOLoss
from torchrl_wpo.trainers import UpdateStepper

ROWS, FEATURES, SPEC = 256, 17, Bounded(-1, 1, (6,))
mlp = partial(MLP, num_cells=[128, 128], activation_class=nn.ReLU)


def make_loss(kind: Any) -> Any:
    critic = ValueOperator(mlp(FEATURES + 6, 1), ["observation", "action"])
    if kind is TD3Loss:
        return kind(Actor(nn.Sequential(mlp(FEATURES, 6), nn.Tanh())), critic, action_spec=SPEC)
    network = nn.Sequential(mlp(FEATURES, 12), NormalParamExtractor())
    module = TensorDictModule(network, ["observation"], ["loc", "scale"])
    actor = ProbabilisticActor(module, ["loc", "scale"], spec=SPEC, distribution_class=TanhNormal)
    return kind(actor, critic)


def own_loop(loss: Any) -> Callable[[Any], None]:
    optimizer, targets = torch.optim.Adam(loss.parameters(), lr=3e-4), SoftUpdate(loss, tau=0.005)

    def update(batch: Any) -> None:
        out = loss(batch)
        optimizer.zero_grad()
        sum(value for key, value in out.items() if key.startswith("loss")).backward()
        optimizer.step()
        targets.step()

    return update


def stepper(loss: Any) -> UpdateStepper:
    return UpdateStepper(loss, lr=3e-4, target_updater=SoftUpdate(loss, tau=0.005), compile=True)


if __name__ == "__main__":
    after = {"observation": torch.randn(ROWS, FEATURES), "reward": torch.randn(ROWS, 1)}
    after |= {name: torch.zeros(ROWS, 1, dtype=torch.bool) for name in ("done", "terminated")}
    values = {"observation": torch.randn(ROWS, FEATURES), "action": SPEC.rand((ROWS,))}
    batch = TensorDict(values | {"next": after}, [ROWS])
    results = {}
    for kind in (SACLoss, TD3Loss, WPOLoss):
        ways = {"the user's loop": own_loop, "UpdateStepper": stepper}
        calls = {name: partial(way(make_loss(kind)), batch.clone()) for name, way in ways.items()}
        results[kind.__name__] = race(calls, rounds=15, repeats=10)
    report("stepper_speed", results)
