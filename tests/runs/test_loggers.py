"""W&B's real client, offline, and TensorBoard: what they hold afterwards."""

import pytest
from commands import TINY, resume, run, run_evaluate
from folders import checkpoints, metric, saved
from wandb_files import as_dict, history, read_wandb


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


def test_a_video_goes_to_the_run(tmp_path, monkeypatch):
    imageio = pytest.importorskip("imageio")
    pytest.importorskip("imageio_ffmpeg")
    monkeypatch.setenv("SDL_VIDEODRIVER", "dummy")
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
