"""Print every seed of the suites that are named, from the files in benchmarks/results.

With no name, redraw the picture and the tables of docs/benchmarks.md. A table goes between
`<!-- suite: NAME -->` and `<!-- end -->`.
"""

import json
import re
import sys
from collections import defaultdict
from collections.abc import Iterator
from statistics import geometric_mean, mean, median
from typing import Any

import yaml
from learning import HERE, read_results
from matplotlib.figure import Figure
from scipy import stats
from time_to_return import GOALS, RIVALS

PAGE = HERE.parent / "docs/benchmarks.md"
OWN = "With its own loss"
Row = dict[str, Any]


def arms(suite: str) -> dict[tuple[str, str], list[Row]]:
    """The runs of each environment and arm, in the order of their seeds."""
    groups = defaultdict(list)
    runs = read_results(HERE / "results" / f"{suite}.jsonl")
    for run in sorted(runs, key=lambda run: (run["env"], run["label"], run["seed"])):
        groups[run["env"], run["label"]].append(run)
    return groups


def with_mean(values: list[float], centre: Any = mean) -> str:
    digits = 2 if max(map(abs, values)) < 10 else 0
    each = ", ".join(f"{value:.{digits}f}" for value in values)
    return each if len(values) == 1 else f"**{centre(values):.{digits}f}** ({each})"


def learning_rows(suite: str) -> Iterator[Row]:
    for (env, label), runs in arms(suite).items():
        yield {
            "Task": env,
            "Arm": label,
            "Frames": f"{runs[0]['frames']:,}",
            "Final return": with_mean([run["eval_return"] for run in runs]),
            "Best evaluation": with_mean([max(run["curve"].values()) for run in runs]),
        }


def sac_script_rows(suite: str) -> Iterator[Row]:
    runs = sorted(read_results(HERE / "results" / f"{suite}.jsonl"), key=lambda run: run["seed"])
    for env, arm in sorted({(run["env"], run["arm"]) for run in runs}):
        own = [run for run in runs if (run["env"], run["arm"]) == (env, arm)]
        figures = {"Final return": "return", "CPU-seconds": "seconds"}
        cells = {title: with_mean([run[key] for run in own]) for title, key in figures.items()}
        yield {"Task": env, "Arm": arm} | cells


def score_rows(suite: str) -> Iterator[Row]:
    """Final returns beside published ones, and their mean, or that of their ratios to XQC's."""
    published = yaml.safe_load((HERE / "published.yaml").read_bytes())[suite]
    returns = {name: {env: [x] for env, x in row.items()} for name, row in published.items()}
    for (env, label), runs in arms(suite).items():
        returns.setdefault(f"`{label}`", {})[env] = [run["eval_return"] for run in runs]
    envs, units = next(iter(published.values())), published.get("XQC")
    for name, values in returns.items():
        cells = {
            env.removeprefix("dm_control/"): with_mean(values[env]) if env in values else ""
            for env in envs
        }
        score = mean(mean(x) / (units[env] if units else 1) for env, x in values.items())
        title, text = ("Score", f"{score:.2f}") if units else ("Mean", f"{score:.0f}")
        yield {"": name, **cells, title: text if len(values) == len(envs) else ""}


def area_rows(suite: str) -> Iterator[Row]:
    """The mean of all of a run's evaluations, which rewards learning early, and its interval."""
    rows: dict[str, Row] = defaultdict(dict)
    for (env, label), runs in arms(suite).items():
        areas = [mean(run["curve"].values()) for run in runs]
        margin = stats.t.ppf(0.975, len(areas) - 1) * stats.sem(areas)
        rows[label][env] = f"{mean(areas):.0f} ± {margin:.0f}"
    return ({"": f"`{label}`", **cells} for label, cells in rows.items())


def goal_rows(suite: str) -> Iterator[Row]:
    for (_, label), runs in arms(suite).items():
        figures = {"Success, %": [100 * run["success"] for run in runs]}
        figures["Thousands of frames"] = [run["frames"] / 1000 for run in runs]
        figures["CPU-seconds"] = [run["seconds"] for run in runs]
        yield {"Task": label} | {title: with_mean(x) for title, x in figures.items()}


def rival_rows(suite: str) -> Iterator[Row]:
    """The figures of ``npg`` and of ``ppo`` on each task, and then the ratios of their means."""
    found = arms(suite)
    envs = dict.fromkeys(env for env, _ in found)
    measures = {  # with an evaluation after every 100,000 frames, at the end of a batch
        "Return at 300,000 frames": lambda run: list(run["curve"].values())[2],
        "Return at a million": lambda run: run["eval_return"],
        "CPU-seconds": lambda run: run["cpu_seconds"],  # which a resumed run lacks
    }
    for title, read in measures.items():
        means = []
        for label in ("npg", "ppo"):
            values = {
                env: [x for x in map(read, found[env, label]) if x is not None] for env in envs
            }
            means.append({env: mean(x) for env, x in values.items()})
            cells = {env: with_mean(x) for env, x in values.items()}
            yield {"": f"{title}, `{label}`", **cells, "Geometric mean": ""}
        ratios = {env: means[0][env] / means[1][env] for env in envs}
        ratios["Geometric mean"] = geometric_mean(ratios.values())
        yield {"": "Their ratio"} | {name: f"{x:.2f}" for name, x in ratios.items()}


def time_rows(suite: str) -> Iterator[Row]:
    """Each trainer's seconds, and the quicker rival's median over ours."""
    found, gains = arms(suite), []
    for env, goal in GOALS.items():
        seconds = {label: [run["seconds"] for run in found[env, label]] for label in RIVALS}
        ours, *rivals = (median(x) for x in seconds.values() if x)
        gains.append(min(rivals) / ours)
        cells = {label: with_mean(x, median) if x else "Not run" for label, x in seconds.items()}
        yield {"Task and goal": f"{env}, {goal:,}", **cells, "Times as soon": f"{gains[-1]:.2f}"}
    last = {"Times as soon": f"**{geometric_mean(gains):.2f}**"}
    yield {"Task and goal": "Geometric mean", **dict.fromkeys(RIVALS, ""), **last}


def interface_rows(suite: str) -> Iterator[Row]:
    for case, figures in json.loads((HERE / "results" / f"{suite}.json").read_bytes()).items():
        yield {"Task": case} | {name: f"{figure:g}" for name, figure in figures.items()}


def script_rows(suite: str) -> Iterator[Row]:
    rows: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    for run in read_results(HERE / "results" / f"{suite}.jsonl"):
        column = {"NPGLoss": "With `NPGLoss`", "NPGLoss, kfac": "With K-FAC"}.get(run["loss"], OWN)
        rows[run["script"].upper()][column].append(run["return"])
    for script, columns in rows.items():
        names = (OWN, "With `NPGLoss`", "With K-FAC")
        yield {"Script": script} | {x: with_mean(columns[x]) if columns[x] else "" for x in names}


def table(suite: str) -> str:
    special = {
        "mujoco": score_rows,
        "dm_control": score_rows,
        "sample_efficient": score_rows,
        "discrete": area_rows,
        "paper_samples": area_rows,
        "swapped_scripts": script_rows,
        "sac_script": sac_script_rows,
        "time_to_return": time_rows,
        "goals": goal_rows,
        "on_policy": rival_rows,
        "interfaces": interface_rows,
    }
    rows = list(special.get(suite, learning_rows)(suite))
    if not rows:
        return "Not measured."
    lines = [list(rows[0]), ["---"] * len(rows[0]), *(row.values() for row in rows)]
    return "\n".join("| " + " | ".join(map(str, line)) + " |" for line in lines)


def draw_times() -> None:
    """A line for each seed, since each ends where it reaches the goal."""
    found = arms("time_to_return")
    figure = Figure(figsize=(15, 3.6), layout="constrained")
    for axes, (env, goal) in zip(figure.subplots(1, len(GOALS)), GOALS.items(), strict=True):
        for colour, label in enumerate(RIVALS):
            for run in found[env, label]:
                seconds, _, returns = zip(*run["curve"], strict=True)
                name = label if run["seed"] == 0 else None
                axes.plot(seconds, returns, f"C{colour}", lw=1, label=name, zorder=5 - colour)
        axes.axhline(goal, color="grey", linestyle="--")
        axes.set(title=env, xlabel="CPU-seconds", xlim=(0, None))
    figure.supylabel("evaluation return")
    entries = figure.axes[0].get_legend_handles_labels()
    figure.legend(*entries, loc="outside upper center", ncols=len(RIVALS))
    figure.savefig(PAGE.parent / "images/time_to_return.png", dpi=100)


def redraw_page() -> None:
    text = re.sub(
        r"<!-- suite: (\w+) -->\n.*?<!-- end -->",
        lambda block: f"<!-- suite: {block[1]} -->\n\n{table(block[1])}\n\n<!-- end -->",
        PAGE.read_text(encoding="utf-8"),
        flags=re.DOTALL,
    )
    PAGE.write_text(text, encoding="utf-8")
    draw_times()


if __name__ == "__main__":
    if sys.argv[1:]:
        print("\n\n".join(map(table, sys.argv[1:])))
    else:
        redraw_page()
