"""The frames and the CPU time until an evaluation of 20 episodes reaches a rate of success.

Every arm has the same config. The next call skips finished runs.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from learning import HERE, read_results

from torchrl_wpo import fit

CONFIG = "algo.gamma=0.95 eval.episodes=20 device=cpu progress=false summary=false"
# The task, the most frames, the rate of success, and the failures among any 25 demonstrations.
ARMS = {
    "FetchReach": ("FetchReach", 5000, 1.0, None),
    "FetchPush": ("FetchPush", 200_000, 0.9, None),
    "FetchPickAndPlace, 25 demonstrations": ("FetchPickAndPlace", 100_000, 0.8, 0),
    "The same, with 8 failures among them": ("FetchPickAndPlace", 100_000, 0.8, 8),
}


def measure(label: str, seed: int, folder: Path) -> dict[str, Any]:
    (task, frames, goal, failures), shown, curve = ARMS[label], None, {}
    if failures is not None:
        script, shown = HERE.parent / "examples/record_demonstrations.py", folder / "shown.npz"
        subprocess.run([sys.executable, script, shown, f"--failures={failures}"], check=True)

    def has_arrived(report: Any) -> bool:
        if (success := report.metrics.get("eval/success")) is not None:
            curve[report.frames] = round(success, 2)
        return max(curve.values(), default=0) >= goal

    env, start = f"gymnasium_robotics:{task}-v4", time.process_time()
    sizes = f"seed={seed} total_frames={frames} eval.interval={min(frames // 10, 10_000)}"
    options = {"demonstrations": shown, "folder": folder / "run", "callbacks": has_arrived}
    result = fit(env, *f"{CONFIG} {sizes}".split(), **options)
    figures = {"frames": result.frames, "success": curve[result.frames], "curve": curve}
    figures["seconds"] = round(time.process_time() - start)
    return {"label": label, "env": env, "seed": seed, **figures}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--arms", nargs="+", choices=ARMS, default=list(ARMS))
    parser.add_argument("--seeds", nargs="+", type=int, default=range(3))
    parser.add_argument("--results", type=Path, default=HERE / "results")
    args = parser.parse_args()
    results = args.results / "goals.jsonl"
    for seed, label in ((seed, label) for seed in args.seeds for label in args.arms):
        if not any((x["label"], x["seed"]) == (label, seed) for x in read_results(results)):
            with tempfile.TemporaryDirectory() as folder:
                line = json.dumps(measure(label, seed, Path(folder)))
            with results.open("a") as file:
                print(line, file=file)
