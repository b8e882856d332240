"""Resident memory over 60,000 frames, with a replay that is full early on."""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
from run_files import read_metric
from timing import report

OVERRIDES = [
    "total_frames=60000",
    "algo.replay_size=5000",
    "checkpoint.interval=6000",
    *sys.argv[1:],
]

with tempfile.TemporaryDirectory() as path:
    command = [sys.executable, "-m", "torchrl_wpo.train", *OVERRIDES, "progress=false"]
    process = psutil.Popen([*command, f"hydra.run.dir={path}"], stdout=subprocess.DEVNULL)
    mebibytes: dict[int, int] = {}
    while process.poll() is None:
        frames = max(dict(read_metric(Path(path), "train/alpha")), default=0)
        if frames % 6000 == 3000:  # half-way between two saves
            mebibytes.setdefault(frames, process.memory_info().rss >> 20)
        time.sleep(0.1)
report("memory", {"overrides": OVERRIDES, "MiB at frame": mebibytes})
