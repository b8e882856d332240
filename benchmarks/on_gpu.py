"""Run every CUDA test and benchmark, side by side where that is safe, within ten minutes.

    python benchmarks/on_gpu.py [--copy-to FOLDER]

The benchmarks write into benchmarks/results. So does this script: cuda.json says how each part
ended, and cuda.log holds what they printed. A part that runs out of time is reported as such.
"""

import argparse
import shlex
import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
from timing import report

ROOT = Path(__file__).parents[1]
RESULTS = ROOT / "benchmarks/results"
# The tests come first and at once. The benchmarks then have the GPU to themselves.
STAGES: list[tuple[int, dict[str, str]]] = [
    (
        170,
        {
            "eager tests": "-m pytest -q tests/gpu -k 'not compiled_and'",
            "compiled tests": "-m pytest -q tests/gpu -k compiled_and",
        },
    ),
    (180, {"update": "benchmarks/update_speed.py sac --device cuda"}),
    (170, {"training": "benchmarks/train_speed.py --device cuda --alone --seconds 10"}),
    (30, {"collection": "benchmarks/many_envs.py collection --device cuda"}),
    (30, {"growth": "benchmarks/many_envs.py growth --device cuda"}),
]


def attempt(arguments: str, seconds: int) -> tuple[dict[str, object], str]:
    command, start = ["timeout", str(seconds), sys.executable, *shlex.split(arguments)], time.time()
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    outcome = {0: "passed", 124: "out of time"}.get(done.returncode, "failed")
    return {"outcome": outcome, "seconds": round(time.time() - start)}, done.stdout + done.stderr


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--copy-to", type=Path, help="also put the CUDA results in this folder")
    folder = parser.parse_args().copy_to
    if not torch.cuda.is_available():
        sys.exit("This needs a GPU. Without one, `pytest tests/gpu` runs on a stand-in.")
    outcomes, log = {}, ""
    for seconds, parts in STAGES:
        with ThreadPoolExecutor() as pool:
            running = {name: pool.submit(attempt, text, seconds) for name, text in parts.items()}
        for name, future in running.items():
            outcomes[name], printed = future.result()
            log += f"==== {name}\n{printed}\n"
    (RESULTS / "cuda.log").write_text(log)
    report("cuda", outcomes, "cuda")
    if folder:
        for path in RESULTS.glob("*cuda*"):
            shutil.copy(path, folder)
    sys.exit(any(outcome["outcome"] != "passed" for outcome in outcomes.values()))


if __name__ == "__main__":
    main()
