"""How well an agent with memory learns to act on a cue that it saw three steps before.

    python benchmarks/cues.py

Each run adds a line to benchmarks/results/cues.jsonl, and the next call skips finished runs.
"""

import json
import tempfile

import torch
from environments import DelayedCue
from learning import HERE, read_results

from torchrl_wpo import fit

RESULTS = HERE / "results" / "cues.jsonl"
ARMS = {
    "delay, TRPO, LSTM": "network=lstm algo=trpo total_frames=40000",
    "delay, TRPO, GRU": "network=gru algo=trpo total_frames=40000",
}


def main() -> None:
    torch.set_num_threads(1)
    for seed in (0, 1):
        for arm, overrides in ARMS.items():
            if any((r["label"], r["seed"]) == (arm, seed) for r in read_results(RESULTS)):
                continue
            with tempfile.TemporaryDirectory() as folder:
                quiet = "eval.episodes=100", "progress=false"
                result = fit(DelayedCue, *overrides.split(), *quiet, seed=seed, folder=folder)
            row = {"return": round(result.eval_return, 4), "seconds": round(result.seconds)}
            with RESULTS.open("a") as file:
                print(json.dumps({"label": arm, "seed": seed, **row}), file=file)


if __name__ == "__main__":
    main()
