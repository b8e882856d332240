"""TorchRL's own SAC script as it ships, and with ``OffPolicyLearner`` in place of its update.

Both use the script's environments and collector. A return is the mean of ten deterministic
episodes at the end. The seconds are those of the CPU until then, from the start of the process,
with an empty cache for the compiler. The next call skips finished runs.
"""

import argparse
import contextlib
import json
import multiprocessing
import os
import runpy
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import torchrl
from learning import HERE, read_results
from omegaconf import OmegaConf
from torchrl.envs import ExplorationType, set_exploration_type

SCRIPT = Path(torchrl.__file__).parents[1] / "sota-implementations" / "sac"
# The wheel holds the script but not its config. These are the values of TorchRL's repository.
CONFIG = """
resume: null
env: {library: gymnasium, max_episode_steps: 1000}
collector: {init_random_frames: 25000, frames_per_batch: 1000, device: cpu, env_per_collector: 1}
replay_buffer: {size: 1000000, prb: false, scratch_dir: null}
optim:
  {utd_ratio: 1.0, gamma: 0.99, loss_function: l2, lr: 3.0e-4, weight_decay: 0.0, batch_size: 256,
   target_update_polyak: 0.995, alpha_init: 1.0, adam_eps: 1.0e-8}
network:
  {hidden_sizes: [256, 256], activation: relu, default_policy_scale: 1.0, scale_lb: 0.1,
   device: cpu}
logger: {backend: null, exp_name: sac, eval_iter: 100000000, video: false}
checkpoint: {dir: null, interval: 0, keep_last: 1, include_replay_buffer: false}
compile: {compile: false, compile_mode: null, cudagraphs: false}
"""


def stock(cfg: Any, utils: Any) -> Any:
    with mock.patch.object(utils, "make_collector", wraps=utils.make_collector) as spy:
        runpy.run_path(str(SCRIPT / "sac.py"))["main"](cfg)
    return spy.call_args.args[2]


def with_the_learner(cfg: Any, utils: Any) -> Any:
    from torchrl_wpo.learners import OffPolicyLearner

    torch.manual_seed(cfg.env.seed)
    cfg.collector.update(init_random_frames=0, frames_per_batch=100)
    env = utils.make_train_environment(cfg)
    learner = OffPolicyLearner(env, total_frames=cfg.collector.total_frames)
    for batch in utils.make_collector(cfg, env, learner.policy, None):
        learner.learn(batch)
    return learner.policy


ARMS = {"stock": stock, "learner": with_the_learner}


def train(arm: str, env: str, seed: int, frames: int) -> dict[str, Any]:
    own = {"env": {"name": env, "seed": seed}, "collector": {"total_frames": frames}}
    cfg = OmegaConf.merge(OmegaConf.create(CONFIG), own)
    sys.path.insert(0, str(SCRIPT))
    import utils

    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = folder
        policy = ARMS[arm](cfg, utils)
    seconds = sum(os.times()[:4])  # with the compiler's processes
    cfg.env.seed = 1_000_000
    task = utils.make_train_environment(cfg)
    with torch.no_grad(), set_exploration_type(ExplorationType.DETERMINISTIC):
        returns = [task.rollout(1000, policy)["next", "reward"].sum() for _ in range(10)]
    return {"return": round(float(torch.stack(returns).mean())), "seconds": round(seconds)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--arms", nargs="+", choices=ARMS, default=ARMS)
    parser.add_argument("--envs", nargs="+", default=["Hopper-v5", "Walker2d-v5"])
    parser.add_argument("--seeds", nargs="+", type=int, default=range(2))
    parser.add_argument("--frames", type=int, default=100_000)
    parser.add_argument("--results", type=Path, default=HERE / "results")
    args = parser.parse_args()
    os.environ["OMP_NUM_THREADS"] = "1"
    results = args.results / "sac_script.jsonl"
    jobs = [
        {"arm": arm, "env": env, "seed": seed, "frames": args.frames}
        for seed in args.seeds
        for env in args.envs
        for arm in args.arms
    ]
    for job in jobs:
        if any(job.items() <= done.items() for done in read_results(results)):
            continue
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            line = json.dumps(job | pool.submit(train, **job).result())
        with results.open("a") as file:
            print(line, file=file)
        print(line, flush=True)


if __name__ == "__main__":
    main()
