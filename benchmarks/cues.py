"""How soon an agent learns to act on a cue that is an image, or that it must remember.

    python benchmarks/cues.py

The tasks are those of tests/cue.py. Each run adds a line to benchmarks/results/cues.jsonl, and the
next call skips finished runs.
"""

import json
import sys
import tempfile

import torch
from learning import HERE, read_results

from torchrl_wpo import fit

RESULTS = HERE / "results" / "cues.jsonl"
WPO = "algo.warmup_frames=500"
ARMS = {
    "image, WPO": f"env.factory=cue.Square {WPO} total_frames=2500",
    "delay, WPO, LSTM": f"env.factory=cue.Delayed network=lstm {WPO} total_frames=4000",
    "delay, TRPO, LSTM": "env.factory=cue.Delayed network=lstm algo=trpo total_frames=40000",
    "delay, WPO, GRU": f"env.factory=cue.Delayed network=gru {WPO} total_frames=4000",
    "delay, TRPO, GRU": "env.factory=cue.Delayed network=gru algo=trpo total_frames=40000",
}


def main() -> None:
    sys.path.insert(0, str(HERE.parent / "tests"))
    torch.set_num_threads(1)
    for seed in (0, 1):
        for arm, overrides in ARMS.items():
            if any((r["label"], r["seed"]) == (arm, seed) for r in read_results(RESULTS)):
                continue
            with tempfile.TemporaryDirectory() as folder:
                quiet = "eval.episodes=100", "progress=false"
                result = fit(None, *overrides.split(), *quiet, seed=seed, folder=folder)
            row = {"return": round(result.eval_return, 4), "seconds": round(result.seconds)}
            with RESULTS.open("a") as file:
                print(json.dumps({"label": arm, "seed": seed, **row}), file=file)


if __name__ == "__main__":
    main()
