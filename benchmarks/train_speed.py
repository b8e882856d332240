"""Frames per second of whole training, against Stable-Baselines3's SAC.

All have 2×256 networks, 4 environments and one update per frame. Frames 2,000 to 5,000 are timed,
which leaves out the warm-up, compilation and evaluation.
"""

import argparse
import statistics
import subprocess
import sys
import tempfile
import time
from functools import partial

from timing import machine_kind, report

from torchrl_wpo.record.run_folder import RunFolder

LIKE_THE_PEER = (
    "algo.critic_normalization=none algo.loss.loss_function=l2 algo.batch_size=256 "
    "algo.actor_interval=1 algo.replay_recency=0"
)


def ours(env: str, device: str, settings: str) -> float:
    with tempfile.TemporaryDirectory() as path:
        overrides = (
            f"env.name={env} device={device} {settings} "
            "total_frames=5100 eval.interval=5100 eval.episodes=1 "
            "update.compile=true progress=false"
        )
        subprocess.run(
            [
                sys.executable,
                "-m",
                "torchrl_wpo.train",
                *overrides.split(),
                f"hydra.run.dir={path}",
            ],
            stdout=subprocess.DEVNULL,
            check=True,
        )
        rates = RunFolder(path).read_metric("time/frames_per_second")
    return statistics.harmonic_mean([rates[frames] for frames in (3000, 4000, 5000)])


def peer(env: str, device: str) -> float:
    from stable_baselines3 import SAC
    from stable_baselines3.common.env_util import make_vec_env

    model = SAC(
        "MlpPolicy",
        make_vec_env(env, n_envs=4, seed=0),
        buffer_size=10_000,
        learning_starts=1_000,
        train_freq=25,
        gradient_steps=100,
        device=device,
    )
    model.learn(2_000)
    start = time.perf_counter()
    model.learn(3_000, reset_num_timesteps=False)
    return 3_000 / (time.perf_counter() - start)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--alone", action="store_true", help="time only the default config")
    args = parser.parse_args()
    device = args.device
    rivals = {
        "Stable-Baselines3": peer,
        "train, equal settings": partial(ours, settings=LIKE_THE_PEER),
    }
    rivals = ({} if args.alone else rivals) | {"train, defaults": partial(ours, settings="")}
    results = {
        env: {name: round(rate(env, device)) for name, rate in rivals.items()}
        for env in ("HalfCheetah-v4", "Humanoid-v4")
    }
    report(f"train_speed_{machine_kind(device)}", results, device)
