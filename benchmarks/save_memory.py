"""The peak memory and the time of saving a full replay of 1M rows at Humanoid's size.

    python benchmarks/save_memory.py

The whole run is a warm-up on random numbers, so it only fills the replay buffer and saves it.
"""

import argparse
import resource
import tempfile
import time
from pathlib import Path

import psutil
from environments import Noise
from run_files import checkpoints
from timing import report

from torchrl_wpo import fit

BATCH = 10_000


def fill_and_save(rows: int, folder: Path) -> float:
    """Return the seconds from the last evaluation to the end of the save that follows it."""
    sizes = f"total_frames={rows} algo.replay_size={rows} algo.frames_per_batch={BATCH}"
    only_at_the_end = f"checkpoint.interval={2 * rows} eval.interval={2 * rows} eval.episodes=1"
    idle = f"algo.warmup_frames={rows} algo.updates_per_step=0.0001 algo.search_frames=0"
    overrides = f"{sizes} {only_at_the_end} {idle} device=cpu progress=false summary=false"
    logged_at: list[float] = []
    fit(Noise, *overrides.split(), folder=folder, callbacks=lambda _: logged_at.append(time.time()))
    return checkpoints(folder)[-1].stat().st_mtime - logged_at[-1]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000, help="in the replay buffer")
    rows = parser.parse_args().rows
    with tempfile.TemporaryDirectory() as path:
        fill_and_save(BATCH, Path(path, "imports"))  # so that lazy imports are not counted
        before = psutil.Process().memory_info().rss
        seconds = fill_and_save(rows, Path(path, "full"))
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 - before
        size = checkpoints(Path(path, "full"))[-1].stat().st_size  # nearly all of it is the replay
    row = {"replay GiB": size / 2**30, "peak GiB": peak / 2**30, "seconds for a save": seconds}
    report("save_memory", {"Humanoid": {name: round(value, 2) for name, value in row.items()}})


if __name__ == "__main__":
    main()
