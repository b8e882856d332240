"""Three agents learn vmas's navigation in a loop of one's own. It needs `pip install vmas`."""

import argparse

import torch
from torchrl.collectors import Collector
from torchrl.envs import EnvBase, StepCounter, VmasEnv

from torchrl_wpo.learners import OffPolicyLearner

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--frames", type=int, default=30_000)
parser.add_argument("--seed", type=int, default=0)
args = parser.parse_args()
torch.manual_seed(args.seed)


def make(seed: int) -> EnvBase:
    task = VmasEnv("navigation", num_envs=32, n_agents=3, seed=seed)
    return task.append_transform(StepCounter(100))


def score() -> float:
    """The mean return of an agent, in the first episode of each copy."""
    steps = make(1000).rollout(100, learner.policy, break_when_any_done=False)["next"]
    is_first = steps["done"].cumsum(1) <= steps["done"]
    return float((steps["agents", "reward"].mean(2) * is_first).sum(1).mean())


env = make(args.seed)
sizes = {"actor_hidden": [128, 128], "critic_hidden": [128, 128], "batch_size": 128}
learner = OffPolicyLearner(env, total_frames=args.frames, **sizes)
print(f"Before training, the return is {score():.2f}")
for batch in Collector(env, learner.policy, frames_per_batch=256, total_frames=args.frames):
    learner.learn(batch)
print(f"After training, the return is {score():.2f}")
