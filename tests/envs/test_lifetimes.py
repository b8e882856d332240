"""When environments are built, seeded, interrupted and closed, and what a crash in one costs."""

import multiprocessing
import os
import random
import re
import subprocess
import sys
import traceback
from collections import Counter
from typing import ClassVar

import cue
import gymnasium as gym
import numpy as np
import pytest
import torch
from commands import CLOCK, TINY, TINY_TRPO, refusal, run
from cue import TRPO
from folders import metric, newest, replay, saved
from toy_envs import Clock

from torchrl_wpo import WPOLoss

EVENTS, CUES, SHARED = Counter(), [], {}


@pytest.fixture(autouse=True)
def fresh():
    for record in (EVENTS, CUES, SHARED):
        record.clear()


def made_by(name):
    return f"env.factory=test_lifetimes.{name}"


class Global(cue.Cue):
    """Draws from a generator that all its copies share, and reseeds that."""

    DRAWS: ClassVar = {
        "numpy": (np.random.seed, np.random.random),
        "python": (random.seed, random.random),
        "torch": (torch.manual_seed, lambda: float(torch.rand((), dtype=torch.float64))),
        "its own": (
            lambda seed: SHARED.update(rng=np.random.default_rng(seed)),
            lambda: SHARED["rng"].random(),
        ),
    }

    def __init__(self, generator):
        super().__init__()
        self.reseed, self.draw = self.DRAWS[generator]
        self.evaluates = False

    def reset(self, *, seed=None, options=None):
        if seed is not None:
            self.reseed(seed)
            self.evaluates |= seed in range(1_000_000, 1_000_010)
        return super().reset(seed=seed)

    def step(self, action):
        if not self.evaluates:
            CUES.append(self.cue)
        return super().step(action)


@pytest.mark.parametrize("generator", Global.DRAWS)
def test_evaluations_do_not_rewind_training(generator, tmp_path):
    base = [*TINY_TRPO, made_by("Global"), f"+env.kwargs.generator='{generator}'"]
    run(tmp_path / "often", *base, "total_frames=500", "eval.interval=100")
    often = CUES.copy()
    assert len(set(often)) == len(often) == 500
    if generator != "its own":  # which nobody else could put back
        CUES.clear()
        run(tmp_path / "once", *base, "total_frames=500", "eval.interval=1e6")
        assert often == CUES


class Tracked(cue.Cue):
    def __init__(self, only_one=False):
        if only_one and EVENTS["built"] > EVENTS["closed"]:
            raise RuntimeError("The port is taken.")
        super().__init__()
        EVENTS["built"] += 1

    def close(self):
        EVENTS["closed"] += 1


def same_one():
    return gym.wrappers.TimeLimit(SHARED.setdefault("env", cue.Cue()), 5)


class TrackedBatch(cue.TorchCue):
    def __init__(self):
        super().__init__([20])
        EVENTS["built"] += 1

    def close(self):
        EVENTS["closed"] += 1


@pytest.mark.parametrize(
    ("overrides", "built"),
    [
        ([made_by("Tracked")], 4 + 2),
        ([made_by("Tracked"), "env.num_envs=1", "eval.episodes=10"], 2),
        ([made_by("Tracked"), "eval.share_env=true"], 4),
        ([made_by("Tracked"), "+env.kwargs.only_one=true"], 1),
        ([made_by("TrackedBatch")], 1),
        ([made_by("TrackedBatch"), "eval.share_env=false"], 2),
    ],
)
def test_no_more_are_built_than_needed_and_each_is_closed_once(overrides, built, tmp_path):
    run(tmp_path, *TINY, *overrides)
    assert dict(EVENTS) == {"built": built, "closed": built}


def test_a_refused_run_closes_them_too(tmp_path):
    refusal(run, tmp_path, "algo=q_npg", made_by("Tracked"))
    assert EVENTS["built"] == EVENTS["closed"] > 0


def test_one_object_is_used_as_one_environment(tmp_path, capfd):
    assert "same" in refusal(run, tmp_path, *TRPO, made_by("same_one"), "eval.share_env=false")
    assert run(tmp_path, *TRPO, made_by("same_one"), "eval.interval=800")["eval_return"] > -0.05
    assert "uses one for everything" in capfd.readouterr().err


def test_a_shared_environment_joins_no_episodes_and_lets_them_end(tmp_path):
    shared = [*TINY, CLOCK, "eval.share_env=true", "+env.kwargs.length=60", "algo.n_steps=1"]
    run(tmp_path, *shared, "total_frames=700", "eval.max_steps=auto")
    rows = replay(tmp_path)
    assert torch.equal(rows["next", "observation"], rows["observation"] + 1)
    assert metric(tmp_path, "eval/return") == [(300, 60), (600, 60), (700, 60)]
    assert metric(tmp_path, "train/return") == [(300, 60), (600, 60)]


def endless(limit=None):
    return gym.wrappers.TimeLimit(Clock(10**9), limit) if limit else Clock(10**9)


def test_an_evaluation_lasts_as_long_as_the_environments_limit(tmp_path, capfd):
    base = [
        *TINY_TRPO,
        made_by("endless"),
        "eval.max_steps=auto",
        "eval.interval=1e6",
        "eval.episodes=1",
    ]
    assert run(tmp_path / "a", *base, "+env.kwargs.limit=120")["eval_return"] == 120
    assert "eval.max_steps" not in capfd.readouterr().err
    assert run(tmp_path / "b", *base)["eval_return"] == 1000
    assert "eval.max_steps" in capfd.readouterr().err


def test_the_episodes_do_not_depend_on_the_number_of_copies(tmp_path):
    base = [*TINY, "total_frames=100", "algo.normalize_observations=false", "eval.episodes=12"]
    one, ten = (run(tmp_path / str(n), *base, f"env.num_envs={n}") for n in (1, 4))
    assert one["eval_return"] == pytest.approx(ten["eval_return"], rel=1e-5)


class Crashes(Tracked):
    def __init__(self, error="OSError", at=60, when_built=False):
        super().__init__()
        self.error, self.left = {"OSError": OSError, "ValueError": ValueError}[error], at
        if when_built:
            self.fail()

    def fail(self):
        raise self.error("The simulator is gone.")

    def step(self, action):
        self.left -= 1
        return super().step(action) if self.left else self.fail()


@pytest.mark.parametrize(
    ("overrides", "frames"),
    [
        ([], 200),
        (["+env.kwargs.error=ValueError"], 200),
        (
            [
                "env.num_envs=100",
                "algo.frames_per_batch=100",
                "+env.kwargs.at=3",
                "eval.episodes=30",
            ],
            100,
        ),  # as it evaluates
    ],
)
def test_a_crash_saves_and_shows_the_users_traceback(overrides, frames, tmp_path):
    with pytest.raises((OSError, ValueError), match="simulator is gone") as crash:
        run(tmp_path, *TINY, made_by("Crashes"), *overrides)
    shown = "".join(traceback.format_exception(crash.value))
    assert "in fail" in shown
    assert f"saved at frame {frames}" in shown
    assert EVENTS["built"] == EVENTS["closed"]
    assert newest(tmp_path) == saved(tmp_path)["progress"]["frames"] == frames


def test_a_bug_in_a_constructor_shows_its_place(tmp_path):
    with pytest.raises(OSError, match="simulator is gone"):
        run(tmp_path, *TINY, made_by("Crashes"), "+env.kwargs.when_built=true")


class Dies(Crashes):
    def fail(self):
        os._exit(7)


class Exits(Crashes):
    def fail(self):
        sys.exit(0)


@pytest.mark.parametrize(
    ("collector", "env", "shown"),
    [
        ("async", "Crashes", "(?s)in fail.*simulator is gone"),
        ("async", "Exits", r"(?s)in fail.*sys.exit\(0\)"),
        ("sync", "Dies", "exit code 7"),
    ],
)
def test_a_failure_in_a_worker_saves_and_is_shown(collector, env, shown, quick_workers, tmp_path):
    workers = [f"collector={collector}", "collector.workers=1", "eval.interval=1e6"]
    with pytest.raises(RuntimeError, match=shown):
        run(tmp_path, *TINY, made_by(env), *workers)
    assert newest(tmp_path) == saved(tmp_path)["progress"]["frames"] == 200


def test_a_worker_that_is_killed_in_an_update_is_not_waited_for(
    before_each_call, quick_workers, monkeypatch, tmp_path
):
    def kill(*_):
        for worker in multiprocessing.active_children()[:1]:
            worker.kill()
            worker.join()
        monkeypatch.undo()

    before_each_call(WPOLoss, "forward", kill)
    with pytest.raises(RuntimeError, match="died, with exit code -9") as failure:
        run(tmp_path, *TINY, "collector=async")
    assert "update_policy_weights_" in "".join(traceback.format_exception(failure.value))
    assert newest(tmp_path) == 200
    assert not multiprocessing.active_children()


SCRIPT = """
import multiprocessing
import gymnasium as gym
from commands import TINY
from toy_envs import Clock

from torchrl_wpo import WPOLoss
from torchrl_wpo import fit

class Licensed(Clock):
    def __init__(self, fails):
        if fails and multiprocessing.parent_process():
            raise OSError("No licence is left.")
        super().__init__()

if __name__ == "__main__":
    multiprocessing.set_start_method("forkserver", force=True)
    multiprocessing.set_forkserver_preload(["torchrl_wpo.train"])
    for fails in (False, True):
        gym.register(f"Licensed{fails}-v0", "__main__:Licensed", kwargs={"fails": fails})
        print("frames", fit(f"Licensed{fails}-v0", *TINY, "collector=sync").frames)
"""


def test_workers_know_a_scripts_ids_and_one_that_cannot_start_ends_the_script(tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    variables = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, "script.py"]
    done = subprocess.run(
        command, cwd=tmp_path, env=variables, capture_output=True, text=True, timeout=120
    )
    assert "frames 312" in done.stdout
    assert done.returncode == 1
    assert re.search(r"(?s)WorkerFailed.*script.py.*in __init__.*No licence is left", done.stderr)
