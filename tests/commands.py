"""Running the commands: in this process where that is enough, and in real ones where it is not."""

import multiprocessing
import os
import re
import sys
import time
from unittest import mock

import pytest
from folders import result
from hydra._internal.hydra import Hydra

from torchrl_wpo import evaluate, plot, train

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
TINY_TRPO = ["algo=trpo", *TINY_ON_POLICY, "algo.critic_steps=2"]
NO_UPDATES = [*TINY, "algo.warmup_frames=1e6", "eval.interval=1e6"]
plain_hydra = pytest.mark.skipif(
    sys.version_info >= (3, 14), reason="Hydra 1.3 starts only our own commands on this Python"
)
CLOCK = "env.name=toy_envs:Clock-v0"
NUMBERED = "env.factory=toy_envs.Numbered"


def call(module, *arguments):
    with mock.patch.object(sys, "argv", [module.__name__, *map(str, arguments)]):
        module.main()


def call_once(module, *arguments):
    """Call a command that is no sweep.

    Hydra composes the whole config an extra time to learn that, which is a third of a tiny run.
    """
    with mock.patch.object(Hydra, "get_mode", return_value=None):
        call(module, *arguments)


def run(folder, *overrides):
    call_once(train, *overrides, f"hydra.run.dir={folder}")
    return result(folder)


def resume(folder, *overrides):
    call_once(train, f"resume={folder}", *overrides)
    return result(folder)


def run_evaluate(folder, *overrides):
    call_once(evaluate, f"run={folder}", *overrides)


def run_plot(*arguments):
    call(plot, *arguments)


def refusal(function, *arguments):
    """The message with which a command exits."""
    with pytest.raises(SystemExit) as stop:
        function(*arguments)
    assert isinstance(stop.value.code, str)
    assert len(stop.value.code.splitlines()) <= 2
    return stop.value.code


def _child(arguments, prepare):
    os.setsid()
    if prepare is not None:
        prepare()
    multiprocessing.set_start_method("fork", force=True)  # it spares workers the imports
    call_once(train, *arguments)


def start(*arguments, prepare=None):
    """Train in a real process, which leads its own group. A fork server spares it the imports."""
    context = multiprocessing.get_context("forkserver")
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
