"""PPO swapped for TRPO, on CartPole. Run it with --ppo to train the original.

python examples/swap_ppo_for_trpo.py
"""

import argparse

import torch
from tensordict.nn import TensorDictModule
from torchrl.collectors import Collector
from torchrl.envs import GymEnv, RewardSum, SerialEnv, TransformedEnv
from torchrl.modules import MLP, OneHotCategorical, ProbabilisticActor, ValueOperator
from torchrl.objectives import ClipPPOLoss
from torchrl.objectives.value import GAE

from torchrl_wpo import NPGLoss
from torchrl_wpo.trainers import LineSearchStepper

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--ppo", action="store_true")
parser.add_argument("--frames", type=int, default=30_000)
args = parser.parse_args()

torch.manual_seed(0)
env = TransformedEnv(SerialEnv(8, lambda: GymEnv("CartPole-v1")), RewardSum())
env.set_seed(0)
actor = ProbabilisticActor(
    TensorDictModule(MLP(4, 2, num_cells=[64, 64]), ["observation"], ["logits"]),
    in_keys=["logits"],
    distribution_class=OneHotCategorical,
    return_log_prob=True,
)
critic = ValueOperator(MLP(4, 1, num_cells=[64, 64]))
advantage = GAE(gamma=0.99, lmbda=0.95, value_network=critic)

if args.ppo:
    loss = ClipPPOLoss(actor, critic, normalize_advantage=True)
    optimizer = torch.optim.Adam(loss.parameters(), lr=1e-3)
else:
    loss = NPGLoss(actor, critic, normalize_advantage=True)
    stepper = LineSearchStepper(loss, critic_steps=20)

collector = Collector(
    env,
    actor,
    frames_per_batch=2000,
    total_frames=args.frames,
    auto_register_policy_transforms=False,
)
for number, batch in enumerate(collector, 1):
    with torch.no_grad():
        rows = advantage(batch).reshape(-1)
    if args.ppo:  # ten epochs of minibatches
        for index in torch.cat([torch.randperm(2000) for _ in range(10)]).view(-1, 250):
            out = loss(rows[index])
            optimizer.zero_grad()
            (out["loss_objective"] + out["loss_critic"] + out["loss_entropy"]).backward()
            optimizer.step()
    else:  # one natural step on the whole batch, then the critic's steps
        stepper(rows)
    returns = rows["next", "episode_reward"][rows["next", "done"]]
    if len(returns):
        print(f"{2000 * number} frames: return {returns.mean():.0f}")
