"""The frames and the CPU time until an evaluation of 20 episodes reaches a rate of success.

Every arm of ours has the same config. The rival stops after twice the time that our slowest seed
took on its task. The next call skips finished runs.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import gymnasium as gym
from learning import HERE, read_results

from torchrl_wpo import fit

CONFIG = "algo.gamma=0.95 eval.episodes=20 device=cpu progress=false summary=false"
RIVAL = "FetchPush, by Stable-Baselines3"
# The task, the most frames, the rate of success, and the failures among any 25 demonstrations.
ARMS = {
    "FetchReach": ("FetchReach", 5000, 1.0, None),
    "FetchPush": ("FetchPush", 200_000, 0.9, None),
    "FetchPickAndPlace, 25 demonstrations": ("FetchPickAndPlace", 100_000, 0.8, 0),
    "The same, with 8 failures among them": ("FetchPickAndPlace", 100_000, 0.8, 8),
    RIVAL: ("FetchPush", 200_000, 0.9, None),
}


def rival(env: str, seed: int, frames: int, goal: float, seconds: float) -> dict[int, float]:
    """RL Zoo's settings for these tasks, with smaller layers and batches, and fewer updates."""
    from stable_baselines3 import SAC, HerReplayBuffer
    from stable_baselines3.common.env_util import make_vec_env
    from stable_baselines3.common.vec_env import VecNormalize

    training, task = VecNormalize(make_vec_env(env, 4, seed), norm_reward=False), gym.make(env)
    options = {"gamma": 0.95, "tau": 0.05, "learning_rate": 1e-3, "learning_starts": 1000}
    options |= {"batch_size": 512, "replay_buffer_class": HerReplayBuffer, "seed": seed}
    model = SAC("MultiInputPolicy", training, device="cpu", **options)
    end, curve = time.process_time() + seconds, dict[int, float]()

    def succeeds(episode: int) -> float:
        (seen, info), done = task.reset(seed=1_000_000 + episode), False
        while not done:
            action, _ = model.predict(training.normalize_obs(seen), deterministic=True)
            seen, _, _, done, info = task.step(action)
        return float(info["is_success"])

    while max(curve.values(), default=0) < goal and model.num_timesteps < frames:
        model.learn(10_000, reset_num_timesteps=False)
        curve[model.num_timesteps] = sum(map(succeeds, range(20))) / 20
        if time.process_time() > end:
            break
    return curve


def measure(label: str, seed: int, folder: Path, seconds: float) -> dict[str, Any]:
    (task, frames, goal, failures), shown, curve = ARMS[label], None, {}
    if failures is not None:
        script, shown = HERE.parent / "examples/record_demonstrations.py", folder / "shown.npz"
        subprocess.run([sys.executable, script, shown, f"--failures={failures}"], check=True)

    def has_arrived(report: Any) -> bool:
        if (success := report.metrics.get("eval/success")) is not None:
            curve[report.frames] = round(success, 2)
        return max(curve.values(), default=0) >= goal

    env, start = f"gymnasium_robotics:{task}-v4", time.process_time()
    sizes = f"seed={seed} total_frames={frames} eval.interval={min(frames // 10, 10_000)}"
    options = {"demonstrations": shown, "folder": folder / "run", "callbacks": has_arrived}
    if label == RIVAL:
        curve = rival(env, seed, frames, goal, seconds)
    else:
        fit(env, *f"{CONFIG} {sizes}".split(), **options)
    figures = {"frames": max(curve), "success": curve[max(curve)], "curve": curve}
    figures["seconds"] = round(time.process_time() - start)
    return {"label": label, "env": env, "seed": seed, **figures}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--arms", nargs="+", choices=ARMS, default=list(ARMS))
    parser.add_argument("--seeds", nargs="+", type=int, default=range(3))
    parser.add_argument("--results", type=Path, default=HERE / "results")
    args = parser.parse_args()
    results = args.results / "goals.jsonl"
    for seed, label in ((seed, label) for seed in args.seeds for label in args.arms):
        done = read_results(results)
        if not any((x["label"], x["seed"]) == (label, seed) for x in done):
            ours = max((x["seconds"] for x in done if x["label"] == "FetchPush"), default=600)
            with tempfile.TemporaryDirectory() as folder:
                line = json.dumps(measure(label, seed, Path(folder), 2 * ours))
            with results.open("a") as file:
                print(line, file=file)
