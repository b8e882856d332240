"""W&B's real client, offline, and TensorBoard: what they hold afterwards."""

import numpy as np
import pytest
import wandb
from commands import NUMBERED, TINY, refusal, resume, run, run_evaluate
from folders import checkpoints, metric, saved
from wandb_files import as_dict, history, read_wandb

from torchrl_wpo import fit


def test_wandb_gets_the_config_rows_on_a_frames_axis_and_a_summary(tmp_path):
    done = run(tmp_path, *TINY, "logger=wandb", "logger.name=007", "logger.tags=[a]", "seed=3")
    records = read_wandb(tmp_path)
    assert [(row["frames"], row["eval/return"]) for row in history(records)] == metric(
        tmp_path, "eval/return"
    )
    assert [row["frames"] for row in history(records)] == [100, 200, 300]
    assert any((r.metric.glob_name, r.metric.step_metric) == ("*", "frames") for r in records)
    config = as_dict(item for record in records for item in record.config.update)
    assert (config["seed"], config["algo"]["loss"]["velocity"]) == (3, "identity")
    assert (
        done.items()
        <= as_dict(item for record in records for item in record.summary.update).items()
    )
    assert {record.run.display_name for record in records if record.HasField("run")} == {"007"}


def test_a_resumed_run_keeps_its_id_and_repeats_no_row(tmp_path):
    run(tmp_path, *TINY, "logger=wandb", "checkpoint.interval=200")
    checkpoints(tmp_path)[300].unlink()
    resume(tmp_path, "total_frames=500")
    records = read_wandb(tmp_path)
    assert [row["frames"] for row in history(records)] == [100, 200, 300, 400, 500]
    assert {r.run.run_id for r in records if r.HasField("run")} == {
        saved(tmp_path)["progress"]["run_id"]
    }


@pytest.fixture
def imageio(monkeypatch):
    pytest.importorskip("imageio_ffmpeg")
    monkeypatch.setenv("SDL_VIDEODRIVER", "dummy")
    return pytest.importorskip("imageio")


def test_wandb_gets_the_diagnostics_each_evaluations_video_and_a_callbacks_media(imageio, tmp_path):
    def draw(report):
        actions = report.policy.predict(np.eye(3))
        report.metrics["probe/actions"] = wandb.Histogram(actions, num_bins=2)

    options = [*TINY, "eval.interval=200", "eval.video=true", "logger=wandb"]
    fit(*options, callbacks=draw, folder=tmp_path)
    rows = history(read_wandb(tmp_path))
    trained = ["q", "td_error", "actor_grad_norm", "critic_grad_norm", "saturation"]
    for name in ["eval/value_error", "train/targets_outside", *(f"train/{x}" for x in trained)]:
        assert [(x["frames"], x[name]) for x in rows if name in x] == metric(tmp_path, name) != []
    assert [sum(row["probe/actions/values"]) for row in rows] == [3, 3, 3]
    sent = {row["frames"]: row["eval/video/path"] for row in rows if "eval/video/path" in row}
    assert list(sent) == [200, 300]
    for frames, name in sent.items():
        (path,) = tmp_path.glob(f"wandb/offline-run-*/files/{name}")
        assert path.read_bytes() == (tmp_path / f"videos/{frames}.mp4").read_bytes()
        assert len(imageio.mimread(path)) == 10


def test_filming_changes_nothing_that_is_learned_and_tensorboard_shows_it(imageio, tmp_path):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    options = [*TINY, "eval.interval=200", "eval.max_steps=3"]
    filmed = run(tmp_path / "a", *options, "eval.video=true", "logger=tensorboard")
    assert filmed["eval_return"] == run(tmp_path / "b", *options)["eval_return"]
    shown = events.EventAccumulator(str(tmp_path / "a/tensorboard")).Reload().Images("eval/video")
    assert [x.step for x in shown] == [200, 300]
    assert len(imageio.mimread(shown[0].encoded_image_string, "gif")) == 3


def test_a_task_that_cannot_be_filmed_is_refused_before_it_trains(imageio, tmp_path):
    assert "render" in refusal(run, tmp_path / "run", *TINY, NUMBERED, "eval.video=true")
    assert not (tmp_path / "run").exists()


def test_a_video_goes_to_the_run(imageio, tmp_path):
    run(tmp_path, *TINY, "logger=wandb")
    run_evaluate(tmp_path, "video=true")
    frames = imageio.mimread(tmp_path / "video.mp4")
    assert len(frames) == 10
    assert (frames[0] != frames[-1]).any()
    assert any(key.startswith("eval/video") for key in history(read_wandb(tmp_path))[-1])


def test_tensorboard(tmp_path):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    run(tmp_path, *TINY, "logger=tensorboard")
    rows = events.EventAccumulator(str(tmp_path / "tensorboard")).Reload().Scalars("eval/return")
    assert {row.step: row.value for row in rows} == pytest.approx(
        dict(metric(tmp_path, "eval/return"))
    )
