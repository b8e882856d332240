"""A small robot's falls with and without the search, and the cost of a thousand choices.

python benchmarks/small_tasks.py
"""

import json
import sys
import tempfile
import time
from functools import partial
from pathlib import Path
from typing import Any

import gymnasium as gym

from torchrl_wpo import fit

HERE = Path(__file__).parent
sys.path.append(str(HERE.parent / "tests"))
from guesses import SMALL, Aim, Robot  # noqa: E402


class Thousand(Aim):
    action_space = gym.spaces.Discrete(1000)

    def step(self, action: Any) -> Any:
        return super().step([action / 500 - 1])


def train(make: Any, *overrides: str) -> None:
    with tempfile.TemporaryDirectory() as folder:
        fit(make, *SMALL, "eval.interval=auto", "eval.episodes=0", *overrides, folder=folder)


def falls(search: str, seed: int) -> int:
    times: list[int] = []
    train(partial(Robot, times), f"algo.search_frames={search}", f"seed={seed}")
    return len(times)


def seconds(loss: str) -> float:
    start = time.process_time()
    train(Thousand, f"algo.loss.loss_function={loss}", "total_frames=1500")
    return round(time.process_time() - start, 1)


if __name__ == "__main__":
    results = {
        "falls": {search: [falls(search, seed) for seed in range(5)] for search in ("0", "auto")},
        "seconds": {loss: seconds(loss) for loss in ("categorical", "l2")},
    }
    (HERE / "results/small_tasks.json").write_text(json.dumps(results) + "\n")
    print(results)
