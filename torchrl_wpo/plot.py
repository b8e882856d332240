"""Plot runs together: a panel for each environment, and a curve for each config over its seeds."""

import argparse
import sys
from pathlib import Path

from torchrl_wpo._errors import RunError
from torchrl_wpo.record.curves import final_scores, interquartile_mean, save_curves
from torchrl_wpo.runs.comparison import group_runs, unit_of


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", nargs="+", type=Path, help="folders of runs, or folders above them")
    parser.add_argument("--metric", default="eval/return", help="default: %(default)s")
    parser.add_argument("--output", type=Path, default="curves.png", help="default: %(default)s")
    args = parser.parse_args()
    try:
        if absent := [path for path in args.runs if not path.is_dir()]:
            raise RunError(f"{absent[0]} is not a folder.")
        panels = group_runs(args.runs, args.metric)
        if not panels:
            raise RunError(f"No run there has logged {args.metric}: see a run's metrics/scalars.")
        save_curves(args.output, panels, unit_of, args.metric, interquartile_mean)
    except (RunError, OSError, ValueError) as error:
        sys.exit(f"Error: {error}")
    print(final_scores(panels, args.metric))
    print(args.output)


if __name__ == "__main__":
    main()
