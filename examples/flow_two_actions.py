"""A normalising flow learns both good actions of each state, and a Gaussian spills between them.

The agent sees a number c, and is paid most for c − 0.5 and for c + 0.5. The flow comes from zuko.

pip install zuko
python examples/flow_two_actions.py --policy flow
python examples/flow_two_actions.py --policy gaussian
"""

import argparse

import torch
import zuko
from tensordict import TensorDict
from tensordict.nn import NormalParamExtractor, TensorDictModule
from torch import Tensor, nn
from torch import distributions as D
from torchrl.data import LazyTensorStorage, ReplayBuffer
from torchrl.modules import MLP, ProbabilisticActor, TanhNormal, ValueOperator

from torchrl_wpo import WPOLoss

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--policy", choices=["flow", "gaussian"], default="flow")
parser.add_argument("--updates", type=int, default=1_000)
parser.add_argument("--seed", type=int, default=0)
args = parser.parse_args()
torch.manual_seed(args.seed)


class SquashedFlow(nn.Module):
    """Gives the distribution of the action. Its weights are its own, and the actor trains them."""

    def __init__(self, features: int) -> None:
        super().__init__()
        self.flow = zuko.flows.NSF(1, features, transforms=1, hidden_features=[32])

    def forward(self, features: Tensor) -> D.Distribution:
        return D.TransformedDistribution(self.flow(features), D.TanhTransform())


hidden = {"num_cells": [64, 64], "activation_class": nn.ReLU}
if args.policy == "flow":
    network, keys, distribution = MLP(1, 16, **hidden), ["features"], SquashedFlow(16)
else:
    network = nn.Sequential(MLP(1, 2, **hidden), NormalParamExtractor())
    keys, distribution = ["loc", "scale"], TanhNormal
actor = ProbabilisticActor(
    TensorDictModule(network, ["observation"], keys),
    in_keys=keys,
    distribution_class=distribution,
    default_interaction_type="random",
)


@torch.no_grad()
def play(count: int) -> TensorDict:
    """Episodes of one step."""
    cue = torch.empty(count, 1).uniform_(-0.3, 0.3)
    batch = actor(TensorDict(observation=cue, batch_size=[count])).select("observation", "action")
    reward = -4 * ((batch["action"] - cue).abs() - 0.5).square()
    done = torch.ones(count, 1, dtype=torch.bool)
    return batch.set("next", {"observation": cue, "reward": reward, "done": done})


critic = ValueOperator(MLP(2, 1, **hidden), ["observation", "action"])
# A fixed temperature keeps paying for the second action. One step needs no target network.
options = {"alpha_init": 0.1, "fixed_alpha": True, "target_entropy": 0.0, "delay_qvalue": False}
loss = WPOLoss(actor, critic, **options)
optimizer = torch.optim.Adam(loss.parameters(), lr=3e-3)
replay = ReplayBuffer(storage=LazyTensorStorage(10_000), batch_size=128)
replay.extend(play(1_000))
for update in range(args.updates):
    if update % 10 == 0:
        replay.extend(play(50))
    out = loss(replay.sample())
    optimizer.zero_grad()
    (out["loss_actor"] + out["loss_qvalue"]).backward()
    optimizer.step()

episodes = play(10_000)
offset = episodes["action"] - episodes["observation"]
for name, good in (("lower", -0.5), ("upper", 0.5)):
    print(f"Near the {name} good action: {((offset - good).abs() < 0.25).float().mean():.0%}")
print(f"Mean reward: {episodes['next', 'reward'].mean():.3f}")
