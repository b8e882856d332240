"""Plot runs together: a panel for each environment, and a curve for each config over its seeds."""

import argparse
import sys
from pathlib import Path

import pandas as pd

from torchrl_wpo._errors import RunError
from torchrl_wpo._files import write_whole
from torchrl_wpo.record.aggregates import Aggregates
from torchrl_wpo.record.curves import arms_of, final_scores, interquartile_mean, save_curves
from torchrl_wpo.runs.comparison import group_runs, unit_of


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("runs", nargs="+", type=Path, help="folders of runs, or folders above them")
    add("--metric", default="eval/return", help="default: %(default)s")
    add("--output", type=Path, default="curves.png", help="default: %(default)s")
    add("--against", choices=("frames", "seconds"), default="frames", help="default: %(default)s")
    add("--table", type=Path, help="also write the table, to a .csv or a .tex file")
    add("--label", nargs=2, action="append", default=[], metavar=("ARM", "LABEL"))
    add("--range", nargs=3, action="append", default=[], metavar=("TASK", "LOW", "HIGH"))
    return parser.parse_args()


def _plot(args: argparse.Namespace) -> None:
    if args.table and args.table.suffix not in (".csv", ".tex"):
        raise RunError(f"{args.table} must end in .csv or .tex.")
    panels = group_runs(args.runs, args.metric, args.against, dict(args.label))
    ranges = {task: (float(low), float(high)) for task, low, high in args.range}
    if unknown := ranges.keys() - panels.keys():
        raise RunError(f"No task is called {min(unknown)}: there are {', '.join(panels)}.")
    if empty := [task for task, (low, high) in ranges.items() if low == high]:
        raise RunError(f"The range of {empty[0]} must have two different ends.")
    unit, pictures = unit_of if args.against == "frames" else args.against, [args.output]
    args.output.parent.mkdir(parents=True, exist_ok=True)
    save_curves(args.output, panels, unit, args.metric, interquartile_mean)
    rows = final_scores(panels)
    tasks = {task: groups for task, groups in panels.items() if unit_of(task) == "frames"}
    if len(tasks) > 1 and (found := Aggregates(tasks, ranges)).scores:
        pictures.append(args.output.with_stem(f"{args.output.stem}_across_tasks"))
        found.save(pictures[-1], args.against, arms_of(panels))
        rows += [("normalised, in all", arm, "", "", *x) for arm, x in found.scores.items()]
        rows += [
            ("probability of improvement", f"{one} over {other}", "", "", *x)
            for (one, other), x in found.chances.items()
        ]
    for arm in (x for x in arms_of(tasks) if not all(x in groups for groups in tasks.values())):
        print(f"{arm} has not run every task, so it is not compared across them.", file=sys.stderr)
    names = ["environment", "arm", "runs", args.against, f"final {args.metric}"]
    if args.table:
        table = pd.DataFrame(rows, columns=[*names, "95% low", "95% high"])
        if args.table.suffix == ".csv":
            write_whole(args.table, table.to_csv(index=False))
        else:
            latex = table.to_latex(index=False, escape=True, float_format="%.4g", na_rep="")
            write_whole(args.table, latex)
    lines = [[*names, "95% interval"]]
    for *words, value, low, high in rows:
        interval = "none, from one run" if pd.isna(low) else f"{low:.5g} to {high:.5g}"
        lines.append([*map(str, words), f"{value:.5g}", interval])
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    print(*("  ".join(map(str.ljust, x, widths)).rstrip() for x in lines), *pictures, sep="\n")


def main() -> None:
    try:
        _plot(_arguments())
    except (RunError, OSError, ValueError) as error:
        sys.exit(f"Error: {error}")


if __name__ == "__main__":
    main()
