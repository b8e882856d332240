"""Redraw the tables and curves of docs/benchmarks.md from the files in benchmarks/results.

A table goes between `<!-- suites: NAME ... -->` and `<!-- end -->`. Each SUITE_curves.png that
the page or the README shows is drawn.
"""

import re
from collections import defaultdict
from collections.abc import Iterator
from statistics import mean, median
from typing import Any

import yaml
from learning import HERE, read_results
from scipy import stats

from torchrl_wpo.record.curves import save_curves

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
    """Final returns beside published ones. A score is the mean of the ratios to XQC's."""
    published = yaml.safe_load((HERE / "published.yaml").read_bytes())[suite]
    returns = {name: {env: [x] for env, x in row.items()} for name, row in published.items()}
    for (env, label), runs in arms(suite).items():
        returns.setdefault(f"`{label}`", {})[env] = [run["eval_return"] for run in runs]
    best = published["XQC"]
    for name, values in returns.items():
        cells = {
            env.removeprefix("dm_control/"): with_mean(values[env]) if env in values else ""
            for env in best
        }
        score = mean(mean(x) / best[env] for env, x in values.items())
        yield {"": name, **cells, "Score": f"{score:.2f}" if len(values) == len(best) else ""}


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
    """Each arm's final returns where ``npg`` has run, and the geometric mean of its ratios."""
    found = arms(suite)
    envs = [env for env, label in found if label == "npg"]
    for label in (label for env, label in list(found) if env == envs[0]):
        runs = {env: [run["eval_return"] for run in found[env, label]] for env in envs}
        ours = [mean(run["eval_return"] for run in found[env, "npg"]) for env in envs]
        ratio = stats.gmean(ours) / stats.gmean([mean(x) for x in runs.values()])
        cells = {env: with_mean(x) for env, x in runs.items()}
        yield {"": label, **cells, "`npg` over it": f"{ratio:.2f}"}


def time_rows(suite: str) -> Iterator[Row]:
    for (env, label), runs in arms(suite).items():
        yield {
            "Task": env,
            "Trainer": label,
            "CPU-seconds": with_mean([run["seconds"] for run in runs], median),
            "Thousands of frames": with_mean([run["frames"] / 1000 for run in runs], median),
        }


def script_rows(suite: str) -> Iterator[Row]:
    rows: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    for run in read_results(HERE / "results" / f"{suite}.jsonl"):
        column = {"NPGLoss": "With `NPGLoss`", "NPGLoss, kfac": "With K-FAC"}.get(run["loss"], OWN)
        rows[run["script"].upper()][column].append(run["return"])
    for script, columns in rows.items():
        names = (OWN, "With `NPGLoss`", "With K-FAC")
        yield {"Script": script} | {x: with_mean(columns[x]) if columns[x] else "" for x in names}


def table(suites: list[str]) -> str:
    special = {
        "mujoco": score_rows,
        "dm_control": score_rows,
        "discrete": area_rows,
        "paper_samples": area_rows,
        "swapped_scripts": script_rows,
        "sac_script": sac_script_rows,
        "time_to_return": time_rows,
        "goals": goal_rows,
        "on_policy": rival_rows,
    }
    rows = [row for suite in suites for row in special.get(suite, learning_rows)(suite)]
    if not rows:
        return "Not measured."
    lines = [list(rows[0]), ["---"] * len(rows[0]), *(row.values() for row in rows)]
    return "\n".join("| " + " | ".join(map(str, line)) + " |" for line in lines)


def draw(suite: str) -> None:
    panels: dict[str, dict[str, Any]] = defaultdict(dict)
    for (env, label), runs in arms(suite).items():
        panels[env][label] = [{int(x): y for x, y in run["curve"].items()} for run in runs]
    save_curves(PAGE.parent / f"images/{suite}_curves.png", panels, "frames", "evaluation return")


if __name__ == "__main__":
    text = re.sub(
        r"<!-- suites: ([\w ]+) -->\n.*?<!-- end -->",
        lambda block: f"<!-- suites: {block[1]} -->\n\n{table(block[1].split())}\n\n<!-- end -->",
        PAGE.read_text(encoding="utf-8"),
        flags=re.DOTALL,
    )
    PAGE.write_text(text, encoding="utf-8")
    for suite in re.findall(
        r"images/(\w+)_curves\.png", text + (HERE.parent / "README.md").read_text()
    ):
        draw(suite)
