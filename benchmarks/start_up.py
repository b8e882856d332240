"""Seconds from the command to the end of its first compiled updates, against an earlier revision.

    python benchmarks/start_up.py 534b3e1

Each version runs once to warm the compiler's cache. They then take turns.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from timing import report

ROOT = Path(__file__).parents[1]
COMMAND = (
    "-m torchrl_wpo.train env.name=HalfCheetah-v4 total_frames=1100 update.compile=true "
    "eval.episodes=1 eval.max_steps=1 eval.interval=1100 progress=false"
)


def seconds(source: Path) -> float:
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, *COMMAND.split(), f"hydra.run.dir={folder}"]
        start, variables = time.perf_counter(), os.environ | {"PYTHONPATH": str(source)}
        subprocess.run(command, cwd=source, env=variables, capture_output=True, check=True)
        return time.perf_counter() - start


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("revision")
    revision = parser.parse_args().revision
    with tempfile.TemporaryDirectory() as old:
        archive = subprocess.check_output(["git", "archive", revision], cwd=ROOT)
        subprocess.run(["tar", "x", "-C", old], input=archive, check=True)
        sources = {"now": ROOT, revision: Path(old)}
        rounds = [{name: seconds(path) for name, path in sources.items()} for _ in range(4)]
    medians = {name: statistics.median(each[name] for each in rounds[1:]) for name in sources}
    report("start_up", {name: {"seconds": round(value, 1)} for name, value in medians.items()})
