"""A refused command changes nothing in a run's folder, and a failed write spoils no file."""

import errno
import itertools
import json
import os
import resource
import shutil
import signal
import sys
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
import yaml
from commands import TINY, TINY_TRPO, refusal, resume, run, run_evaluate
from folders import checkpoints, config, members, metric, newest
from torch import nn
from toy_envs import Clock

from torchrl_wpo import RunError, fit, load


def contents(folder):
    return {path: path.is_dir() or path.read_bytes() for path in folder.rglob("*")}


@contextmanager
def room_for(size):
    """No file can grow past ``size`` bytes."""
    limits, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.SIG_IGN
    handler = signal.signal(signal.SIGXFSZ, handler)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        with mock.patch.object(sys, "dont_write_bytecode", True):  # an import's would be cut short
            yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)


@pytest.fixture(scope="module")
def encoded(tmp_path_factory):
    """A run with an encoder of its own, whose newest checkpoint is damaged."""
    folder = tmp_path_factory.mktemp("encoded")
    fit(*TINY_TRPO, "checkpoint.interval=100", encoder=nn.Linear(3, 4), folder=folder)
    checkpoints(folder)[300].write_bytes(b"")
    (folder / ".lock").unlink(missing_ok=True)
    return folder


@pytest.mark.parametrize(
    "settings",
    [
        {"encoder": nn.Linear(3, 5)},
        {"critic": nn.Linear(4, 1)},
        {"env": Clock},
        {"eval_env": Clock},
        {"seed": 1},
        {"device": "cuda:9"},
        {"algo.frames_per_batch": "3*envs"},
        {"update.compile": True},
        {"eval.metric": "success"},
        {"env.info": ["speed"]},
        {"collector.workers": 8},
    ],
    ids=lambda settings: next(iter(settings)),
)
def test_a_refused_resume_changes_nothing(settings, encoded):
    before = contents(encoded)
    with pytest.raises(RunError):
        fit(resume=encoded, total_frames=400, **settings)
    assert contents(encoded) == before


def test_a_resume_that_meets_the_lock_changes_nothing(encoded, tmp_path):
    folder = shutil.copytree(encoded, tmp_path / "run")

    def intrude(report):
        before = contents(folder)
        with pytest.raises(RunError, match="Another process"):
            fit(resume=folder, encoder=nn.Sequential(nn.Linear(3, 4), nn.Tanh()))
        return contents(folder) == before

    assert fit(resume=folder, total_frames=1000, callbacks=intrude).frames == 300


@pytest.mark.parametrize("resumes", [False, True])
def test_a_run_that_is_overtaken_as_it_starts_is_refused(resumes, tmp_path):
    place, before = {"resume" if resumes else "folder": tmp_path}, {}
    if resumes:
        fit(Clock, *TINY, total_frames=100, folder=tmp_path)

    def slow():
        if not before:
            fit(Clock, *TINY, **place)
            before.update(contents(tmp_path))
        return Clock()

    with pytest.raises(RunError, match="Another run"):
        fit(slow, *TINY, "total_frames=400", **place)
    assert contents(tmp_path) == before


def test_a_new_run_leaves_a_users_own_config_alone(tmp_path):
    (tmp_path / "config.yaml").write_text("mine: 1\n")
    assert "would overwrite" in refusal(run, tmp_path, *TINY)
    assert contents(tmp_path) == {tmp_path / "config.yaml": b"mine: 1\n"}


def assert_every_file_is_whole(folder):
    readers = {".json": json.loads, ".yaml": yaml.safe_load}
    for path in (path for path in folder.rglob("*") if path.is_file()):
        assert path.name == ".lock" or not path.name.startswith("."), path
        if path.suffix in readers:
            assert readers[path.suffix](path.read_bytes()), path
        elif path.suffix == ".torchrl":
            assert "manifest.json" in members(path)
        elif path.suffix == ".csv":
            assert all(row.count(",") == 1 and "\n" in row for row in path.open()), path


def test_whichever_write_fails_every_file_stays_whole(tmp_path, monkeypatch):
    """Each file reaches the disk before it is renamed, so each fails there in turn."""
    start, sync = tmp_path / "start", os.fsync
    quick = [*TINY_TRPO, "algo.frames_per_batch=8", "log_interval=8", "checkpoint.interval=8"]
    fit(Clock, *quick, "total_frames=8", encoder=nn.Linear(1, 4), folder=start)
    for failing in itertools.count():
        folder, writes = shutil.copytree(start, tmp_path / str(failing)), itertools.count()

        def full(descriptor, writes=writes, failing=failing):
            if next(writes) == failing:
                os.ftruncate(descriptor, 5)
                raise OSError(errno.ENOSPC, "No space left on device")
            sync(descriptor)

        with monkeypatch.context() as patch:
            patch.setattr(os, "fsync", full)
            try:
                fit(resume=folder, total_frames=24)
            except RunError as error:
                assert "No space left" in str(error)  # noqa: PT017
        assert_every_file_is_whole(folder)
        if next(writes) <= failing:
            break
        assert fit(resume=folder, total_frames=24).frames == 24
        assert [frames for frames, _ in metric(folder, "train/kl")] == [8, 16, 24]
    assert failing >= 10


@pytest.mark.parametrize("logger", ["csv", "tensorboard"])
@pytest.mark.filterwarnings("ignore::pytest.PytestUnhandledThreadExceptionWarning")
def test_training_goes_on_while_the_disk_is_full_and_loses_no_row(logger, tmp_path, caplog):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    full = room_for(30)  # which cuts a row short

    def fill(report):
        if report.frames == 200:
            full.__enter__()
        if report.frames == 280:
            full.__exit__(None, None, None)

    sizes = ["algo.frames_per_batch=20", "log_interval=20", "checkpoint.interval=40"]
    options = [*TINY_TRPO, *sizes, f"logger={logger}", "summary=false", "eval.interval=1e6"]
    assert fit(*options, callbacks=fill, folder=tmp_path).frames == newest(tmp_path) == 300
    assert_every_file_is_whole(tmp_path)
    assert [frames for frames, _ in metric(tmp_path, "train/kl")] == list(range(20, 301, 20))
    if logger == "tensorboard":
        rows = events.EventAccumulator(str(tmp_path / "tensorboard")).Reload().Scalars("train/kl")
        assert [row.step for row in rows] == list(range(20, 301, 20))


@pytest.mark.parametrize("name", ["policy.pt2", "policy.onnx"])
def test_an_export_that_does_not_fit_leaves_the_earlier_one(name, finished_run, tmp_path):
    pytest.importorskip("onnxruntime")
    policy, path = load(finished_run), tmp_path / name
    path.write_text("the earlier one")
    with room_for(2000), pytest.raises(OSError, match=name):
        policy.export(path)
    assert contents(tmp_path) == {path: b"the earlier one"}


def test_a_float64_task_exports_to_float32_and_needs_no_detach(tmp_path):
    onnx, runtime = pytest.importorskip("onnx"), pytest.importorskip("onnxruntime")
    policy, times = fit(Clock, *TINY, folder=tmp_path).policy, np.float32([[0], [1], [4]])
    run_evaluate(tmp_path, f"export={tmp_path}/a.onnx", "float32=true", "trust=true")
    graph = onnx.shape_inference.infer_shapes(onnx.load(tmp_path / "a.onnx")).graph
    types = {value.type.tensor_type.elem_type for value in (*graph.input, *graph.value_info)}
    assert onnx.TensorProto.DOUBLE not in types
    (action,) = runtime.InferenceSession(tmp_path / "a.onnx").run(None, {"observation": times})
    assert action == pytest.approx(policy.predict(times), abs=1e-5)
    policy.export(tmp_path / "a.pt2")
    action = torch.export.load(tmp_path / "a.pt2").module()(torch.from_numpy(times)).numpy()
    assert action == pytest.approx(policy.predict(times), abs=1e-5)


@pytest.mark.parametrize(
    "overrides",
    [
        "algo=trpo update.compile=true",
        "algo=q_npg update.bfloat16=true",
        "+policy.rank=3",
        "policy=cholesky +policy.num_components=2",
        "network=mlp +network.sequence_length=4",
        "+collector.workers=8",
        "collector=sync +collector.cpus_per_worker=2",
        "+logger.project=mine",
        "algo=npg algo.line_search.trials=3",
        "algo.step_size=0.5",
        "algo.loss.velocity_exponent=0.5",
        "algo.loss.loss_function=l2 algo.critic_bins=11",
        "algo=q_npg algo.exact=true algo.lr_schedule=linear",
        "collector=sync eval.share_env=true",
    ],
)
def test_a_setting_that_would_have_no_effect_is_refused_by_name(overrides, tmp_path):
    setting = overrides.split()[-1].removeprefix("+")
    message = refusal(run, tmp_path / "run", *overrides.split())
    assert setting in message
    assert "would have no effect" in message


def test_a_run_that_stored_such_settings_still_resumes(tmp_path):
    stored = Path(__file__).parents[1] / "fixtures/format_1/trpo"
    folder = shutil.copytree(stored, tmp_path / "run")
    values = config(folder)
    values["update"]["compile"], values["policy"]["rank"] = True, 3
    (folder / "config.yaml").write_text(yaml.safe_dump(values))
    assert (
        resume(folder, "update.compile=true", "+policy.rank=3", "total_frames=400")["frames"] == 400
    )
