"""Running ``train`` from the source of an earlier revision."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

ROOT = Path(__file__).parents[1]


@contextmanager
def sources(revision: str) -> Iterator[dict[str, Path]]:
    """The folders of the present source and of that revision's."""
    with tempfile.TemporaryDirectory() as old:
        archive = subprocess.check_output(["git", "archive", revision], cwd=ROOT)
        subprocess.run(["tar", "x", "-C", old], input=archive, check=True)
        yield {"now": ROOT, revision: Path(old)}


def train(source: Path, frames: int) -> float:
    """The CPU seconds of a compiled run on HalfCheetah, whose updates start at frame 1,000."""
    overrides = (
        f"env.name=HalfCheetah-v4 total_frames={frames} algo.warmup_frames=1000 progress=false "
        f"update.compile=true eval.episodes=1 eval.max_steps=1 eval.interval={frames}"
    )
    with tempfile.TemporaryDirectory() as folder:
        run = subprocess.Popen(
            [
                sys.executable,
                "-m",
                "torchrl_wpo.train",
                *overrides.split(),
                f"hydra.run.dir={folder}",
            ],
            cwd=source,
            env=os.environ | {"PYTHONPATH": str(source)},
            stdout=subprocess.DEVNULL,
        )
        _, status, usage = os.wait4(run.pid, 0)
    assert not status, f"The run in {source} failed."
    return usage.ru_utime + usage.ru_stime
