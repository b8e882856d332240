import copy
import functools
import gc
import multiprocessing
import os
import shutil
import sys
from dataclasses import replace
from pathlib import Path
from unittest import mock

import commands
import gymnasium as gym
import pytest
import torch
from hypothesis import settings
from omegaconf import OmegaConf

os.environ.update(WANDB_MODE="offline", WANDB_ERROR_REPORTING="false", OMP_NUM_THREADS="1")
torch.set_num_threads(1)
# At the default threshold, walking torch's many objects takes a tenth of the suite's time.
gc.set_threshold(50_000)
multiprocessing.set_forkserver_preload(["torchrl_wpo.train", "torch._dynamo"])
# Gymnasium 1.1 has these tasks under older names.
for new, old, options in (
    ("CliffWalking-v1", "CliffWalking-v0", {}),
    ("CliffWalkingSlippery-v1", "CliffWalking-v0", {"is_slippery": True}),
    ("Taxi-v4", "Taxi-v3", {}),
):
    if new not in gym.registry:
        gym.registry[new] = replace(gym.registry[old], id=new, kwargs=options)
settings.register_profile("quick", derandomize=True, max_examples=25, deadline=None, database=None)
settings.load_profile("quick")


@pytest.fixture(scope="session", autouse=True)
def shipped_configs_parsed_once():
    """Parsing the same YAML files again takes a tenth of a tiny run."""
    load, conf = OmegaConf.load, Path(__file__).parents[1] / "conf"
    parse = functools.cache(load)

    @functools.wraps(load)
    def load_or_copy(file):
        name = getattr(file, "name", "")
        if Path(name).is_relative_to(conf) or "/hydra/conf/" in name:
            return copy.deepcopy(parse(name))
        return load(file)

    with mock.patch.object(OmegaConf, "load", load_or_copy):
        yield


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def unrendered(request, monkeypatch):
    """A tiny run spends a seventh of its time on its picture, so only some tests render it."""
    if request.path.name not in ("test_plot.py", "test_examples.py"):
        monkeypatch.setattr(
            "matplotlib.figure.Figure.savefig", lambda _, path, **__: Path(path).touch()
        )


@pytest.fixture(scope="session")
def finished_run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("finished")
    commands.run(folder, *commands.TINY)
    return folder


@pytest.fixture
def trained(finished_run, tmp_path):
    """The folder of a tiny run of WPO on Pendulum, which the test may change."""
    return shutil.copytree(finished_run, tmp_path / "run")


@pytest.fixture
def short_stacks(monkeypatch):
    """As torch traces, it copies the call stack for each operator, and pytest's stack is deep."""
    monkeypatch.setattr(sys, "tracebacklimit", 1, raising=False)


@pytest.fixture
def compiled(monkeypatch, short_stacks):
    """The graphs that updates trace. They run as they are, which spares the compiler's minute."""
    graphs = []

    def as_it_is(graph, inputs, **options):
        graphs.append(graph)
        return graph

    monkeypatch.setattr("torch._inductor.standalone_compile", as_it_is)
    return graphs


@pytest.fixture
def quick_workers():
    """A collector's workers come from a fork server, which spares each its imports."""
    before = multiprocessing.get_start_method(allow_none=True)
    multiprocessing.set_start_method("forkserver", force=True)
    yield
    multiprocessing.set_start_method(before, force=True)


@pytest.fixture
def before_each_call(monkeypatch):
    """Makes a class's method call ``hook`` first, with the object and the first argument."""

    def patch(owner, name, hook):
        method = getattr(owner, name)

        def hooked(self, first, *others, **keywords):
            hook(self, first)
            return method(self, first, *others, **keywords)

        monkeypatch.setattr(owner, name, hooked)

    return patch


def pytest_collection_modifyitems(items):
    """The longest test goes first, or one worker would still be at it when the other is done."""
    items.sort(key=lambda item: "trainers_compiled_update" not in item.name)


def pytest_collection_finish():
    gc.freeze()  # what has been imported is never garbage, so no later collection needs to walk it
