"""Run every CUDA test and benchmark within ten minutes. It needs no installation and no network.

    python benchmarks/on_gpu.py [--wheels FOLDER] [--results FOLDER] [--stand-in]

As each part ends, cuda.json says how, cuda.log gets what it printed, and a benchmark has written
its own file beside them. A part that runs out of time is reported as such.
"""

import argparse
import json
import os
import shlex
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
TESTS = "-m pytest -q -p no:cacheprovider tests/gpu"
# Each stage's seconds and parts. The tests run side by side, and a benchmark has the GPU to itself.
STAGES: list[tuple[int, dict[str, str]]] = [
    (
        150,
        {
            "tests of training": f"{TESTS} --ignore tests/gpu/test_captured.py",
            "tests of capturing": f"{TESTS}/test_captured.py -k 'not compiled_and'",
        }
        | {
            f"tests of compiling {name}": f"{TESTS}/test_captured.py -k 'compiled_and and {name}'"
            for name in ("gaussian", "cholesky", "low_rank", "mixture")
        },
    ),
    (170, {"training": "benchmarks/train_speed.py --device cuda --alone --seconds 10"}),
    (150, {"update": "benchmarks/update_speed.py sac --device cuda"}),
    (50, {"collection": "benchmarks/many_envs.py collection --device cuda"}),
    (50, {"growth": "benchmarks/many_envs.py growth --device cuda"}),
]
# The stand-in has no compiler, and is too slow for the limits.
REHEARSAL = {"training": "--eager --seconds 1", "update": "--eager --rounds 1"}
REHEARSAL_SECONDS = 1800


def attempt(arguments: str, seconds: int) -> tuple[dict[str, object], str]:
    # After an interrupt, Python prints where it was, and pytest the failures so far.
    command, start = ["timeout", "-sINT", "-k5", str(seconds), sys.executable], time.time()
    with tempfile.TemporaryFile("w+") as printed:
        done = subprocess.run(
            command + shlex.split(arguments), cwd=ROOT, stdout=printed, stderr=printed
        )
        printed.seek(0)
        outcome = {0: "passed", 124: "out of time", 137: "out of time"}.get(done.returncode)
        return {
            "outcome": outcome or "failed",
            "seconds": round(time.time() - start),
        }, printed.read()


def install(wheels: Path, site: str) -> None:
    if not (files := list(wheels.glob("*.whl"))):
        sys.exit(f"{wheels} holds no wheels.")
    options = ["--quiet", "--no-index", "--no-deps", "--no-compile", "--disable-pip-version-check"]
    command = [sys.executable, "-m", "pip", "install", *options, "--target", site, *files]
    subprocess.run(command, check=True)


def run_stages(results: Path, stand_in: bool) -> bool:
    """Whether every part passed."""
    outcomes, log = {}, results / "cuda.log"
    log.write_text("")
    for seconds, parts in STAGES:
        with ThreadPoolExecutor() as pool:
            names = {}
            for name, arguments in parts.items():
                if stand_in and not arguments.startswith(TESTS):  # the tests choose it themselves
                    arguments = f"-m stand_in {arguments} {REHEARSAL.get(name, '')}"
                limit = REHEARSAL_SECONDS if stand_in else seconds
                names[pool.submit(attempt, arguments, limit)] = name
            for part in as_completed(names):
                name = names[part]
                outcomes[name], printed = part.result()
                with log.open("a") as file:
                    file.write(f"==== {name}\n{printed}\n")
                (results / "cuda.json").write_text(json.dumps(outcomes, indent=1) + "\n")
                print(f"{name}: {outcomes[name]}", flush=True)
    return all(outcome["outcome"] == "passed" for outcome in outcomes.values())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--wheels", type=Path, help="a folder of packages that the machine lacks")
    parser.add_argument("--results", type=Path, help="in place of benchmarks/results")
    parser.add_argument("--stand-in", action="store_true", help="rehearse with no GPU")
    args = parser.parse_args()
    if args.stand_in and args.results is None:
        parser.error("A rehearsal's figures mean nothing, so give it its own --results.")
    results = (args.results or ROOT / "benchmarks/results").resolve()
    results.mkdir(parents=True, exist_ok=True)
    has_gpu = "import sys, torch; sys.exit(not torch.cuda.is_available())"
    if not args.stand_in and subprocess.run([sys.executable, "-c", has_gpu]).returncode:
        sys.exit("This needs a GPU. Without one, --stand-in rehearses it.")
    with tempfile.TemporaryDirectory() as site:
        if args.wheels is not None:
            install(args.wheels, site)
        paths = [ROOT, ROOT / "tests", site, os.environ.get("PYTHONPATH")]
        os.environ["PYTHONPATH"] = os.pathsep.join(str(path) for path in paths if path)
        os.environ |= {"BENCHMARK_RESULTS": str(results), "PYTHONUNBUFFERED": "1"}
        sys.exit(not run_stages(results, args.stand_in))


if __name__ == "__main__":
    main()
