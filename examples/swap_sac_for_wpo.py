"""An ordinary TorchRL SAC loop, in which the loss's class is the only thing that changes.

python examples/swap_sac_for_wpo.py --loss wpo
python examples/swap_sac_for_wpo.py --loss sac
"""

import argparse

import torch
from tensordict.nn import NormalParamExtractor, TensorDictModule
from torch import nn
from torchrl.collectors import Collector
from torchrl.data import LazyTensorStorage, ReplayBuffer
from torchrl.envs import DoubleToFloat, ExplorationType, GymEnv, set_exploration_type
from torchrl.modules import MLP, ProbabilisticActor, TanhNormal, ValueOperator
from torchrl.objectives import SACLoss, SoftUpdate

from torchrl_wpo import WPOLoss

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--loss", choices=["wpo", "sac"], default="wpo")
parser.add_argument("--env", default="Pendulum-v1")
parser.add_argument("--frames", type=int, default=8_000)
parser.add_argument("--eval-interval", type=int, default=1_000)
parser.add_argument("--seed", type=int, default=0)
args = parser.parse_args()

env, eval_env = (GymEnv(args.env).append_transform(DoubleToFloat()) for _ in range(2))
env.set_seed(args.seed)
spec = env.action_spec
observation_dim, action_dim = env.observation_spec["observation"].shape[-1], spec.shape[-1]
hidden = {"num_cells": [256, 256], "activation_class": nn.ReLU}

network = nn.Sequential(MLP(observation_dim, 2 * action_dim, **hidden), NormalParamExtractor())
actor = ProbabilisticActor(
    TensorDictModule(network, ["observation"], ["loc", "scale"]),
    in_keys=["loc", "scale"],
    spec=spec,
    distribution_class=TanhNormal,
    distribution_kwargs={"low": spec.low, "high": spec.high},
)
critic = ValueOperator(MLP(observation_dim + action_dim, 1, **hidden), ["observation", "action"])

loss_class = WPOLoss if args.loss == "wpo" else SACLoss  # the swap
loss = loss_class(actor, critic, loss_function="l2")

loss.make_value_estimator(gamma=0.99)
updater = SoftUpdate(loss, tau=0.005)
optimizer = torch.optim.Adam(loss.parameters(), lr=1e-3, fused=True)
replay = ReplayBuffer(storage=LazyTensorStorage(args.frames), batch_size=256)
collector = Collector(
    env,
    actor,
    frames_per_batch=100,
    total_frames=args.frames,
    init_random_frames=1_000,
    auto_register_policy_transforms=False,
)


@torch.no_grad()
def evaluate() -> float:
    with torch.random.fork_rng(devices=[]), set_exploration_type(ExplorationType.DETERMINISTIC):
        eval_env.set_seed(1_000 + args.seed)
        episodes = [eval_env.rollout(1_000, actor)["next", "reward"].sum() for _ in range(10)]
    return float(sum(episodes)) / 10


for batch in collector:
    replay.extend(batch)
    for _ in range(len(batch) if len(replay) >= 1_000 else 0):
        out = loss(replay.sample())
        optimizer.zero_grad()
        (out["loss_actor"] + out["loss_qvalue"] + out["loss_alpha"]).backward()
        optimizer.step()
        updater.step()
    if len(replay) % args.eval_interval == 0:
        print(f"frames {len(replay)} return {evaluate():.1f}", flush=True)
collector.shutdown()
