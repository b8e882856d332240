"""Timing rivals side by side."""

import json
import os
import platform
import statistics
import time
from collections.abc import Callable
from itertools import accumulate
from pathlib import Path
from typing import Any

import torch

from torchrl_wpo.trainers.update import bfloat16_pays

_PRODUCTS = ("aten::mm", "aten::bmm", "aten::addmm", "aten::baddbmm")


def profile(call: Callable[[], Any], calls: int) -> dict[str, float]:
    """The most tensor memory that a call adds, and the host's time in matrix products."""
    with torch.profiler.profile(profile_memory=True) as memory:
        call()
    events = [e for e in memory.profiler.kineto_results.events() if e.name() == "[memory]"]
    events.sort(key=lambda event: event.start_ns())
    peak = max(accumulate((event.nbytes() for event in events), initial=0))
    with torch.profiler.profile() as times:
        for _ in range(calls):
            call()
    products = sum(e.self_cpu_time_total for e in times.key_averages() if e.key in _PRODUCTS)
    return {"ms in products": round(products / 1e3 / calls, 2), "peak MiB": round(peak / 2**20, 1)}


def race(
    calls: dict[str, Callable[[], Any]], rounds: int, repeats: int, few: bool = False
) -> dict[str, dict[str, float]]:
    """Each call's median time. They take turns, so that a busy spell slows them alike.

    With ``few``, for calls that are slow, one call warms up and one is profiled.
    """

    def seconds(call: Callable[[], Any], count: int) -> float:
        start = time.perf_counter()
        for _ in range(count):
            call()
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        return time.perf_counter() - start

    warm_up = {name: seconds(call, 1 if few else 8) for name, call in calls.items()}
    times: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(rounds):
        for name, call in calls.items():
            times[name].append(1e3 * seconds(call, repeats) / repeats)
    return {
        name: {
            "ms": round(statistics.median(times[name]), 2),
            **profile(call, 1 if few else 10),
            "warm-up s": round(warm_up[name], 1),
        }
        for name, call in calls.items()
    }


def machine_kind(device: str) -> str:
    """Ends the name of a result that depends on bfloat16, so that both kinds of CPU keep theirs."""
    return "cpu_float32" if device == "cpu" and not bfloat16_pays(torch.device("cpu")) else device


def report(name: str, results: dict[str, Any], device: str = "cpu") -> None:
    """Print the results, and keep them in benchmarks/results or in $BENCHMARK_RESULTS."""
    machine = torch.cuda.get_device_name() if device == "cuda" else platform.machine()
    record = {"machine": machine, "threads": torch.get_num_threads(), "torch": torch.__version__}
    text = json.dumps({**record, **results}, indent=1)
    folder = Path(os.environ.get("BENCHMARK_RESULTS", Path(__file__).parent / "results"))
    (folder / f"{name}.json").write_text(text + "\n")
    print(text)
