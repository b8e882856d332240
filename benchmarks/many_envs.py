"""TorchRL's batched Pendulum with default settings: learning, the rate of collection, and growth.

python benchmarks/many_envs.py learning   # resumable; adds to results/many_envs.jsonl
python benchmarks/many_envs.py collection
python benchmarks/many_envs.py growth
"""

import argparse
import json
import tempfile
from collections.abc import Callable
from typing import Any

import torch
from environments import pendulums
from learning import HERE, read_results
from tensordict import TensorDict, TensorDictBase
from timing import race, report

from torchrl_wpo import fit
from torchrl_wpo.cli.composition import compose_run
from torchrl_wpo.learners.explorer import CHOICE
from torchrl_wpo.runs.run import open_run

RESULTS = HERE / "results" / "many_envs.jsonl"
ENV = ["env.factory=environments.pendulums", "env.observations=[circle,thdot]"]
ARMS = {
    f"{algo.upper()}, {count:,} copies": f"algo={algo} +env.kwargs.count={count}"
    for algo in ("trpo", "wpo")
    for count in (16, 1024)
}


def learning(device: str, seeds: list[int]) -> None:
    """Every final policy is scored on the same 1,024 episodes."""
    for seed in seeds:
        for label, overrides in ARMS.items():
            if any((r["label"], r["seed"]) == (label, seed) for r in read_results(RESULTS)):
                continue
            with tempfile.TemporaryDirectory() as folder:
                settings = [*overrides.split(), f"+env.kwargs.device={device}", "progress=false"]
                result = fit(None, *ENV, *settings, seed=seed, folder=folder)
                env = pendulums()
                env.set_seed(10**6)
                with torch.no_grad():
                    start = env.reset(TensorDict(batch_size=env.batch_size))
                    steps = env.rollout(200, result.policy, tensordict=start, auto_reset=False)
                score = steps["next", "reward"].sum(1).mean()
            row = {"label": label, "seed": seed, "frames": result.frames}
            row |= {"return": round(score.item(), 1), "seconds": round(result.seconds)}
            with RESULTS.open("a") as file:
                print(json.dumps(row), file=file)


def _run(algo: str, count: int, device: str, *overrides: str) -> Any:
    sizes = [f"+env.kwargs.count={count}", f"+env.kwargs.device={device}", "update.compile=false"]
    sizes += overrides
    return open_run(*compose_run([f"algo={algo}", *ENV, *sizes], {}, "unused"))


def collection(device: str) -> None:
    """200 steps, which is one episode, with a policy that does nothing."""
    bare, action = pendulums(1024, device), torch.zeros(1024, 1, device=device)
    state = bare.reset()

    def step_bare() -> None:
        nonlocal state
        for _ in range(200):
            _, state = bare.step_and_maybe_reset(state.set("action", action))

    collector = _run("trpo", 1024, device, "algo.frames_per_batch=25*envs").make_collector(0)
    layout, prefix = collector.policy.layout, collector.policy.prefix
    batches = iter(collector)

    def idle(step: TensorDictBase) -> TensorDictBase:
        """It reads, records and writes as the run's policy does, but runs no network."""
        for key, array in zip(layout.spaces.keys, layout.observations(step), strict=True):
            step.set(prefix + key, array)
        return layout.write_action(step.set(prefix + CHOICE, action), action)

    collector.policy.forward = idle
    calls: dict[str, Callable[[], Any]] = {
        "the bare environment": step_bare,
        "collection": lambda: [next(batches).batch_size for _ in range(8)],
    }
    report(f"many_envs_collection_{device}", race(calls, rounds=15, repeats=1, few=True), device)


def growth(device: str) -> None:
    """One round of collecting and learning."""

    def one_round(algo: str, count: int) -> Callable[[], Any]:
        run = _run(algo, count, device)
        batches = iter(run.make_collector(0))
        run.learner.frames = 10**6  # past any warm-up
        return lambda: run.learner.learn(next(batches))

    calls = {
        f"{algo}, {count:,} copies": one_round(algo, count)
        for algo in ("wpo", "trpo")
        for count in (256, 2560)
    }
    report(f"many_envs_growth_{device}", race(calls, rounds=5, repeats=1, few=True), device)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measure", choices=["learning", "collection", "growth"])
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    args = parser.parse_args()
    if args.measure == "learning":
        learning(args.device, args.seeds)
    else:
        {"collection": collection, "growth": growth}[args.measure](args.device)
