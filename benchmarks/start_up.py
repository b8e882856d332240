"""Seconds from the command to the end of its first compiled updates, against an earlier revision.

    python benchmarks/start_up.py 534b3e1

Each version runs once to warm the compiler's cache. They then take turns.
"""

import argparse
import statistics
import time
from pathlib import Path

from revisions import sources, train
from timing import report


def seconds(source: Path) -> float:
    start = time.perf_counter()
    train(source, 1100)
    return time.perf_counter() - start


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("revision")
    with sources(parser.parse_args().revision) as folders:
        rounds = [{name: seconds(path) for name, path in folders.items()} for _ in range(4)]
    medians = {name: statistics.median(each[name] for each in rounds[1:]) for name in folders}
    report("start_up", {name: {"seconds": round(value, 1)} for name, value in medians.items()})
