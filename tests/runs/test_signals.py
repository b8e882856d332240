"""A signal saves the run within seconds, whatever it is doing."""

import ctypes
import os
import signal
import threading
import time

import pytest
from commands import TINY, TINY_ON_POLICY, resume, run
from folders import metric, newest, replay
from torchrl.objectives import ClipPPOLoss
from toy_envs import Clock

from torchrl_wpo import WPOLoss, fit


def signal_and_hang(*arguments, number=signal.SIGTERM, **keywords):
    """It fails the test, unless the signal ends its wait."""
    threading.Timer(0.05, os.kill, (os.getpid(), number)).start()
    time.sleep(20)
    pytest.fail("The run went on waiting.")


class Hanging(Clock):
    """The copy with this seed hangs at that step of its own, once."""

    plan = None

    def reset(self, *, seed=None, options=None):
        self.evaluates = getattr(self, "evaluates", False) or seed == 1_000_001
        return super().reset(seed=seed)

    def step(self, action):
        if Hanging.plan and Hanging.plan[:2] == (self.evaluates, self.steps):
            number, Hanging.plan = Hanging.plan[2], None
            signal_and_hang(number=number)
        return super().step(action)


HANGING = [*TINY, f"env.factory={__name__}.Hanging", "eval.interval=100"]


def stopped(folder, *overrides):
    with pytest.raises(SystemExit) as stop:
        run(folder, *overrides)
    assert stop.value.code == 128 + signal.SIGTERM
    assert not (folder / "result.json").exists()
    return newest(folder)


@pytest.mark.parametrize(
    ("evaluates", "step", "frames"), [(True, 7, 200), (True, 12, 300), (False, 60, 200)]
)
def test_in_an_evaluation_or_a_step(evaluates, step, frames, tmp_path):
    Hanging.plan = evaluates, step, signal.SIGTERM
    assert stopped(tmp_path, *HANGING) == frames == len(replay(tmp_path))
    assert resume(tmp_path)["frames"] == 300
    assert [row[0] for row in metric(tmp_path, "train/alpha")] == [200, 300]
    assert metric(tmp_path, "eval/return")[-1] == (300, 5)


def test_in_native_code_that_runs_no_handler(tmp_path):
    seen = []

    class Native(Hanging):
        def step(self, action):
            if self.evaluates and not seen:
                threading.Timer(0.05, os.kill, (os.getpid(), signal.SIGTERM)).start()
                threading.Timer(2.5, lambda: seen.append(newest(tmp_path))).start()
                ctypes.CDLL(None).system(b"sleep 3")
            return super().step(action)

    with pytest.raises(Exception, match="SIGTERM stopped the run"):
        fit(Native, *TINY, "eval.interval=200", folder=tmp_path)
    assert seen == [200]


def test_in_a_compilation(tmp_path, monkeypatch, short_stacks):
    monkeypatch.setattr("torch._inductor.standalone_compile", signal_and_hang)
    assert stopped(tmp_path, *TINY, "update.compile=true", "algo.actor_interval=1") == 200
    assert resume(tmp_path, "update.compile=false")["frames"] == 300


@pytest.mark.parametrize(
    ("loss", "overrides", "frames"),
    [
        (WPOLoss, [*TINY, "algo.updates_per_step=10000"], 200),
        (ClipPPOLoss, ["algo=ppo", *TINY_ON_POLICY, "algo.epochs=100000"], 100),
    ],
)
def test_in_a_long_round_of_updates(loss, overrides, frames, before_each_call, tmp_path):
    calls = []

    def count(*_):
        calls.append(time.sleep(0.01))
        assert len(calls) < 200  # each takes 10 ms or more
        if len(calls) == 3:
            signal.raise_signal(signal.SIGTERM)

    before_each_call(loss, "forward", count)
    assert stopped(tmp_path, *overrides) == frames


def test_ctrl_c_in_the_last_evaluation_ends_the_callers_loop_too(tmp_path):
    Hanging.plan = True, 12, signal.SIGINT
    with pytest.raises(KeyboardInterrupt, match="it is saved"):
        fit(*HANGING, folder=tmp_path / "a")
    assert newest(tmp_path / "a") == 300
    assert fit(*HANGING, folder=tmp_path / "b").frames == 300


def test_in_a_callback(tmp_path):
    with pytest.raises(KeyboardInterrupt):
        fit(*TINY, callbacks=lambda _: signal_and_hang(number=signal.SIGINT), folder=tmp_path)
    assert newest(tmp_path) == 100
    assert (tmp_path / "best.torchrl").exists()
