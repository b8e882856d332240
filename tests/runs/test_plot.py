"""The plot command."""

import re
from unittest import mock

import numpy as np
import pandas as pd
import pytest
import yaml
from commands import TINY, TINY_ON_POLICY, refusal, run, run_plot
from folders import config, metric, result
from matplotlib.figure import Figure
from scipy import stats

from torchrl_wpo import RunError, fit, load_runs


@pytest.fixture
def figures(before_each_call):
    """Each figure that is saved."""
    found = []
    before_each_call(Figure, "savefig", lambda figure, path: found.append(figure))
    return found


def write_run(folder, values, returns):
    """As much of a run as the command reads."""
    (folder / "metrics/scalars/eval").mkdir(parents=True)
    rows = "".join(f"{frames},{value}\n" for frames, value in returns.items())
    (folder / "metrics/scalars/eval/return.csv").write_text(rows)
    (folder / "config.yaml").write_text(yaml.safe_dump(values))


def test_plot_groups_seeds_and_tells_configs_apart(figures, tmp_path):
    for index, override in enumerate(["seed=0", "seed=1", "policy=cholesky", "algo=sac"]):
        fit(*TINY, override, total_frames=100, folder=tmp_path / "runs" / str(index))
    run_plot(tmp_path / "runs", "--output", tmp_path / "all.png")
    (panel,) = figures[-1].axes
    assert panel.get_title() == "Pendulum-v1"
    labels = {line.get_label() for line in panel.lines}
    assert labels == {"wpo policy=auto (2 runs)", "wpo policy=cholesky", "sac"}
    assert (tmp_path / "all.png").read_bytes().startswith(b"\x89PNG")
    assert "eval/retrun" in refusal(run_plot, tmp_path, "--metric", "eval/retrun")


def test_plot_keeps_iterations_and_frames_apart(figures, tmp_path):
    lake = ["algo=q_npg", "env.name=FrozenLake-v1", *TINY_ON_POLICY]
    run(tmp_path / "sampled", *lake)
    run(tmp_path / "exact", *lake, "algo.exact=true", "total_frames=3")
    run_plot(tmp_path, "--metric", "eval/optimality_gap", "--output", tmp_path / "gaps.png")
    ends = {panel.get_xlabel(): max(panel.lines[0].get_xdata()) for panel in figures[-1].axes}
    assert ends == {"frames": 300, "iterations": 3}


def test_the_interquartile_mean_ignores_a_freak_seed(finished_run, figures, tmp_path):
    for seed, first in enumerate([1, 2, 3, 4, 5, 6, 7, 1e6]):
        write_run(tmp_path / str(seed), config(finished_run) | {"seed": seed}, {1: first, 2: 2})
    run_plot(tmp_path, "--output", tmp_path / "seeds.png")
    (panel,) = figures[-1].axes
    assert list(panel.lines[0].get_ydata()) == [4.5, 2]
    frames, edges = panel.collections[0].get_paths()[0].vertices.T
    assert 1 < edges[frames == 1].min() < 4.5 < edges[frames == 1].max()
    assert set(edges[frames == 2]) == {2}


def test_a_table_gives_each_arms_final_score_and_its_interval(finished_run, tmp_path, capsys):
    for name, scores in {"slow": [1, 2, 6], "quick": [7]}.items():
        for seed, score in enumerate(scores):
            values = config(finished_run) | {"seed": seed, "experiment": name}
            write_run(tmp_path / f"{name}{seed}", values, {1: 50, 2 + seed: score})
    run_plot(tmp_path, "--output", tmp_path / "arms.png")
    _, quick, slow, _ = (re.split(r"  +", x) for x in capsys.readouterr().out.splitlines())
    assert quick == ["Pendulum-v1", "quick wpo", "1", "2", "7", "none, from one run"]
    assert slow == ["Pendulum-v1", "slow wpo", "3", "2 to 4", "3", "1 to 6"]


def test_a_run_without_the_metric_is_named(finished_run, tmp_path):
    for name, curve in {"judged": {1: 5}, "unjudged": {}}.items():
        write_run(tmp_path / name, config(finished_run), curve)
    with mock.patch("logging.Logger.warning") as warning:
        run_plot(tmp_path, "--output", tmp_path / "one.png")
    warning.assert_called_once_with(
        f"{tmp_path / 'unjudged'} has not logged eval/return, so it is left out."
    )


def test_a_dozen_arms_look_different_and_their_legend_hides_nothing(
    finished_run, figures, tmp_path
):
    values = config(finished_run)
    for task in "abcd":
        for arm in range(12):
            values["env"]["name"] = task
            for key in ("velocity_exponent", "kl_mean_weight", "kl_scale_weight", "damping"):
                values["algo"]["loss"][key] = (arm + 1) / 16
            write_run(tmp_path / task / str(arm), values, {0: 0, 9: arm})
    run_plot(tmp_path, "--output", tmp_path / "arms.png")
    figure = figures[0]
    figure.draw_without_rendering()
    panels = figure.axes
    assert len(panels) == 4
    assert len({(line.get_color(), line.get_linestyle()) for line in panels[0].lines}) == 12
    for axes in panels:
        box = axes.get_legend().get_window_extent()
        assert not any(box.overlaps(other.get_window_extent()) for other in panels)
        assert all(figure.bbox.contains(*corner) for corner in box.corners())
        assert axes.get_window_extent().height > 2.5 * figure.dpi


def test_an_experiment_named_for_its_algorithm_is_named_once(finished_run, figures, tmp_path):
    write_run(tmp_path / "run", config(finished_run) | {"experiment": "wpo"}, {1: 5})
    run_plot(tmp_path, "--output", tmp_path / "one.png")
    assert figures[-1].axes[0].lines[0].get_label() == "wpo"


def test_load_runs_gives_every_value_with_its_run_and_its_settings(tmp_path):
    for name, overrides in {"a": ["seed=1"], "b": ["seed=2", "algo.lr=0.01"]}.items():
        fit(*TINY, *overrides, folder=tmp_path / "sweep" / name)
    table = load_runs(tmp_path / "sweep", str(tmp_path / "sweep/a"))
    names = ["run", "task", "arm", "seed", "frames", "seconds", "metric", "value", "algo.lr"]
    assert list(table.columns) == names
    folder = tmp_path / "sweep/b"
    own = table[table.run == str(folder)]
    shared = own[["task", "arm", "seed", "algo.lr"]].drop_duplicates().to_numpy().tolist()
    assert shared == [["Pendulum-v1", "wpo algo.lr=0.01", 2, 0.01]]
    assert len(own) * 2 == len(table)
    for name, rows in own.groupby("metric"):
        assert list(zip(rows.frames, rows.value, strict=True)) == metric(folder, name)
    assert own.sort_values("frames").seconds.is_monotonic_increasing
    assert 0 < own.seconds.max() <= result(folder)["seconds"]
    with pytest.raises(RunError, match="no run"):
        load_runs(folder / "checkpoints")


@pytest.fixture
def scores(finished_run, tmp_path):
    """The last returns of two arms, each ``[tasks, seeds]``. The tasks' units differ a lot."""
    rng, values = np.random.default_rng(0), config(finished_run)
    found = {"a_1": rng.uniform(0.3, 1, (3, 6)).round(1), "b": rng.uniform(0, 0.8, (3, 6)).round(1)}
    for arm, shares in found.items():
        for (task, seed), share in np.ndenumerate(shares):
            values |= {"experiment": arm, "seed": seed, "env": values["env"] | {"name": f"T{task}"}}
            write_run(tmp_path / f"{arm}{task}{seed}", values, {0: -5, 9: share * 100**task - 5})
    return found


def test_the_statistics_across_tasks_are_those_of_agarwal_et_al(scores, figures, tmp_path):
    ranges = [x for task in range(3) for x in ("--range", f"T{task}", -5, 100**task - 5)]
    files = [f"--output={tmp_path}/all.png", f"--table={tmp_path}/all.csv"]
    run_plot(tmp_path, *ranges, *files, "--label", "a_1 wpo", "Ours, α=1")
    table = pd.read_csv(tmp_path / "all.csv", index_col=["environment", "arm"]).iloc[:, -3:]

    def middle(*tasks, axis=-1):
        return stats.trim_mean(np.concatenate(tasks, -1), 0.25, axis)

    for label, arm in {"Ours, α=1": scores["a_1"], "b wpo": scores["b"]}.items():
        interval = stats.bootstrap(tuple(arm), middle, method="percentile", rng=1)
        value, *ends = table.loc["normalised, in all", label]
        assert value == pytest.approx(np.sort(arm, None)[4:-4].mean())
        assert ends == pytest.approx(interval.confidence_interval, abs=0.015)
    chance = stats.mannwhitneyu(scores["a_1"], scores["b"], axis=1).statistic.mean() / 36
    found, low, high = table.loc["probability of improvement", "Ours, α=1 over b wpo"]
    assert low < found == pytest.approx(chance)
    assert found < high
    levels, shares = figures[-1].axes[1].lines[1].get_data()
    assert shares[1:] == pytest.approx([(scores["b"] > level).mean() for level in levels[1:]])
    assert (tmp_path / "all_across_tasks.png").read_bytes().startswith(b"\x89PNG")


def test_a_table_in_latex_and_what_plot_refuses(scores, tmp_path):
    for arguments, cause in [
        (["--label", "c", "d"], "'c'"),
        (["--range", "T9", 0, 1], "T9"),
        (["--range", "T0", 1, 1], "T0"),
        (["--table=a.txt"], ".csv or .tex"),
        (["--against=seconds"], "time/frames_per_second"),
    ]:
        assert cause in refusal(run_plot, tmp_path, f"--output={tmp_path}/all.pdf", *arguments)
    assert not (tmp_path / "all.pdf").exists()
    run_plot(tmp_path, f"--output={tmp_path}/all.pdf", f"--table={tmp_path}/all.tex")
    assert r"T0 & a\_1 wpo & 6 & 9 &" in (tmp_path / "all.tex").read_text()


def test_a_setting_that_follows_the_task_does_not_split_an_arm(finished_run, tmp_path, capsys):
    values = config(finished_run)
    for task, rows in [("a", 8), ("a", 16), ("b", 8), ("b", 16), ("b", 32)]:
        values["env"]["name"] = task
        values["algo"] |= {"batch_size": rows, "lr": ord(task) / rows}
        write_run(tmp_path / f"{task}{rows}", values, {0: 0, 9: rows, 10: np.nan})
    run_plot(tmp_path, "--output", tmp_path / "new/arms.png")
    printed = capsys.readouterr()
    assert "wpo algo.batch_size=16 over wpo algo.batch_size=8" in printed.out
    assert "nan" not in printed.out
    assert "wpo algo.batch_size=32 has not run every task" in printed.err
