"""W&B's own variables, files and sweeps."""

import os
import signal
import threading

import pytest
import wandb
import yaml
from commands import TINY, TINY_ON_POLICY, refusal, resume, run
from folders import newest, saved
from wandb_files import as_dict, history, read_wandb

from torchrl_wpo import fit


@pytest.fixture(autouse=True)
def fresh_client():
    """W&B reads its variables once in a process."""
    wandb.teardown()
    yield
    wandb.teardown()


def runs(folder):
    return [record.run for record in read_wandb(folder) if record.HasField("run")]


def logged_config(folder):
    records = read_wandb(folder)
    first = [item for record in records for item in record.run.config.update]
    return as_dict(first + [item for record in records for item in record.config.update])


class Starts(Exception):
    """Raised in place of starting W&B."""


@pytest.mark.parametrize("host", [None, "https://wandb.example.invalid"])
def test_a_stored_login_is_found_for_the_host_that_wandb_uses(host, tmp_path, monkeypatch):
    """Only files are read: nothing is started."""

    def init(**options):
        raise Starts

    def log_in(url):
        wandb.sdk.lib.wbauth.write_netrc_auth(host=url, api_key="a" * 40)

    monkeypatch.setattr("wandb.init", init)
    monkeypatch.delenv("WANDB_MODE")
    monkeypatch.delenv("WANDB_API_KEY", raising=False)
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    monkeypatch.setenv("WANDB_CONFIG_DIR", str(tmp_path))
    if host:
        (tmp_path / "settings").write_text(f"[default]\nbase_url = {host}\n")
    log_in("https://other.example.invalid")
    assert "wandb login" in refusal(run, tmp_path / "run", *TINY, "logger=wandb")
    log_in(host or wandb.Settings().base_url)
    with pytest.raises(Starts):
        run(tmp_path / "run", *TINY, "logger=wandb")


def test_variables_are_honoured_unless_overridden_and_last_through_a_resume(tmp_path, monkeypatch):
    with monkeypatch.context() as shell:
        for name, value in {"PROJECT": "theirs", "NAME": "lost", "TAGS": "a,b"}.items():
            shell.setenv(f"WANDB_{name}", value)
        run(tmp_path, *TINY, "logger=wandb", "logger.name=mine")
    wandb.teardown()
    resume(tmp_path, "total_frames=400")
    found = {(each.project, each.display_name, tuple(each.tags)) for each in runs(tmp_path)}
    assert found == {("theirs", "mine", ("a", "b"))}


def test_a_sweep_over_algo_logs_the_whole_config_and_resumes_in_its_project(tmp_path, monkeypatch):
    parameters = {"algo": {"value": "npg"}, "algo.loss.max_kl": {"value": None}}
    (tmp_path / "sweep.yaml").write_text(yaml.safe_dump({"wandb_version": 1} | parameters))
    folder = tmp_path / "run"
    with monkeypatch.context() as agent:
        agent.setenv("WANDB_SWEEP_ID", "abc")
        agent.setenv("WANDB_PROJECT", "swept")
        agent.setenv("WANDB_SWEEP_PARAM_PATH", str(tmp_path / "sweep.yaml"))
        run(folder, "algo=npg", "algo.loss.max_kl=None", *TINY_ON_POLICY, "logger=wandb")
    config = logged_config(folder)
    assert (config["algo"], config["algo.loss.max_kl"], config["algo.gamma"]) == ("npg", None, 0.99)
    wandb.teardown()
    resume(folder, "total_frames=400")
    assert {each.project for each in runs(folder)} == {"swept"}


def test_the_config_names_a_factory_and_the_policy_is_an_artifact(tmp_path, monkeypatch):
    monkeypatch.setenv("WANDB_DATA_DIR", str(tmp_path / "data"))
    monkeypatch.setenv("WANDB_CACHE_DIR", str(tmp_path / "cache"))
    overrides = ["env.factory=toy_envs.Clock", "logger=wandb", "logger.artifact=true"]
    run(tmp_path / "run", *TINY, *overrides)
    assert "Clock" in logged_config(tmp_path / "run")["env"]["name"]
    (artifact,) = (r.artifact for r in read_wandb(tmp_path / "run") if r.HasField("artifact"))
    assert (artifact.type, [f.path for f in artifact.manifest.contents]) == (
        "model",
        ["policy.pt2"],
    )


def test_a_bad_variable_is_named(tmp_path, monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "sideways")
    assert "W&B" in refusal(run, tmp_path, *TINY, "logger=wandb")


def test_fit_logs_to_a_run_that_is_open_and_leaves_it_open(tmp_path):
    with wandb.init(dir=tmp_path) as theirs:
        fit(*TINY, "logger=wandb", folder=tmp_path / "run")
        assert wandb.run is theirs
        theirs.log({"after": 1})
    rows = history(read_wandb(tmp_path))
    assert [row.get("after", row["frames"]) for row in rows] == [100, 200, 300, 1]
    assert saved(tmp_path / "run")["progress"]["run_id"] == theirs.id


@pytest.mark.parametrize("variables", [{}, {"WANDB_SWEEP_ID": "sweep"}])
def test_two_seeds_of_one_trial_are_two_runs(variables, tmp_path, monkeypatch):
    trial = f"trial{len(variables)}"
    for name, value in (variables | {"WANDB_RUN_ID": trial}).items():
        monkeypatch.setenv(name, value)
    ids = []
    for seed in (0, 1):
        fit(*TINY, "logger=wandb", total_frames=100, seed=seed, folder=tmp_path / str(seed))
        (logged,) = {x.run_id for x in runs(tmp_path / str(seed))}
        assert logged == saved(tmp_path / str(seed))["progress"]["run_id"]
        ids.append(logged)
    assert ids[0] == trial != ids[1]


def test_a_dead_network_does_not_hold_up_a_requeue(tmp_path, monkeypatch):
    network_is_back, finish = threading.Event(), wandb.Run.finish
    monkeypatch.setattr(wandb.Run, "finish", lambda *_: network_is_back.wait())
    monkeypatch.setattr("torchrl_wpo.runs.loggers._PATIENCE", 0.1)
    warn = f"callbacks={__name__}.warn"
    try:
        with pytest.raises(SystemExit) as stop:
            run(tmp_path, *TINY, "logger=wandb", warn)
        assert (stop.value.code, newest(tmp_path)) == (128 + signal.SIGUSR2, 100)
    finally:
        network_is_back.set()
        monkeypatch.undo()
        finish(wandb.run)


def warn(report):
    os.kill(os.getpid(), signal.SIGUSR2)
