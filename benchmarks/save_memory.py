"""The peak memory and the time of saving a full replay of 1M rows at Humanoid's size."""

import resource
import sys
import tempfile
import time
from pathlib import Path

import psutil
import torch
from timing import report

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from commands import build

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        sizes = ["total_frames=100", "algo.warmup_frames=100", "eval.episodes=1"]
        run = build(Path(folder), "env.name=Humanoid-v4", *sizes, "device=cpu", "progress=false")
        before = psutil.Process().memory_info().rss
        run.learner.store(run.make_collector(0).sample())
        replay = run.learner.replay
        rows = replay.storage[:][torch.randint(100, (10_000,))]
        for _ in range(100):
            replay.extend(rows)
        size, start = replay.storage[:].bytes(), time.perf_counter()
        run.train(resume=False)  # it saves as it starts and as it ends
        seconds = (time.perf_counter() - start) / 2
        assert min(path.stat().st_size for path in run.folder.checkpoints.paths()) > size
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 - before
    row = {"replay GiB": size / 2**30, "peak GiB": peak / 2**30, "seconds for a save": seconds}
    report("save_memory", {"Humanoid": {name: round(value, 2) for name, value in row.items()}})
