"""TorchRL's own PPO and A2C scripts on HalfCheetah, with their loss and then with ``NPGLoss``.

Nothing else changes. A figure is the mean return of the last fifth of the training episodes. The
next call skips finished runs.
"""

import argparse
import contextlib
import json
import multiprocessing
import os
import runpy
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torchrl.objectives
from learning import HERE, read_results
from omegaconf import OmegaConf

from torchrl_wpo import NPGLoss

SCRIPTS = Path(torchrl.__file__).parents[1] / "sota-implementations"
# The wheel holds the scripts but not their configs, so these are the values of the papers.
SHARED = """
env:
  {env_name: HalfCheetah-v4, backend: gym, config_overrides: null, num_envs: 1,
   batch_mode: parallel, normalize_observation: true, max_episode_steps: null}
optim: {device: cpu, lr: 3.0e-4, weight_decay: 0}
loss:
  {device: cpu, gamma: 0.99, gae_lambda: 0.95, mini_batch_size: 64, critic_coeff: 0.25,
   entropy_coeff: 0.0, loss_critic_type: l2, ppo_epochs: 10, clip_epsilon: 0.2,
   anneal_clip_epsilon: false}
logger:
  {backend: csv, exp_name: swap, project_name: null, group_name: null, video: false,
   test_interval: 100000000, num_test_episodes: 1}
checkpoint: {path: null, interval: 0}
compile: {compile: false, compile_mode: null, cudagraphs: false}
"""
LOSSES = ("NPGLoss", "NPGLoss, kfac")
STOCK = {"ppo": ("ClipPPOLoss", 2048, True), "a2c": ("A2CLoss", 64, False)}


def train(script: str, loss: str, seed: int, frames: int) -> dict[str, Any]:
    stock, batch, anneals = STOCK[script]
    if loss != stock:
        fisher = "kfac" if loss.endswith("kfac") else "exact"
        setattr(torchrl.objectives, stock, partial(NPGLoss, fisher=fisher))
    own = {"collector": {"total_frames": frames // batch * batch, "frames_per_batch": batch}}
    config = OmegaConf.merge(OmegaConf.create(SHARED), own, {"optim": {"anneal_lr": anneals}})
    sys.path.insert(0, str(SCRIPTS / script))
    torch.manual_seed(seed)
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        runpy.run_path(str(SCRIPTS / script / f"{script}_mujoco.py"))["main"](config)
        returns = np.loadtxt(next(Path().rglob("training/reward.csv")), delimiter=",")[:, 1]
    late = returns[-max(len(returns) // 5, 1) :].mean()
    return {"return": round(late), "seconds": round(time.process_time())}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scripts", nargs="+", choices=STOCK, default=STOCK)
    parser.add_argument("--losses", nargs="+", choices=LOSSES, default=LOSSES)
    parser.add_argument("--seeds", nargs="+", type=int, default=range(3))
    parser.add_argument("--frames", type=int, default=100_000)
    parser.add_argument("--results", type=Path, default=HERE / "results")
    args = parser.parse_args()
    os.environ["TQDM_MININTERVAL"] = (
        "0"  # the scripts log the bar's rate, and fail until it has one
    )
    results = args.results / "swapped_scripts.jsonl"
    jobs = [
        {"script": script, "loss": loss, "seed": seed, "frames": args.frames}
        for seed in args.seeds
        for script in args.scripts
        for loss in (STOCK[script][0], *args.losses)
    ]
    for job in jobs:
        if any(job.items() <= done.items() for done in read_results(results)):
            continue
        # Each script imports helpers of its own under the same name.
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            line = json.dumps(job | pool.submit(train, **job).result())
        with results.open("a") as file:
            print(line, file=file)
        print(line, flush=True)


if __name__ == "__main__":
    main()
