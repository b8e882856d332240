"""Training from Python."""

import functools
import os
import pickle
import random
import signal
import sys
from concurrent.futures import ThreadPoolExecutor

import cue
import gymnasium as gym
import hydra
import nbclient
import nbformat
import numpy as np
import pytest
import torch
import yaml
from commands import TINY, TINY_ON_POLICY, TINY_TRPO, refusal, run, run_evaluate
from folders import metric, newest, result
from hydra.core.config_store import ConfigStore
from hydra.core.hydra_config import HydraConfig
from omegaconf import OmegaConf

from torchrl_wpo import RunError, fit, load


def files(folder):
    return sorted(str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file())


def test_fit_is_the_command(tmp_path):
    command = run(tmp_path / "a", *TINY, "seed=3")
    done = fit("Pendulum-v1", *TINY, seed=3, folder=tmp_path / "b")
    assert (done.frames, done.eval_return) == (300, command["eval_return"])
    assert done.folder == tmp_path / "b"
    assert files(tmp_path / "a") == files(done.folder)
    assert (tmp_path / "a/config.yaml").read_text() == (done.folder / "config.yaml").read_text()
    assert done.policy.evaluate().mean() == done.eval_return == result(done.folder)["eval_return"]


def test_keywords_are_config_keys_and_text_stays_text(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    settings = {"algo.gamma": np.float32(0.5), "logger": "wandb", "logger.name": "1.10, é='"}
    done = fit(
        *TINY_ON_POLICY, algo="trpo", total_frames=1e2, eval={"episodes": np.int64(1)}, **settings
    )
    saved = yaml.safe_load((done.folder / "config.yaml").read_bytes())
    assert done.folder.is_relative_to(tmp_path / "outputs")
    assert (saved["algo"]["name"], saved["algo"]["gamma"], done.frames) == ("trpo", 0.5, 100)
    assert (saved["eval"]["episodes"], saved["eval"]["max_steps"]) == (1, 10)
    assert saved["logger"]["name"] == "1.10, é='"
    assert fit(*TINY_TRPO, folder="${x} é,[1]").folder == tmp_path / "${x} é,[1]"


def test_a_run_from_a_lambda_loads_without_trust_and_says_how_to_go_on(tmp_path):
    make = lambda: gym.make("Pendulum-v1", g=3.0)  # noqa: E731
    done = fit(make, *TINY_TRPO, folder=tmp_path)
    assert load(tmp_path).evaluate(make).mean() == done.eval_return
    assert "fit(env, resume=FOLDER)" in refusal(run_evaluate, tmp_path, "trust=true")
    for attempt in (load(tmp_path).evaluate, lambda: fit(resume=tmp_path)):
        with pytest.raises(RunError, match="Pendulum-v1, came from Python"):
            attempt()
    run_evaluate(tmp_path, "export=true")
    assert (tmp_path / "policy.pt2").exists()
    assert fit(make, resume=tmp_path, total_frames=400).frames == 400
    with pytest.raises(RunError, match="cannot change on resume"):
        fit(make, resume=tmp_path, algo={"gamma": 0.1})
    with pytest.raises(RunError, match="totl_frames is not a config key"):
        fit(make, resume=tmp_path, totl_frames=5)


def test_a_class_is_saved_by_its_import_path(tmp_path):
    done = fit(cue.Delayed, *TINY_TRPO, "+env.kwargs.delay=1", folder=tmp_path)
    with pytest.raises(RunError, match=r"env\.factory=cue\.Delayed.*trust=True"):
        load(tmp_path).evaluate()
    for returns in (load(tmp_path, trust=True).evaluate(), load(tmp_path).evaluate(cue.Delayed)):
        assert returns.mean() == done.eval_return


class Closes(cue.Cue):
    closed = False

    def close(self):
        self.closed = True


@pytest.mark.parametrize("overrides", [TINY, TINY_TRPO])
def test_one_environment_is_used_and_left_open(overrides, tmp_path):
    env = Closes()
    done = fit(env, *overrides, folder=tmp_path)
    assert done.policy.evaluate().mean() == done.eval_return
    assert not env.closed


def test_callbacks_see_each_row_and_may_add_to_it_or_end_the_run(tmp_path):
    seen = []

    def watch(report):
        seen.append(report)
        report.metrics["mine/action"] = report.policy.predict(np.ones(3))[0]
        return 7  # such as the length that a write returns

    stop = lambda report: np.int64(report.frames) >= 200  # noqa: E731
    options = {"total_frames": 5000, "eval.interval": 1000}
    done = fit(*TINY_TRPO, callbacks=[stop, watch], folder=tmp_path, **options)
    assert [report.frames for report in seen] == [100, 200]
    assert "train/loss_critic" in seen[0].metrics
    kept = [(report.frames, report.policy.predict(np.ones(3))[0]) for report in seen]
    assert metric(tmp_path, "mine/action") == kept
    assert metric(tmp_path, "eval/return") == [(done.frames, done.eval_return)]
    assert load(tmp_path).evaluate().mean() == done.eval_return


def fails(report):
    if report.frames == 200:
        raise ZeroDivisionError("mine")


def logs_text(report):
    report.metrics["note"] = "fine" if report.frames == 200 else 0


def interrupts(report):
    if report.frames == 200:
        os.kill(os.getpid(), signal.SIGINT)


@pytest.mark.parametrize(
    ("callback", "kind", "message"),
    [
        (fails, ZeroDivisionError, "callback fails raised this at frame 200"),
        (logs_text, RunError, "logs_text set the metric 'note'"),
        (interrupts, KeyboardInterrupt, "it is saved"),
    ],
)
def test_a_run_is_saved_before_a_callbacks_error(callback, kind, message, tmp_path):
    with pytest.raises(kind, match=message):
        fit(*TINY_TRPO, callbacks=callback, folder=tmp_path)
    assert newest(tmp_path) == 200
    assert fit(resume=tmp_path).frames == 300
    assert [frames for frames, _ in metric(tmp_path, "train/loss_critic")] == [100, 200, 300]


@pytest.mark.parametrize(
    ("arguments", "keywords", "message"),
    [
        (["Pendulm-v1"], {}, "Pendulm"),
        ([None, "algo=wop"], {}, "wop"),
        ([None, "algo.gama=1"], {}, "algo.gama is not a config key"),
        ([None, "seed"], {}, "seed"),
        ([None, 1000], {}, "An override is a string"),
        ([], {"total_frame": 10}, "total_frame is not a config key"),
        ([], {"seed": object()}, "seed"),
        ([3], {}, "env must be"),
        ([lambda: 3], {}, "must return an environment"),
        ([cue.Cue(), "collector=sync"], {}, "function that makes one"),
        ([], {"callbacks": [3]}, "callable"),
        ([], {"resume": "elsewhere"}, "its own folder"),
        ([], {"init_from": "elsewhere"}, "init_from=.*elsewhere has no checkpoint"),
        ([None, "env.observations=[speed]"], {}, "'speed'.*arrays are 'observation'"),
    ],
)
def test_bad_input_raises_by_name_and_writes_nothing(arguments, keywords, message, tmp_path):
    with pytest.raises(RunError, match=message):
        fit(*arguments, folder=tmp_path / "run", **keywords)
    assert not (tmp_path / "run").exists()


def test_fit_leaves_the_callers_state_alone(tmp_path):
    def state():
        numbers = random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state()
        return *numbers[:2], numbers[2].tolist(), os.getcwd(), signal.getsignal(signal.SIGINT)

    before = state()
    with torch.no_grad():
        first = fit(*TINY, folder=tmp_path / "a")
    load(tmp_path / "a").evaluate()
    assert state() == before
    with ThreadPoolExecutor(1) as threads:
        second = threads.submit(fit, *TINY, folder=tmp_path / "b").result()
    assert second.eval_return == first.eval_return
    with pytest.raises(RunError, match="already holds a run"):
        fit(*TINY, folder=tmp_path / "a")


def test_fit_inside_a_users_hydra_application(tmp_path, monkeypatch):
    (tmp_path / "config.yaml").write_text("seed: 4\nname: ${hydra:job.name}\n")
    monkeypatch.setattr(sys, "argv", ["app", f"hydra.run.dir={tmp_path}/app", "hydra.job.name=own"])
    seen = []

    @hydra.main(str(tmp_path), "config", version_base="1.2")
    def application(cfg):
        seen.append(fit(*TINY_TRPO, seed=cfg.seed, folder=tmp_path / "run").frames)
        seen.extend([cfg.name, HydraConfig.get().runtime.output_dir, str(hydra.version.getbase())])
        seen.append(OmegaConf.to_container(hydra.compose("config"))["seed"])

    application()
    assert seen == [300, "own", f"{tmp_path}/app", "1.2", 4]


def test_fit_beside_stored_configs_that_have_our_files_names(tmp_path, monkeypatch):
    """TorchRL's trainer configs store a ``logger/csv``, and many applications a ``config``."""
    pytest.importorskip("torchrl.trainers.algorithms.configs")
    store = ConfigStore.instance()
    monkeypatch.setattr(store, "repo", dict(store.repo))
    store.store("config", {"seed": 9, "own": 1})
    assert fit(*TINY_TRPO, folder=tmp_path).frames == 300
    run_evaluate(tmp_path, "checkpoint=best")  # TorchRL also stores a group of that name
    assert store.load("config.yaml").node.own == 1
    assert store.load("logger/csv.yaml").node._target_.startswith("torchrl.")


def test_fit_in_a_notebook_with_its_own_environment_and_encoder(tmp_path):
    cells = [
        "import gymnasium as gym, numpy as np, torch\nfrom torchrl_wpo import fit, load",
        "class Mine(gym.Wrapper):\n  def __init__(self): super().__init__(gym.make('Pendulum-v1'))",
        "class Own(torch.nn.Linear):\n    def __init__(self, size): super().__init__(size, 5)",
        f"first, done = (fit(Mine, *{TINY_TRPO}, 'progress=true', encoder=Own) for _ in range(2))",
        "assert first.eval_return == done.eval_return and first.folder != done.folder",
        "print(done.folder, done.policy.predict(np.ones(3))[0].item(), end='')",
    ]
    notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, cells)))
    nbclient.NotebookClient(notebook, resources={"metadata": {"path": tmp_path}}).execute()
    folder, action = "".join(output.text for output in notebook.cells[-1].outputs).split()
    assert load(folder, trust=True).predict(np.ones(3))[0] == float(action)


def test_a_run_starts_with_a_summary(tmp_path, capsys):
    make = functools.partial(cue.Square, side=16, beside=True)
    fit(make, *TINY, "update.bfloat16=false", total_frames=50, folder=tmp_path / "a")
    said = dict(line.split(None, 1) for line in capsys.readouterr().out.splitlines())
    assert said.pop("networks").startswith("algo=wpo policy=auto network=auto, with ")
    assert said == {
        "environment": "Square",
        "observation": "'camera' [16, 16, 3] (an image), 'sign' [1]",
        "action": "an array of shape [1]",
        "device": "cpu",
        "precision": "float32",
        "compiled": "no",
        "folder": str(tmp_path / "a"),
    }
    fit(*TINY_TRPO, summary=False, folder=tmp_path / "b")
    assert not capsys.readouterr().out


@pytest.mark.parametrize(
    ("arguments", "keywords", "message"),
    [
        (["seed=1 algo=trpo"], {}, "several overrides"),
        ([], {"resume": True}, "the folder of a run"),
        ([], {"algo": {"loss": {"velocity": torch.tanh}}}, "import path"),
    ],
)
def test_likely_slips_are_named(arguments, keywords, message, tmp_path):
    with pytest.raises(RunError, match=message):
        fit("Pendulum-v1", *arguments, folder=tmp_path / "run", **keywords)


def test_sections_as_dictionaries_choose_their_groups(tmp_path):
    algo, env = {"name": "trpo", "gae_lambda": 0.5}, {"name": "CartPole-v1"}
    done = fit(env, *TINY_ON_POLICY, algo=algo, folder=tmp_path)
    saved = yaml.safe_load((done.folder / "config.yaml").read_text())
    assert (saved["algo"]["loss"]["max_kl"], saved["env"]["name"]) == (0.01, "CartPole-v1")


def test_a_policy_survives_pickling_and_warns_of_other_bounds(tmp_path, capfd, caplog):
    policy, observation = (
        fit("Pendulum-v1", *TINY_TRPO, folder=tmp_path).policy,
        np.ones(3, np.float32),
    )
    assert pickle.loads(pickle.dumps(policy)).predict(observation) == policy.predict(observation)
    policy.evaluate(gym.wrappers.RescaleAction(gym.make("Pendulum-v1"), -1, 1))
    assert "not rescaled" in capfd.readouterr().err + caplog.text


def test_a_callback_cannot_evaluate_in_the_environment_that_is_training(tmp_path):
    env = gym.make("Pendulum-v1")
    with pytest.raises(RunError, match="training in that environment"):
        fit(env, *TINY_TRPO, folder=tmp_path, callbacks=[lambda row: row.policy.evaluate(env)])
