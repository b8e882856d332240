"""CPU-seconds until an evaluation reaches a return, against the SAC of SBX.

Each library has its default hyperparameters, and SBX has its quickest way of collecting. The rivals
share one core from the same moment. A figure is all that a fresh process and its children used,
with imports, a cold compiler and evaluations. The next call skips finished seeds.
"""

import argparse
import json
import multiprocessing
import os
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

from learning import HERE, read_results

GOALS = {"HalfCheetah-v4": 4000, "Hopper-v4": 2000, "Walker2d-v4": 2000}
MOST_FRAMES, INTERVAL, EPISODES, ENVS = 100_000, 2500, 2, 4


def ours(env: str, seed: int, folder: str) -> tuple[int, float]:
    from torchrl_wpo import fit

    evaluating = f"eval.interval={INTERVAL} eval.episodes={EPISODES} stop.eval_return={GOALS[env]}"
    overrides = f"{evaluating} seed={seed} total_frames={MOST_FRAMES} progress=false summary=false"
    result = fit(env, *overrides.split(), "device=cpu", folder=Path(folder, "run"))
    return result.frames, result.eval_return


def sbx(env: str, seed: int, folder: str) -> tuple[int, float]:
    from sbx import SAC
    from stable_baselines3.common.callbacks import EvalCallback, StopTrainingOnRewardThreshold
    from stable_baselines3.common.env_util import make_vec_env

    evaluation = EvalCallback(
        make_vec_env(env, seed=seed + ENVS),
        callback_on_new_best=StopTrainingOnRewardThreshold(GOALS[env]),
        n_eval_episodes=EPISODES,
        eval_freq=INTERVAL // ENVS,
        verbose=0,
    )
    envs = make_vec_env(env, n_envs=ENVS, seed=seed)
    model = SAC("MlpPolicy", envs, train_freq=100 // ENVS, gradient_steps=100, seed=seed)
    model.learn(MOST_FRAMES, callback=evaluation)
    return model.num_timesteps, float(evaluation.last_mean_reward)


def timed(train: Any, env: str, seed: int) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder:
        # With one thread, the compiler's processes are children, whose time is counted.
        os.environ.update(TORCHINDUCTOR_CACHE_DIR=folder, TORCHINDUCTOR_COMPILE_THREADS="1")
        os.environ["TMPDIR"] = tempfile.tempdir = folder  # where it keeps precompiled headers
        frames, eval_return = train(env, seed, folder)
    return {"frames": frames, "eval_return": eval_return, "seconds": round(sum(os.times()[:4]))}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--env", choices=GOALS, default="HalfCheetah-v4")
    parser.add_argument("--seeds", nargs="+", type=int, default=range(3))
    parser.add_argument("--results", type=Path, default=HERE / "results")
    args = parser.parse_args()
    results = args.results / "time_to_return.jsonl"
    os.environ["OMP_NUM_THREADS"] = "1"
    os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    rivals = {"wpo": ours, "SBX's SAC": sbx}
    for seed in args.seeds:
        job = {"env": args.env, "seed": seed, "goal": GOALS[args.env]}
        if any(job.items() <= done.items() for done in read_results(results)):
            continue
        context = multiprocessing.get_context("spawn")
        with ProcessPoolExecutor(len(rivals), context, max_tasks_per_child=1) as pool:
            runs = {name: pool.submit(timed, x, args.env, seed) for name, x in rivals.items()}
        lines = [json.dumps({"label": name, **job, **run.result()}) for name, run in runs.items()]
        with results.open("a") as file:
            print(*lines, sep="\n", file=file)
        print(*lines, sep="\n", flush=True)


if __name__ == "__main__":
    main()
