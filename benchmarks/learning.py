"""Run a suite of benchmarks/suites.yaml, and add its results to benchmarks/results/SUITE.jsonl.

    python benchmarks/learning.py pendulum

Stop it at any time: the next call skips finished runs, and resumes the others.
"""

import argparse
import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import yaml
from run_files import checkpoints, read_metric, read_result

HERE = Path(__file__).parent


def read_results(path: Path) -> list[dict[str, Any]]:
    return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []


def train(job: dict[str, Any], folder: Path, threads: int) -> dict[str, Any]:
    overrides = [*job["overrides"].split(), f"env.name={job['env']}", f"seed={job['seed']}"]
    resumed = bool(checkpoints(folder))
    place = f"resume={folder}" if resumed else f"hydra.run.dir={folder}"
    command = [sys.executable, "-m", "torchrl_wpo.train", *overrides, place, "progress=false"]
    variables = {**os.environ, "OMP_NUM_THREADS": str(threads)}
    with subprocess.Popen(command, env=variables, stdout=subprocess.DEVNULL) as process:
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise subprocess.CalledProcessError(status, command)
    return {
        **job,
        **read_result(folder),
        "bfloat16": json.loads((folder / "chosen.json").read_text())["update"]["bfloat16"],
        "cpu_seconds": None if resumed else round(usage.ru_utime + usage.ru_stime, 1),
        "curve": {frames: round(value, 2) for frames, value in read_metric(folder, "eval/return")},
    }


def main() -> None:
    suites = yaml.safe_load((HERE / "suites.yaml").read_bytes())
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suite", choices=suites)
    parser.add_argument("--arms", nargs="+", help="run only these")
    parser.add_argument("--envs", nargs="+", help="run only on these")
    parser.add_argument("--seeds", nargs="+", type=int, help="in place of the suite's")
    parser.add_argument("--jobs", type=int, default=1, help="runs at a time")
    parser.add_argument("--threads", type=int, default=1, help="for each run")
    parser.add_argument("--runs", type=Path, default=Path("outputs/benchmarks"))
    parser.add_argument("--results", type=Path, default=HERE / "results")
    args = parser.parse_args()
    results = args.results / f"{args.suite}.jsonl"
    args.results.mkdir(parents=True, exist_ok=True)

    def run(job: dict[str, Any]) -> None:
        if any(job.items() <= done.items() for done in read_results(results)):
            return
        name = f"{job['label']}-{job['env']}-{job['seed']}".replace("/", "-").replace(" ", "-")
        record = train(job, args.runs / args.suite / name, args.threads)
        with results.open("a") as file:
            file.write(json.dumps(record) + "\n")
        print(f"{name}: {record['eval_return']:.1f} in {record['seconds']:.0f} s", flush=True)

    suite = suites[args.suite]
    if unknown := set(args.arms or ()) - set(suite["arms"]):
        parser.error(f"{args.suite} has the arms {list(suite['arms'])}, not {sorted(unknown)}")
    arms = {label: suite["arms"][label] for label in args.arms or suite["arms"]}
    shared = suite.get("overrides", "")
    jobs = [
        {
            "label": label,
            "env": env,
            "seed": seed,
            "overrides": f"{shared} {arm['overrides']}".strip(),
        }
        for seed in args.seeds or range(suite["seeds"])
        for label, arm in arms.items()
        for env in arm["envs"]
        if env in (args.envs or arm["envs"])
    ]
    with ThreadPoolExecutor(args.jobs) as pool:
        runs = [pool.submit(run, job) for job in jobs]
    for done in runs:  # a failure is raised only now, so that it stops no other run
        done.result()


if __name__ == "__main__":
    main()
