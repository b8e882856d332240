"""The CPU time of each thing that a user does with a policy, on tasks whose own step is free.

Each case trains eagerly for a few seconds. Its figures replace those in results/interfaces.json.
"""

import argparse
import json
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete, Tuple
from learning import HERE

from torchrl_wpo import fit, load

STEPS = 100
SMALL, LARGE, ONE = Box(-1, 1, (8,)), Box(-1, 1, (2000,)), Box(-1, 1, (1,))
ARRAYS = Dict({f"sensor {index}": Box(-1, 1, (4,)) for index in range(50)})
CASES = {
    "Small": (SMALL, ONE, ""),
    "2,000 numbers and 100 actions": (LARGE, Box(-1, 1, (100,)), ""),
    "50 arrays": (ARRAYS, ONE, ""),
    "A choice of 4": (SMALL, Discrete(4), ""),
    "30 choices of 5": (SMALL, MultiDiscrete([5] * 30), ""),
    "Hybrid": (SMALL, Tuple([Discrete(4), Box(-1, 1, (4,))]), ""),
    "Cholesky, 40 actions": (SMALL, Box(-1, 1, (40,)), "policy=cholesky"),
    "Images of 64×64": (Box(0, 255, (64, 64, 3), np.uint8), ONE, "algo.updates_per_step=0.1"),
    "LSTM": (SMALL, ONE, "network=lstm"),
    "1,024 copies": (SMALL, ONE, "env.num_envs=1024 total_frames=65536 algo.warmup_frames=16384"),
    "NPG": (SMALL, ONE, "algo=npg total_frames=8000"),
    "TRPO, 30 choices": (SMALL, MultiDiscrete([5] * 30), "algo=trpo total_frames=8000"),
}


class Free(gym.Env):
    """Shows a few random observations in turn, in episodes of a fixed length."""

    def __init__(self, observation_space: gym.Space, action_space: gym.Space) -> None:
        self.observation_space, self.action_space = observation_space, action_space
        self._observations = [observation_space.sample() for _ in range(7)]

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict]:
        super().reset(seed=seed)
        self._time = 0
        return self._observations[0], {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict]:
        self._time += 1
        return self._observations[self._time % 7], self._time % 3, False, self._time == STEPS, {}


def seconds(call: Callable[[], Any], calls: int = 1) -> float:
    start = time.process_time()
    for _ in range(calls):
        call()
    return (time.process_time() - start) / calls


def measure(observations: gym.Space, actions: gym.Space, overrides: str) -> dict[str, float]:
    short = "" if "total_frames" in overrides else "total_frames=600 algo.warmup_frames=300"
    options = f"{short} {overrides} device=cpu progress=false summary=false eval.interval=1000000"
    marks = [(time.process_time(), 0)]
    with tempfile.TemporaryDirectory() as folder:
        run = Path(folder, "run")
        fit(
            partial(Free, observations, actions),
            *options.split(),
            "log_interval=100",
            folder=run,
            callbacks=lambda report: marks.append((time.process_time(), report.frames)),
        )
        (before, first), (after, last) = marks[-3:-1]
        figures = {"fit, s": time.process_time() - marks[0][0]}
        figures["Its frame, ms"] = 1e3 * (after - before) / (last - first)
        figures["load, ms"] = 1e3 * seconds(partial(load, run))
        policy, observation = load(run), observations.sample()
        figures["predict, ms"] = 1e3 * seconds(partial(policy.predict, observation), 200)
        evaluate = partial(policy.evaluate, partial(Free, observations, actions), episodes=10)
        figures["evaluate's frame, ms"] = 1e3 * seconds(evaluate) / (10 * STEPS)
        figures["export, s"] = seconds(partial(policy.export, Path(folder, "policy.pt2")))
    return {name: float(f"{figure:.2g}") for name, figure in figures.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--results", type=Path, default=HERE / "results")
    args = parser.parse_args()
    torch.set_num_threads(1)
    path = args.results / "interfaces.json"
    results = json.loads(path.read_text()) if path.exists() else {}
    measure(*CASES["Small"])  # so that no case pays for imports
    for name in args.cases:
        results[name] = measure(*CASES[name])
        print(name, results[name], flush=True)
    path.write_text(json.dumps(results, indent=1) + "\n")


if __name__ == "__main__":
    main()
