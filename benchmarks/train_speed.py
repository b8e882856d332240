"""Frames per second of whole training, against the SAC of SBX and of Stable-Baselines3.

All have 2×256 networks, 4 environments and one update per frame. On a CPU, the rivals warm up, and
then share one core through the same seconds. Each one's frames are divided by its own CPU time, so
a change in the machine's speed meets all alike. On a GPU they run in turn, by the clock.
"""

import argparse
import multiprocessing
import os
import tempfile
import time
from collections.abc import Callable
from functools import partial
from typing import Any

from timing import machine_kind, report

LIKE_THE_PEER = (
    "algo.critic_normalization=none algo.loss.loss_function=l2 algo.batch_size=256 "
    "algo.actor_interval=1 algo.averaging_steps=0 algo.loss.ensemble=min algo.many_actions=1e6"
)
WARM_FRAMES, ROUND = 1500, 100
GoOn = Callable[[int], bool]


def ours(settings: str, env: str, device: str, go_on: GoOn) -> None:
    from torchrl_wpo import fit

    endless = "total_frames=1e7 eval.episodes=1 eval.max_steps=1 algo.replay_size=1e5"
    endless += " algo.warmup_frames=1000"
    quiet = f"log_interval={5 * ROUND} progress=false summary=false"
    with tempfile.TemporaryDirectory() as folder:
        overrides = f"{settings} {endless} {quiet} device={device}".split()
        fit(env, *overrides, folder=folder, callbacks=[lambda row: not go_on(row.frames)])


def peer(library: str, env: str, device: str, go_on: GoOn) -> None:
    """Its quickest setting is a round of 100 updates after each 100 frames."""
    from stable_baselines3.common.env_util import make_vec_env

    model = __import__(library).SAC(
        "MlpPolicy",
        make_vec_env(env, n_envs=4, seed=0),
        buffer_size=100_000,
        learning_starts=1_000,
        train_freq=ROUND // 4,
        gradient_steps=ROUND,
        device=device,
    )
    while go_on(model.num_timesteps):
        model.learn(5 * ROUND, reset_num_timesteps=False)


def _rival(train: Any, device: str, seconds: float, ready: Any, rate: Any) -> None:
    clock = time.process_time if device == "cpu" else time.perf_counter
    if device == "cpu":
        os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    start: list[float] = []

    def go_on(frames: int) -> bool:
        if frames < WARM_FRAMES:
            return True
        if not start:
            ready.wait()
            start.extend([frames, clock(), time.monotonic()])
        elif time.monotonic() > start[2] + seconds:
            rate.value = rate.value or (frames - start[0]) / (clock() - start[1])
        return not rate.value

    train(device, go_on)


def together(rivals: dict[str, Any], device: str, seconds: float) -> dict[str, int]:
    context = multiprocessing.get_context("spawn")
    ready, rates = context.Barrier(len(rivals), timeout=1200), {}
    processes = []
    for name, train in rivals.items():
        rates[name] = context.Value("d", 0)
        arguments = train, device, seconds, ready, rates[name]
        if len(rivals) == 1:
            _rival(*arguments)
            break
        processes.append(context.Process(target=_rival, args=arguments))
        processes[-1].start()
    for process in processes:
        process.join()
        assert not process.exitcode
    return {name: round(rate.value) for name, rate in rates.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--alone", action="store_true", help="time only the default config")
    parser.add_argument("--seconds", type=float, default=90)
    parser.add_argument("--eager", action="store_true", help="compile nothing")
    args = parser.parse_args()
    compiles = f"update.compile={not args.eager}"
    os.environ["OMP_NUM_THREADS"] = "1"
    rivals = {
        "SBX": partial(peer, "sbx"),
        "Stable-Baselines3": partial(peer, "stable_baselines3"),
        "equal settings, float32": partial(
            ours, f"{LIKE_THE_PEER} {compiles} update.bfloat16=false"
        ),
    }
    if machine_kind(args.device) == "cpu":
        rivals["equal settings, bfloat16"] = partial(ours, f"{LIKE_THE_PEER} {compiles}")
    rivals = ({} if args.alone else rivals) | {"defaults": partial(ours, compiles)}
    results: dict[str, dict[str, int]] = {}
    for env in ("HalfCheetah-v4", "Humanoid-v4"):
        bound = {name: partial(train, env) for name, train in rivals.items()}
        groups = [bound] if args.device == "cpu" else [{name: bound[name]} for name in bound]
        results[env] = {}
        for group in groups:
            results[env] |= together(group, args.device, args.seconds)
        report(f"train_speed_{machine_kind(args.device)}", results, args.device)


if __name__ == "__main__":
    main()
