"""Runs that earlier releases wrote, and folders that people have handled."""

import shutil
from pathlib import Path

import filelock
import numpy as np
import pytest
import torch
from commands import TINY, refusal, resume, run, run_evaluate, run_plot
from folders import checkpoints, config, metadata, metric, newest, replay, result, saved

from torchrl_wpo import RunError, WPOLoss, fit, load


def assert_contains(new, old):
    """``new`` has all the values of ``old``. Its dictionaries may have more keys."""
    if isinstance(old, dict):
        for key, value in old.items():
            assert_contains(new[key], value)
    elif isinstance(old, list):
        for pair in zip(new, old, strict=True):
            assert_contains(*pair)
    else:
        assert new == old


STORED = sorted(Path(__file__).parents[1].glob("fixtures/format_*/*"))


@pytest.mark.parametrize("stored", STORED, ids=lambda path: f"{path.parent.name}/{path.name}")
def test_runs_of_every_format_still_open(stored, tmp_path, capsys):
    folder = shutil.copytree(stored, tmp_path / "run")

    def evaluated():
        capsys.readouterr()
        run_evaluate(folder, "trust=true")
        return pytest.approx(float(capsys.readouterr().out.split()[1]), abs=0.02)

    assert result(folder)["eval_return"] == evaluated()
    before = metadata(checkpoints(folder)[newest(folder)])
    inputs = load(folder, trust=True).in_keys
    assert resume(folder, "total_frames=600")["frames"] == 600
    assert load(folder, trust=True).in_keys == inputs
    if "spaces" in before:  # format 1 does not describe them
        now = metadata(checkpoints(folder)[600])["spaces"]
        if isinstance(before["spaces"]["mask"], int):  # it named the mask's one array
            assert now["mask"]["fields"] == [before["spaces"].pop("mask")]
        assert_contains(now, before["spaces"])
    assert result(folder)["eval_return"] == evaluated()


def test_an_older_run_takes_the_newer_keys_that_describe_it(tmp_path):
    folder = shutil.copytree(Path(__file__).parents[1] / "fixtures/format_1/wpo", tmp_path / "run")
    assert resume(folder, "algo.actor_interval=1", "algo.averaging_steps=0")["frames"] == 300
    assert "is 1 in this run" in refusal(resume, folder, "algo.actor_interval=2")


WHOLE = [path for path in STORED if path.name.startswith("whole")]
whole_runs = pytest.mark.parametrize("stored", WHOLE, ids=lambda x: f"{x.parent.name}/{x.name}")


def test_every_format_has_a_whole_run(trained):
    present = metadata(checkpoints(trained)[300])["torchrl_wpo_format"]
    assert {path.parent.name for path in WHOLE} == {f"format_{x + 1}" for x in range(present)}


@whole_runs
def test_a_whole_run_exports_and_keeps_its_log_its_replay_and_its_best(stored, tmp_path):
    folder = shutil.copytree(stored, tmp_path / "run")
    policy = load(folder)
    seen = np.float32([0.6, 0.8, 0.1, 0.2][: 4 if "CartPole" in str(config(folder)) else 3])
    policy.export(tmp_path / "policy.pt2")
    exported = torch.export.load(tmp_path / "policy.pt2").module()
    np.testing.assert_allclose(exported(torch.from_numpy(seen)), policy.predict(seen), atol=1e-6)

    had_best = (folder / "best.torchrl").exists()
    best = load(folder, "best").evaluate().mean() if had_best else -np.inf
    resume(folder, "total_frames=400")
    assert metric(folder, "eval/return")[:-1] == metric(stored, "eval/return")
    assert load(folder, "best").evaluate().mean() >= best - 1e-3
    if config(folder)["algo"]["name"] == "wpo":
        assert len(replay(folder)) == 400
        assert config(folder)["algo"]["search_frames"] == 0


@pytest.mark.parametrize("key", ["resume", "init_from"])
@pytest.mark.parametrize("name", ["1/whole_wpo", "2/whole_own_critic", "6/whole_wpo"])
def test_a_stored_critic_keeps_its_values(name, key, monkeypatch, tmp_path):
    """Its bins lay within 1.25 times the stored scale of the stored centre."""
    folder = shutil.copytree(Path(__file__).parents[1] / f"fixtures/format_{name}", tmp_path / "a")
    old, losses, build = saved(folder)["learner"]["loss"], [], WPOLoss.__init__
    monkeypatch.setattr(
        WPOLoss, "__init__", lambda x, *a, **k: losses.append(x) or build(x, *a, **k)
    )
    if key == "resume":
        resume(folder)
    else:
        critic = [f"algo.critic_normalization={config(folder)['algo']['critic_normalization']}"]
        critic += ["network.critic._target_=torch.nn.Linear"] * ("own" in name)
        run(tmp_path / "b", *TINY, *critic, "total_frames=100", f"init_from={folder}")
    (loss,) = losses
    center, scale = (old.get(f"critic_objective.scaler.{x}", 0) for x in ("center", "scale"))
    values = loss.critic_objective.value(1e4 * torch.eye(51))
    torch.testing.assert_close((values - center) / scale, torch.linspace(-1.25, 1.25, 51))
    for path, weight in loss.state_dict().items():
        if path.startswith("qvalue_network_params") and weight.is_floating_point():
            unchanged = torch.eye(51) if path.endswith("weight") else torch.zeros(())
            assert (weight == old.get(path, unchanged)).all(), path


@pytest.mark.parametrize("name", ["early", "000000000000 copy", "999999999999"])
def test_a_copy_of_an_early_checkpoint_is_not_the_latest(name, trained):
    action = load(trained).predict([1.0, 0.0, 0.0])
    copy = shutil.copy(checkpoints(trained)[0], trained / f"checkpoints/checkpoint-{name}.torchrl")
    assert load(trained).predict([1.0, 0.0, 0.0]) == action
    before = metric(trained, "train/alpha")
    (trained / "result.json").unlink()
    fit(resume=trained, callbacks=lambda _: pytest.fail("It trained again."))
    assert metric(trained, "train/alpha") == before
    assert copy.exists()


def test_a_run_removes_none_of_the_users_copies_and_never_its_own_newest(trained):
    folder = trained / "checkpoints"
    copies = [folder / f"checkpoint-{name}.torchrl" for name in ("20270102", "300", "best")]
    for source, copy in zip(
        [checkpoints(trained)[0]] * 2 + [trained / "best.torchrl"], copies, strict=True
    ):
        shutil.copy(source, copy)
    (folder / "checkpoint-000000000300.torchrl").unlink()  # as if a kill had come before it
    fit(resume=trained, total_frames=400, checkpoint={"keep": 1})
    assert set(folder.iterdir()) == {*copies, folder / "checkpoint-000000000400.torchrl"}


def test_the_files_that_macos_adds_are_passed_over(trained, tmp_path):
    for path in list(trained.rglob("*")):
        path.with_name(f"._{path.name}").write_bytes(b"\x00\x05\x16\x07Mac OS X\xb0\xff\n")
    assert resume(trained, "total_frames=400")["frames"] == 400
    run_plot(trained, "--output", tmp_path / "curves.png")
    assert (tmp_path / "curves.png").exists()


@pytest.mark.parametrize("key", ["resume", "folder"])
def test_a_folder_that_cannot_be_written_is_named(key, trained, tmp_path, monkeypatch):
    def refuse(*arguments, **keywords):  # permissions would not stop root
        raise PermissionError(13, "Permission denied")

    monkeypatch.setattr(filelock.FileLock, "acquire", refuse)
    folder = trained if key == "resume" else tmp_path / "new"
    with pytest.raises(RunError, match=f"{folder} cannot be written .Permission denied"):
        fit(*TINY, **{key: folder})
    assert load(trained).predict([1.0, 0.0, 0.0]).shape == (1,)
