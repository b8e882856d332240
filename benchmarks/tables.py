"""Redraw the tables and curves of docs/benchmarks.md from the files in benchmarks/results.

A table goes between `<!-- FILE -->` and `<!-- end -->`. Each linked SUITE_curves.png is drawn.
"""

import json
import re
from collections import defaultdict
from collections.abc import Iterator
from statistics import mean
from typing import Any

import yaml
from learning import HERE, read_results

from torchrl_wpo.record.curves import save_curves

PAGE = HERE.parent / "docs/benchmarks.md"
Row = dict[str, Any]


def arms(suite: str) -> dict[tuple[str, str], list[Row]]:
    """The runs of each environment and arm, in the order of their seeds."""
    groups = defaultdict(list)
    runs = read_results(HERE / "results" / f"{suite}.jsonl")
    for run in sorted(runs, key=lambda run: (run["env"], run["label"], run["seed"])):
        groups[run["env"], run["label"]].append(run)
    return groups


def with_mean(values: list[float], digits: int = 0) -> str:
    each = ", ".join(f"{value:.{digits}f}" for value in values)
    return each if len(values) == 1 else f"**{mean(values):.{digits}f}** ({each})"


def learning_rows(suite: str) -> Iterator[Row]:
    for (env, label), runs in arms(suite).items():
        row = {"Task": env, "Arm": label}
        if "optimality_gap" in runs[0]:
            row["Optimality gap"] = ", ".join(f"{run['optimality_gap']:.2g}" for run in runs)
        else:
            row["Final return"] = with_mean([run["eval_return"] for run in runs])
            row["Best evaluation"] = with_mean([max(run["curve"].values()) for run in runs])
        seconds = [run["command_seconds"] or run["seconds"] for run in runs]
        yield {**row, "Seconds": f"{min(seconds):.0f}" + f"–{max(seconds):.0f}" * (len(runs) > 1)}


def score_rows(suite: str) -> Iterator[Row]:
    """Final returns beside published ones. A score is the mean of the ratios to XQC's."""
    published = yaml.safe_load((HERE / "published.yaml").read_bytes())
    returns = {name: {env: [x] for env, x in row.items()} for name, row in published.items()}
    for (env, label), runs in arms(suite).items():
        returns.setdefault(f"`{label}`", {})[env] = [run["eval_return"] for run in runs]
    best = published["XQC"]
    for name, values in returns.items():
        cells = {env: with_mean(values[env]) if env in values else "" for env in best}
        ratios = ([x / best[env] for x in values.get(env, ())] for env in best)
        scores = [mean(seed) for seed in zip(*ratios, strict=False)]  # of the finished seeds
        yield {"": name, **cells, "Score": with_mean(scores, 2) if scores else ""}


def ablation_rows(suite: str) -> Iterator[Row]:
    """Each arm, after the mujoco suite's arms as they stood at the same frame."""
    changed = arms(suite)
    ((env, frames),) = {(run["env"], run["frames"]) for runs in changed.values() for run in runs}
    for (task, label), runs in (arms("mujoco") | changed).items():
        if task == env:
            curves = [[y for x, y in run["curve"].items() if int(x) <= frames] for run in runs]
            yield {
                env: f"`{label}`",
                f"Return at {frames:,}": with_mean([curve[-1] for curve in curves]),
                "Mean of the evaluations so far": with_mean([mean(curve) for curve in curves]),
            }


def agent_rows(suite: str) -> Iterator[Row]:
    """Each loss's gain over the untrained policy, and its share of the stock loss's gain."""
    runs = sorted(read_results(HERE / "results" / f"{suite}.jsonl"), key=lambda run: run["seed"])
    for pair in (("SACLoss", "WPOLoss"), ("ClipPPOLoss", "NPGLoss")):
        gains = []
        for label in pair:
            own = [run for run in runs if run["label"] == label]
            curves = [list(run["curve"].values()) for run in own]
            gains.append(mean(curve[-1] - curve[0] for curve in curves))
            yield {
                "Loss": f"`{label}`",
                "Frames": f"{int(list(own[0]['curve'])[-1]):,}",
                "Untrained": with_mean([curve[0] for curve in curves], 2),
                "Final return": with_mean([curve[-1] for curve in curves], 2),
                "Share of the stock loss's gain": f"{gains[-1] / gains[0]:.0%}",
                "CPU seconds": round(mean(run["seconds"] for run in own)),
            }


def plain_rows(suite: str) -> Iterator[Row]:
    """For runs that keep only their final return."""
    groups = defaultdict(list)
    for run in read_results(HERE / "results" / f"{suite}.jsonl"):
        groups[run["label"]].append(run)
    for label, runs in groups.items():
        returns = [run["return"] for run in runs]
        yield {
            "Arm": label,
            "Final return": with_mean(returns, 4 if max(map(abs, returns)) < 1 else 0),
            "Seconds": round(mean(run["seconds"] for run in runs)),
        }


def measured_rows(values: dict[str, Any], names: tuple[str, ...] = ()) -> Iterator[Row]:
    """A row for each innermost mapping, named by the keys that lead to it."""
    inner = {name: value for name, value in values.items() if isinstance(value, dict)}
    if not inner:
        yield {"": ": ".join(names), **values}
    for name, value in inner.items():
        yield from measured_rows(value, (*names, name))


def table(name: str) -> str:
    path = HERE / "results" / name
    if not path.exists():
        return "Not measured."
    if path.suffix == ".jsonl":
        special = {"mujoco": score_rows, "ablation": ablation_rows, "agents": agent_rows}
        special |= {"cues": plain_rows, "many": plain_rows}
        rows = list(special.get(path.stem.split("_")[0], learning_rows)(path.stem))
    else:
        rows = list(measured_rows(json.loads(path.read_text())))
    lines = [list(rows[0]), ["---"] * len(rows[0]), *(row.values() for row in rows)]
    return "\n".join("| " + " | ".join(map(str, line)) + " |" for line in lines)


def draw(suite: str) -> None:
    panels: dict[str, dict[str, Any]] = defaultdict(dict)
    for (env, label), runs in arms(suite).items():
        panels[env][label] = [{int(x): y for x, y in run["curve"].items()} for run in runs]
    save_curves(PAGE.parent / f"images/{suite}_curves.png", panels, "frames", "evaluation return")


if __name__ == "__main__":
    text = re.sub(
        r"<!-- (\w+\.jsonl?) -->\n.*?<!-- end -->",
        lambda block: f"<!-- {block[1]} -->\n{table(block[1])}\n<!-- end -->",
        PAGE.read_text(encoding="utf-8"),
        flags=re.DOTALL,
    )
    PAGE.write_text(text, encoding="utf-8")
    for suite in re.findall(r"images/(\w+)_curves\.png", text):
        draw(suite)
