"""Timing rivals side by side."""

import json
import platform
import statistics
import time
from collections.abc import Callable
from itertools import accumulate
from pathlib import Path
from typing import Any

import torch


def peak_mebibytes(call: Callable[[], Any]) -> float:
    """The most tensor memory that the call holds at once, beyond what it found."""
    with torch.profiler.profile(profile_memory=True) as profile:
        call()
    events = [e for e in profile.profiler.kineto_results.events() if e.name() == "[memory]"]
    events.sort(key=lambda event: event.start_ns())
    return max(accumulate((event.nbytes() for event in events), initial=0)) / 2**20


def race(
    calls: dict[str, Callable[[], Any]], rounds: int, repeats: int
) -> dict[str, dict[str, float]]:
    """Each call's median time. They take turns, so that a busy spell slows them alike."""

    def seconds(call: Callable[[], Any], count: int) -> float:
        start = time.perf_counter()
        for _ in range(count):
            call()
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        return time.perf_counter() - start

    warm_up = {name: seconds(call, 8) for name, call in calls.items()}
    times: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(rounds):
        for name, call in calls.items():
            times[name].append(1e3 * seconds(call, repeats) / repeats)
    return {
        name: {
            "ms": round(statistics.median(times[name]), 2),
            "peak MiB": round(peak_mebibytes(call), 1),
            "warm-up s": round(warm_up[name], 1),
        }
        for name, call in calls.items()
    }


def report(name: str, results: dict[str, Any], device: str = "cpu") -> None:
    """Print the results, and keep them in benchmarks/results."""
    machine = torch.cuda.get_device_name() if device == "cuda" else platform.machine()
    record = {"machine": machine, "threads": torch.get_num_threads(), "torch": torch.__version__}
    text = json.dumps({**record, **results}, indent=1)
    (Path(__file__).parent / "results" / f"{name}.json").write_text(text + "\n")
    print(text)
