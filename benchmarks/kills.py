"""Kill training at random times, under every kind of collector, and check that nothing is lost.

    python benchmarks/kills.py

After each kill, the newest checkpoint must be whole and no older than the one before, and the run
must resume from it. At the end, every row of metrics must be there exactly once. The script runs
itself in a network namespace that has only loopback, so it needs `unshare` and `ip`.
"""

import argparse
import os
import random
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil
from timing import report

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
import commands
import loopback

KILLS = {"local": 152, "sync": 20, "async": 20, "ray": 8}  # workers are slow to start
WORKERS = {"local": [], "ray": ["collector.cpus_per_worker=0.5"]}
_BATCH, _EACH_BATCH = 200, ("algo.frames_per_batch", "checkpoint.interval", "log_interval")
_CONFINED = "KILLS_ON_LOOPBACK"


def kill(process: Any) -> None:
    """The learner dies first, as when the kernel kills it, and then its workers."""
    workers = psutil.Process(process.pid).children(recursive=True)
    process.kill()
    for worker in workers:
        with suppress(psutil.NoSuchProcess):
            worker.kill()
    process.join()


def trial(collector: str, kills: int, folder: Path, rng: random.Random) -> dict[str, int]:
    settings = [*commands.TINY, f"collector={collector}", *WORKERS.get(collector, [])]
    settings += [f"{key}={_BATCH}" for key in _EACH_BATCH] + ["summary=false", "eval.interval=1000"]
    reached, during_a_save = -1, 0
    for number in range(kills):
        place = f"resume={folder}" if number else f"hydra.run.dir={folder}"
        process = commands.start(*settings, "total_frames=1e9", place)
        try:
            if number % 5 != 3:  # otherwise the kill may fall in the start-up
                commands.wait_for(lambda: commands.newest(folder) > max(reached, 0), process)  # noqa: B023
            time.sleep(rng.uniform(0, 0.5))
            if number % 2:
                commands.wait_for(lambda: any(folder.glob("checkpoints/.checkpoint-*")), process)
        finally:
            kill(process)
        during_a_save += any(folder.glob("checkpoints/.checkpoint-*"))
        assert commands.newest(folder) >= reached, "a checkpoint was lost"
        assert not any(folder.glob("checkpoints/*.damaged")), "a checkpoint was damaged"
        reached = commands.newest(folder)
    end = reached + 3 * _BATCH
    process = commands.start(*settings, f"total_frames={end}", f"resume={folder}")
    process.join()
    assert commands.result(folder)["frames"] == end
    assert not any(folder.glob("checkpoints/*.damaged")), "a checkpoint was damaged"
    rows = [frames for frames, _ in commands.metric(folder, "train/alpha")]
    assert rows == list(range(_BATCH, end + 1, _BATCH)), "a row of metrics is missing or repeated"
    return {"kills": kills, "during a save": during_a_save, "frames": end, "rows kept": len(rows)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name, count in KILLS.items():
        parser.add_argument(f"--{name}", type=int, default=count, help="the number of kills")
    counts = vars(parser.parse_args())
    with tempfile.TemporaryDirectory() as path:
        if _CONFINED not in os.environ:
            variables = loopback.ray_variables(Path(path)) | {_CONFINED: "1"}
            command = [*loopback.ISOLATED, sys.executable, *sys.argv]
            sys.exit(subprocess.run(command, env=variables).returncode)
        rng = random.Random(0)
        report("kills", {k: trial(k, n, Path(path) / k, rng) for k, n in counts.items() if n})


if __name__ == "__main__":
    main()
