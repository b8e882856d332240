"""The peak memory of saving a full replay of 1M rows at Humanoid's size, and of opening that run.

    python benchmarks/save_memory.py

The whole run is a warm-up on random numbers, so it only fills the replay buffer and saves it.
"""

import argparse
import multiprocessing
import resource
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import psutil
from environments import Noise
from run_files import checkpoints
from timing import report

from torchrl_wpo import fit

BATCH = 10_000
QUIET = "device=cpu progress=false summary=false"


def fill_and_save(rows: int, folder: Path) -> float:
    """Return the seconds from the last evaluation to the end of the save that follows it."""
    sizes = f"total_frames={rows} algo.replay_size={rows} algo.frames_per_batch={BATCH}"
    only_at_the_end = f"checkpoint.interval={2 * rows} eval.interval={2 * rows} eval.episodes=1"
    idle = f"algo.warmup_frames={rows} algo.updates_per_step=0.0001"
    overrides = f"{sizes} {only_at_the_end} {idle} {QUIET}"
    logged_at: list[float] = []
    fit(Noise, *overrides.split(), folder=folder, callbacks=lambda _: logged_at.append(time.time()))
    return checkpoints(folder)[-1].stat().st_mtime - logged_at[-1]


def resume(rows: int, folder: Path) -> None:
    fit(Noise, resume=folder, total_frames=rows + BATCH)


def warm_start(rows: int, folder: Path) -> None:
    overrides = f"total_frames=100 algo.warmup_frames=100 eval.episodes=1 {QUIET}"
    fit(Noise, *overrides.split(), init_from=folder, folder=folder.with_name("warm"))


def with_peak(action: Callable[[int, Path], Any], rows: int, folder: Path) -> tuple[Any, float]:
    """The action's result, and the GiB that it adds to the peak memory of a new process."""
    fill_and_save(BATCH, folder.with_name(action.__name__))  # so that lazy imports are not counted
    before = psutil.Process().memory_info().rss
    result = action(rows, folder)
    return result, (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 - before) / 2**30


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000, help="in the replay buffer")
    rows = parser.parse_args().rows
    processes = multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1)
    with tempfile.TemporaryDirectory() as path, processes:
        folder = Path(path, "full")
        seconds, peak = processes.apply(with_peak, (fill_and_save, rows, folder))
        size = checkpoints(folder)[-1].stat().st_size  # nearly all of it is the replay
        row = {"replay GiB": size / 2**30, "peak GiB": peak, "seconds for a save": seconds}
        for name, action in {"a resume": resume, "init_from": warm_start}.items():
            row[f"peak GiB of {name}"] = processes.apply(with_peak, (action, rows, folder))[1]
    report("save_memory", {"Humanoid": {name: round(value, 2) for name, value in row.items()}})


if __name__ == "__main__":
    main()
