"""Multi-agent TRPO: three agents learn to reach their goals, in vmas's navigation task.

pip install vmas && python examples/several_agents.py
"""

import argparse

import torch
from tensordict.nn import NormalParamExtractor, TensorDictModule
from torch import nn
from torchrl.envs import ExplorationType, VmasEnv, set_exploration_type
from torchrl.modules import MultiAgentMLP, ProbabilisticActor, TanhNormal

from torchrl_wpo import NPGLoss
from torchrl_wpo.trainers import LineSearchStepper

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--updates", type=int, default=15)
args = parser.parse_args()

torch.manual_seed(0)
env = VmasEnv("navigation", num_envs=60, max_steps=100, seed=0, n_agents=3)
observation = ("agents", "observation")
features = env.observation_spec[observation].shape[-1]

# Each agent acts on what it sees itself. The critic is centralised: it sees what they all see.
policy = MultiAgentMLP(features, 4, 3, centralized=False, share_params=True, num_cells=[64, 64])
value = MultiAgentMLP(features, 1, 3, centralized=True, share_params=True, num_cells=[64, 64])
names = [("agents", "loc"), ("agents", "scale")]
actor = ProbabilisticActor(
    TensorDictModule(nn.Sequential(policy, NormalParamExtractor()), [observation], names),
    in_keys=names,
    out_keys=[env.action_key],
    distribution_class=TanhNormal,
    return_log_prob=True,
)
critic = TensorDictModule(value, [observation], [("agents", "state_value")])

loss = NPGLoss(actor, critic, entropy_coeff=1e-4)
loss.set_keys(
    value=("agents", "state_value"),
    reward=env.reward_key,
    done=("agents", "done"),
    terminated=("agents", "terminated"),
)
loss.make_value_estimator(gamma=0.9, lmbda=0.9)
stepper = LineSearchStepper(loss, critic_steps=20)

for update in range(1, args.updates + 1):
    with torch.no_grad(), set_exploration_type(ExplorationType.RANDOM):
        batch = env.rollout(100, actor, break_when_any_done=False)
        after, reward = batch["next"], batch["next", "agents", "reward"]
        for flag in ("done", "terminated"):  # vmas gives one for the team, and each agent needs one
            after["agents", flag] = after[flag].unsqueeze(-2).expand_as(reward)
        loss.value_estimator(batch)
    stepper(batch)
    print(f"update {update}: an agent's reward in 100 steps {reward.sum(1).mean():.2f}")
