"""CPU-seconds until an evaluation reaches a return: ``preset=fast`` against SBX, set for time.

The rivals share one core from the same moment. A figure is all that a fresh process and its
children used, with imports, a cold compiler and evaluations. The next call skips finished runs.
"""

import argparse
import json
import multiprocessing
import os
import tempfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

from learning import HERE, read_results

GOALS = {
    "HalfCheetah-v4": 4000,
    "Hopper-v4": 3000,
    "Walker2d-v4": 3500,
    "Ant-v4": 4000,
    "Humanoid-v4": 5000,
}
MOST_SECONDS, MOST_FRAMES, INTERVAL, EPISODES, ENVS = 600, 10**7, 20_000, 2, 16
Note = Callable[[int, float], bool]
"""Takes the frames and the return of an evaluation, and says whether to stop."""


def ours(env: str, seed: int, folder: str, note: Note) -> None:
    from torchrl_wpo import fit

    def after(report: Any) -> bool:
        value = report.metrics.get("eval/return")
        return value is not None and note(report.frames, value)

    overrides = f"preset=fast seed={seed} total_frames={MOST_FRAMES} device=cpu progress=false"
    overrides += f" summary=false eval.interval={INTERVAL} eval.episodes={EPISODES}"
    fit(env, *overrides.split(), folder=Path(folder, "run"), callbacks=after)


def sbx(algorithm: str, env: str, seed: int, folder: str, note: Note) -> None:
    from sbx import PPO, SAC
    from stable_baselines3.common.env_util import make_vec_env
    from stable_baselines3.common.evaluation import evaluate_policy
    from stable_baselines3.common.vec_env import VecNormalize, sync_envs_normalization

    envs = VecNormalize(make_vec_env(env, n_envs=ENVS, seed=seed))
    evaluated = VecNormalize(make_vec_env(env, seed=seed + ENVS), training=False, norm_reward=False)
    if algorithm == "SAC":
        networks = {"net_arch": [128, 128], "layer_norm": True}
        options = {"train_freq": 24, "gradient_steps": 96, "batch_size": 128, "policy_delay": 3}
        options |= {"learning_rate": 2e-3, "tau": 0.05, "learning_starts": 5000}
        model = SAC("MlpPolicy", envs, policy_kwargs=networks, seed=seed, **options)
    else:
        options = {"n_steps": 128, "batch_size": 64, "policy_kwargs": {"log_std_init": -0.5}}
        model = PPO("MlpPolicy", envs, seed=seed, **options)

    def goes_on(*_: Any) -> bool:
        if model.num_timesteps % INTERVAL:
            return True
        sync_envs_normalization(envs, evaluated)
        return not note(model.num_timesteps, float(evaluate_policy(model, evaluated, EPISODES)[0]))

    model.learn(MOST_FRAMES, callback=goes_on)


RIVALS = {"preset=fast": ours, "SBX's SAC": partial(sbx, "SAC"), "SBX's PPO": partial(sbx, "PPO")}


def timed(label: str, env: str, seed: int) -> dict[str, Any]:
    curve: list[tuple[int, int, int]] = []

    def note(frames: int, value: float) -> bool:
        curve.append((round(sum(os.times()[:4])), frames, round(value)))
        return value >= GOALS[env] or curve[-1][0] >= MOST_SECONDS

    with tempfile.TemporaryDirectory() as folder:
        # With one thread, the compiler's processes are children, whose time is counted.
        os.environ.update(TORCHINDUCTOR_CACHE_DIR=folder, TORCHINDUCTOR_COMPILE_THREADS="1")
        RIVALS[label](env, seed, folder, note)
    seconds, frames, value = curve[-1]
    result = {"seconds": min(seconds, MOST_SECONDS), "frames": frames, "eval_return": value}
    return {"label": label, "env": env, "seed": seed, **result, "curve": curve}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--envs", nargs="+", choices=GOALS, default=list(GOALS))
    parser.add_argument("--rivals", nargs="+", choices=RIVALS, default=list(RIVALS))
    parser.add_argument("--seeds", nargs="+", type=int, default=range(3))
    parser.add_argument("--results", type=Path, default=HERE / "results")
    args = parser.parse_args()
    results, context = args.results / "time_to_return.jsonl", multiprocessing.get_context("spawn")
    os.environ["OMP_NUM_THREADS"] = "1"
    os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    for seed in args.seeds:
        for env in args.envs:
            done = {
                x["label"] for x in read_results(results) if (x["env"], x["seed"]) == (env, seed)
            }
            labels = [label for label in args.rivals if label not in done]
            with ProcessPoolExecutor(len(RIVALS), context, max_tasks_per_child=1) as pool:
                for result in pool.map(partial(timed, env=env, seed=seed), labels):
                    with results.open("a") as file:
                        print(json.dumps(result), file=file)


if __name__ == "__main__":
    main()
