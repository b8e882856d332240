"""Running the commands: in this process where that is enough, and in real ones where it is not."""

import json
import multiprocessing
import os
import re
import sys
import time
from unittest import mock

import pytest

from torchrl_wpo import evaluate, plot, train
from torchrl_wpo.builders.config import parse_config
from torchrl_wpo.cli.composition import compose_run
from torchrl_wpo.runs.run import Run
from torchrl_wpo.runs.saved_run import SavedRun

QUICK = [
    "progress=false",
    "device=cpu",
    "eval.episodes=2",
    "eval.max_steps=10",
    "log_interval=100",
    "algo.critic_hidden=[8]",
]
TINY = [
    *QUICK,
    "total_frames=300",
    "algo.actor_hidden=[8]",
    "algo.batch_size=16",
    "algo.warmup_frames=100",
    "algo.updates_per_step=0.05",
    "algo.replay_size=1000",
    "update.compile=false",
]
TINY_ON_POLICY = [*QUICK, "total_frames=300", "algo.frames_per_batch=100", "env.num_envs=4"]
plain_hydra = pytest.mark.skipif(
    sys.version_info >= (3, 14), reason="Hydra 1.3 starts only our own commands on this Python"
)
CLOCK = "env.name=toy_envs:Clock-v0"


def call(module, *arguments):
    with mock.patch.object(sys, "argv", [module.__name__, *map(str, arguments)]):
        module.main()


def run(folder, *overrides):
    call(train, *overrides, f"hydra.run.dir={folder}")
    return result(folder)


def resume(folder, *overrides):
    call(train, f"resume={folder}", *overrides)
    return result(folder)


def run_evaluate(folder, *overrides):
    call(evaluate, f"run={folder}", *overrides)


def run_plot(*arguments):
    call(plot, *arguments)


def result(folder):
    return json.loads((folder / "result.json").read_text())


def metric(folder, name):
    """The rows of a metric's file, as they stand."""
    lines = (folder / "metrics/scalars" / f"{name}.csv").read_text().splitlines()
    return [(int(line.split(",")[0]), float(line.split(",")[1])) for line in lines]


def newest(folder):
    """The frame of the newest checkpoint, or −1."""
    paths = SavedRun(folder).checkpoints.paths()
    return int(paths[0].stem.split("-")[1]) if paths else -1


def refusal(function, *arguments):
    """The message with which a command exits."""
    with pytest.raises(SystemExit) as stop:
        function(*arguments)
    assert isinstance(stop.value.code, str)
    assert len(stop.value.code.splitlines()) <= 2
    return stop.value.code


def build(folder, *overrides):
    values, _, _ = compose_run(overrides, {}, folder)
    del values["resume"]
    return Run(parse_config(values), SavedRun(folder))


def reopened(folder):
    run = Run(SavedRun(folder).read_config(), SavedRun(folder))
    run.restore()
    return run


def _child(arguments, prepare):
    os.setsid()
    if prepare is not None:
        prepare()
    multiprocessing.set_start_method(None, force=True)
    call(train, *arguments)


def start(*arguments, prepare=None):
    """Train in a real process, which leads its own group. A fork server spares it the imports."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torchrl_wpo.train", "torch._dynamo"])
    process = context.Process(target=_child, args=(arguments, prepare))
    process.start()
    return process


def wait_for(condition, process):
    deadline = time.monotonic() + 180
    while not condition():
        assert process.is_alive()
        assert time.monotonic() < deadline
        time.sleep(0.002)


def without_torchrls_notice(errors):
    """On import, TorchRL warns of a torch below 2.13."""
    return re.sub(r".*TorchRL support for torch<.*\n.*\n", "", errors)
