"""The CPU time of one frame with the default recipe, against an earlier revision's default.

    python benchmarks/frame_cost.py 534b3e1

The two versions share one core. A first run warms the compiler's cache, and the cost of starting
is left out by subtracting a short run's time from a long one's.
"""

import argparse
import os
from concurrent.futures import ThreadPoolExecutor

from revisions import sources, train
from timing import machine_kind, report

SHORT, LONG = 1100, 7100

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("revision")
    os.environ["OMP_NUM_THREADS"] = "1"
    os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    with sources(parser.parse_args().revision) as folders, ThreadPoolExecutor() as pool:
        _, short, long = (
            dict(zip(folders, pool.map(train, folders.values(), [frames] * 2), strict=True))
            for frames in (SHORT, SHORT, LONG)
        )
    costs = {
        name: {"ms": round(1e3 * (long[name] - short[name]) / (LONG - SHORT), 2)} for name in long
    }
    report(f"frame_cost_{machine_kind('cpu')}", costs)
