"""Record a scripted arm on FetchPickAndPlace. It needs `pip install gymnasium-robotics`."""

import argparse
from collections import defaultdict

import gymnasium as gym
import numpy as np

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("file", nargs="?", default="pick_and_place.npz")
parser.add_argument("--episodes", type=int, default=25)
parser.add_argument("--failures", type=int, default=0, help="episodes with an open gripper")
args = parser.parse_args()


def scripted(seen: dict[str, np.ndarray], stage: int) -> tuple[np.ndarray, int]:
    """The action and the next stage: above the block, down to it, three steps to grip, and away."""
    to_block = seen["achieved_goal"] - seen["observation"][:3]
    ways = [to_block + np.array([0, 0, 0.05]), to_block, *[to_block] * 3]
    way = ways[stage] if stage < len(ways) else seen["desired_goal"] - seen["achieved_goal"]
    is_there = stage >= 2 or np.linalg.norm(way) < 0.012
    return np.append(np.clip(12 * way, -1, 1), 1 if stage < 2 else -1), stage + is_there


env, columns, successes = gym.make("gymnasium_robotics:FetchPickAndPlace-v4"), defaultdict(list), 0
for episode in range(args.episodes):
    (seen, _), stage, done = env.reset(seed=10_000 + episode), 0, False
    while not done:
        action, stage = scripted(seen, stage)
        if episode < args.failures:
            action[3] = 1
        after, reward, terminated, truncated, info = env.step(action)
        step = {"actions": action, "rewards": reward}
        step |= {"terminations": terminated, "truncations": truncated}
        step |= {f"observations/{key}": value for key, value in seen.items()}
        step |= {f"next_observations/{key}": value for key, value in after.items()}
        for name, value in step.items():
            columns[name].append(value)
        seen, done = after, terminated or truncated
    successes += int(info["is_success"])
np.savez(args.file, **columns)
print(f"{successes} of the {args.episodes} episodes in {args.file} succeed")
