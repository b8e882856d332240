"""Cause each symptom of docs/troubleshooting.md on purpose, and then follow the advice there.

A figure is the mean of a metric over the last third of a run, for each of two seeds.
"""

import itertools
import tempfile
from typing import Any

import gymnasium as gym
from huge_rewards import HugeRewards
from timing import report

from torchrl_wpo import fit, load_runs

SMALL = "total_frames=6000 algo.actor_hidden=[64,64] algo.critic_hidden=[64,64]"
CAR = f"{SMALL} env.name=MountainCarContinuous-v0 total_frames=12000 eval.interval=2000"
BLIND = f"{SMALL} env.wrappers=[symptoms.NoVelocity]"
HUGE = f"{SMALL} eval.env.wrappers=[] env.wrappers=[huge_rewards.HugeRewards"
CLIP = "{_target_:gymnasium.wrappers.ClipReward,min_reward:-20}"
POLE = "algo=npg env.name=CartPole-v1 total_frames=30000 eval.interval=5000"
ARMS = {
    "healthy": SMALL,
    "no reward found": CAR,
    "no reward found, with the search": f"{CAR} algo.search_frames=auto",
    "hidden state": BLIND,
    "hidden state, with a stack": f"{BLIND} env.frame_stack=3",
    "short horizon": f"{SMALL} algo.gamma=0.7",
    "high rate": f"{SMALL} algo.lr=0.3",
    "high target entropy": f"{SMALL} algo.loss.target_entropy=2",
    "huge rewards": f"{HUGE}]",
    "huge rewards, clipped": f"{HUGE},{CLIP}]",
    "many copies": f"{SMALL} env.num_envs=128",
    "many copies, more updates": f"{SMALL} env.num_envs=128 algo.updates_per_step=1 "
    "algo.batch_size=128",
    "on-policy, healthy": POLE,
    "on-policy, large steps": f"{POLE} algo.loss.max_kl=1",
    "on-policy, slow critic": f"{POLE} algo.lr=1e-7",
}
METRICS = (
    "return value_error q td_error targets_outside saturation alpha actor_grad_norm "
    "critic_grad_norm kl_approx loss_critic"
)


class NoVelocity(gym.ObservationWrapper):
    def observation(self, observation: Any) -> Any:
        observation[2] = 0
        return observation


def measure(overrides: str) -> dict[str, list[float]]:
    with tempfile.TemporaryDirectory() as folder:
        for seed in (0, 1):
            HugeRewards.frames = itertools.count(1)
            quiet = {"progress": False, "summary": False, "device": "cpu"}
            fit(None, *overrides.split(), seed=seed, folder=f"{folder}/{seed}", **quiet)
        table = load_runs(folder).query(
            "frames > frames.max() * 2 / 3 and metric != 'train/return'"
        )
    means = table.groupby(["metric", "seed"]).value.mean().unstack()
    return {
        name: [float(f"{x:.3g}") for x in row]
        for name, row in means.iterrows()
        if name.partition("/")[2] in METRICS.split()
    }


if __name__ == "__main__":
    report("symptoms", {name: measure(overrides) for name, overrides in ARMS.items()})
