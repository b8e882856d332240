"""The evaluate and plot commands."""

import io
import pathlib
import subprocess
import sys
import zipfile

import numpy as np
import pytest
import torch
import yaml
from commands import CLOCK, TINY, TINY_ON_POLICY, refusal, reopened, run, run_evaluate, run_plot
from matplotlib.figure import Figure

from torchrl_wpo.plot import group_runs
from torchrl_wpo.record.checkpoints import Checkpoints
from torchrl_wpo.record.curves import interquartile_mean, save_curves
from torchrl_wpo.runs.comparison import unit_of


def test_evaluate_repeats_the_runs_own_figure(tmp_path, capsys):
    done = run(tmp_path, *TINY)
    run_evaluate(tmp_path)
    assert (
        f"return {done['eval_return']:.2f} ± {done['eval_return_std']:.2f}"
        in capsys.readouterr().out
    )
    run_evaluate(tmp_path, "episodes=13")
    assert "13 episodes" in capsys.readouterr().out
    assert "no checkpoint" in refusal(run_evaluate, tmp_path / "metrics")


@pytest.mark.parametrize(
    "overrides",
    [
        [*TINY, CLOCK, "policy=cholesky"],
        [*TINY, "policy=mixture"],
        [*TINY, "policy=beta"],
        [*TINY, "env.factory=toy_envs.Point"],
        ["algo=trpo", *TINY_ON_POLICY, "policy=cholesky"],
        ["algo=ppo", *TINY_ON_POLICY],
        ["algo=trpo", *TINY_ON_POLICY, "env.name=CartPole-v1"],
        ["algo=q_npg", *TINY_ON_POLICY],
    ],
)
def test_the_exported_policy_acts_as_the_trained_one(overrides, tmp_path):
    run(tmp_path, *overrides)
    run_evaluate(tmp_path, "export=true", "trust=true")
    trained, exported = reopened(tmp_path), torch.export.load(tmp_path / "policy.pt2").module()
    for count in (1, 5):
        sample = trained.eval_env.observation_spec_unbatched.rand([count])
        observations = [sample[key] for key in trained.agent.observations.keys]
        torch.testing.assert_close(exported(*observations), trained.evaluated(*observations))


def test_the_export_runs_with_torch_alone(tmp_path):
    run(tmp_path, *TINY)
    run_evaluate(tmp_path, f"export={tmp_path / 'out/mine.pt2'}")
    code = (
        "import sys; sys.modules.update(torchrl=None, tensordict=None, torchrl_wpo=None);"
        "import torch;"
        "print(torch.export.load('out/mine.pt2').module()(torch.ones(1, 3)).item())"
    )
    printed = subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, text=True)
    assert float(printed) == pytest.approx(
        reopened(tmp_path).evaluated(torch.ones(1, 3)).item(), abs=1e-6
    )


class Touch:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return pathlib.Path.touch, (self.path,)


def test_a_strangers_pickle_is_not_run(tmp_path):
    run(tmp_path, *TINY)
    path, payload = Checkpoints(tmp_path).paths()[0], io.BytesIO()
    torch.save(Touch(tmp_path / "touched"), payload)
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    with zipfile.ZipFile(path, "w") as archive:
        for name, data in members.items():
            archive.writestr(name, payload.getvalue() if "agent" in name else data)
    assert "cannot be loaded" in refusal(run_evaluate, tmp_path)
    assert not (tmp_path / "touched").exists()


@pytest.mark.parametrize(
    ("section", "values", "message"),
    [
        ("env", {"factory": "planted.make"}, "trust=true"),
        ("env", {"name": "planted:Pendulum-v1"}, "trust=true"),
        (
            "policy",
            {
                "name": "custom",
                "head": "planted.head",
                "distribution": "planted.D",
                "parameters": ["x"],
            },
            "trust=true",
        ),
        ("env", {"_target_": "planted.make"}, "not a config key"),
        ("env", {"kwargs": {"extra": {"_target_": "planted.make"}}}, "extra"),
    ],
)
def test_a_strangers_config_imports_nothing(section, values, message, tmp_path, monkeypatch):
    run(tmp_path, *TINY)
    (tmp_path / "planted.py").touch()
    monkeypatch.syspath_prepend(tmp_path)
    cfg = yaml.safe_load((tmp_path / "config.yaml").read_text())
    cfg[section].update(values)
    (tmp_path / "config.yaml").write_text(yaml.safe_dump(cfg))
    assert message in refusal(run_evaluate, tmp_path)
    assert "planted" not in sys.modules


def test_plot_groups_seeds_and_tells_configs_apart(tmp_path):
    for index, override in enumerate(["seed=0", "seed=1", "policy=cholesky", "algo=sac"]):
        run(tmp_path / "runs" / str(index), *TINY, override)
    groups = group_runs([tmp_path / "runs"], "eval/return")["Pendulum-v1"]
    counts = {label: len(curves) for label, curves in groups.items()}
    assert counts == {"wpo policy=auto": 2, "wpo policy=cholesky": 1, "sac": 1}
    run_plot(tmp_path / "runs", "--output", tmp_path / "all.png")
    assert (tmp_path / "all.png").read_bytes().startswith(b"\x89PNG")
    assert "eval/retrun" in refusal(run_plot, tmp_path, "--metric", "eval/retrun")


def test_plot_keeps_iterations_and_frames_apart(tmp_path):
    lake = ["algo=q_npg", "env.name=FrozenLake-v1", *TINY_ON_POLICY]
    run(tmp_path / "sampled", *lake)
    run(tmp_path / "exact", *lake, "algo.exact=true", "total_frames=3")
    panels = group_runs([tmp_path], "eval/optimality_gap")
    units = {unit_of(title): max(groups["q_npg"][0]) for title, groups in panels.items()}
    assert units == {"frames": 300, "iterations": 3}


def test_the_interquartile_mean_ignores_a_freak_seed():
    values = np.array([[1.0, 2, 3, 4, 5, 6, 7, 1e6], [2.0] * 8]).T
    line, low, high = interquartile_mean(values)
    assert line.tolist() == [4.5, 2]
    assert 1 < low[0] < 4.5 < high[0]
    assert low[1] == high[1] == 2


def test_a_dozen_arms_look_different_and_their_legend_hides_nothing(tmp_path, monkeypatch):
    arms = {f"wpo {'algo.loss.velocity=radial ' * 4}{arm}": [{0: 0, 9: arm}] for arm in range(12)}
    figures = []
    monkeypatch.setattr(Figure, "savefig", lambda figure, *_, **__: figures.append(figure))
    save_curves(tmp_path / "a.png", dict.fromkeys("abcd", arms), "frames", "y", interquartile_mean)
    figures[0].draw_without_rendering()
    panels = figures[0].axes
    assert len({(line.get_color(), line.get_linestyle()) for line in panels[0].lines}) == 12
    for axes in panels:
        box = axes.get_legend().get_window_extent()
        assert not any(box.overlaps(other.get_window_extent()) for other in panels)
        assert all(figures[0].bbox.contains(*corner) for corner in box.corners())
        assert axes.get_window_extent().height > 2.5 * figures[0].dpi
