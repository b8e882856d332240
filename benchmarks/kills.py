"""Kill training at random times, under every kind of collector, and check that nothing is lost.

    python benchmarks/kills.py

After each kill, the newest checkpoint must be whole and no older than the one before, and the run
must resume from it. At the end, every row of metrics must be there exactly once. The script runs
itself in a network namespace that has only loopback, so it needs `unshare` and `ip`.
"""

import argparse
import multiprocessing
import os
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.process import BaseProcess
from pathlib import Path

import psutil
from run_files import checkpoints, read_metric, read_result
from timing import report

from torchrl_wpo import train

KILLS = {"local": 152, "sync": 20, "async": 20, "ray": 8}  # workers are slow to start
BATCH = 200
# A tiny run, which logs and saves after every batch.
SETTINGS = f"""
    algo.actor_hidden=[8] algo.critic_hidden=[8] algo.batch_size=16 algo.warmup_frames=100
    algo.updates_per_step=0.05 algo.replay_size=1000 update.compile=false device=cpu
    algo.frames_per_batch={BATCH} checkpoint.interval={BATCH} log_interval={BATCH}
    eval.interval=1000 eval.episodes=2 eval.max_steps=10 progress=false summary=false
""".split()
_CONFINED = "KILLS_ON_LOOPBACK"


def _train(overrides: tuple[str, ...]) -> None:
    os.setsid()
    multiprocessing.set_start_method(None, force=True)  # the workers start as under the command
    sys.argv = [train.__name__, *overrides]
    train.main()


def start(*overrides: str) -> BaseProcess:
    """Start the train command in a process of its own. A fork server spares it the imports."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torchrl_wpo.train", "torch._dynamo"])
    process = context.Process(target=_train, args=(overrides,))
    process.start()
    return process


def wait_for(condition: Callable[[], bool], process: BaseProcess) -> None:
    deadline = time.monotonic() + 180
    while not condition():
        assert process.is_alive(), "the run ended by itself"
        assert time.monotonic() < deadline, "the run made no progress"
        time.sleep(0.002)


def kill(process: BaseProcess) -> None:
    """The learner dies first, as when the kernel kills it, and then its workers."""
    workers = psutil.Process(process.pid).children(recursive=True)
    process.kill()
    for worker in workers:
        with suppress(psutil.NoSuchProcess):
            worker.kill()
    process.join()


def saved_frames(folder: Path) -> int:
    """The frame of the newest checkpoint, or −1 if there is none."""
    paths = checkpoints(folder)
    return int(paths[-1].stem.removeprefix("checkpoint-")) if paths else -1


def trial(collector: str, kills: int, folder: Path, rng: random.Random) -> dict[str, int]:
    settings = [*SETTINGS, f"collector={collector}"]
    if collector == "ray":
        settings.append("collector.cpus_per_worker=0.5")
    reached, during_a_save = -1, 0

    def has_saved_again() -> bool:
        return saved_frames(folder) > max(reached, 0)

    def is_saving() -> bool:
        return any(folder.glob("checkpoints/.checkpoint-*"))

    for number in range(kills):
        place = f"resume={folder}" if number else f"hydra.run.dir={folder}"
        process = start(*settings, "total_frames=1e9", place)
        try:
            if number % 5 != 3:  # otherwise the kill may fall in the start-up
                wait_for(has_saved_again, process)
            time.sleep(rng.uniform(0, 0.5))
            if number % 2:
                wait_for(is_saving, process)
        finally:
            kill(process)
        if is_saving():
            during_a_save += 1
        assert saved_frames(folder) >= reached, "a checkpoint was lost"
        assert not any(folder.glob("checkpoints/*.damaged")), "a checkpoint was damaged"
        reached = saved_frames(folder)
    end = reached + 3 * BATCH
    start(*settings, f"total_frames={end}", f"resume={folder}").join()
    assert read_result(folder)["frames"] == end
    assert not any(folder.glob("checkpoints/*.damaged")), "a checkpoint was damaged"
    rows = [frames for frames, _ in read_metric(folder, "train/alpha")]
    assert rows == list(range(BATCH, end + 1, BATCH)), "a row of metrics is missing or repeated"
    return {"kills": kills, "during a save": during_a_save, "frames": end, "rows kept": len(rows)}


def rerun_on_loopback(home: Path) -> int:
    """Run this script again where Ray can reach no other machine, and return its exit status."""
    (home / "ray_bootstrap_config.yaml").write_text("{}\n")  # or Ray asks cloud metadata hosts
    variables = {
        _CONFINED: "1",
        "HOME": str(home),
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        "RAY_worker_niceness": "0",  # or other processes starve the workers
        "GLOO_SOCKET_IFNAME": "lo",
    }
    namespace = ["unshare", "--net", "--map-root-user"]
    with_loopback = ["sh", "-c", 'ip link set lo up && exec "$@"', "-"]
    command = [*namespace, *with_loopback, sys.executable, *sys.argv]
    return subprocess.run(command, env=os.environ | variables).returncode


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name, count in KILLS.items():
        parser.add_argument(f"--{name}", type=int, default=count, help="the number of kills")
    counts = vars(parser.parse_args())
    with tempfile.TemporaryDirectory() as path:
        if _CONFINED not in os.environ:
            sys.exit(rerun_on_loopback(Path(path)))
        rng = random.Random(0)
        report("kills", {k: trial(k, n, Path(path) / k, rng) for k, n in counts.items() if n})


if __name__ == "__main__":
    main()
