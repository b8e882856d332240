"""Compilers that fail, sizes that no machine holds, and many environments."""

import json
import logging
import re
from pathlib import Path

import pytest
import yaml
from commands import QUICK, TINY, TINY_ON_POLICY, build, refusal, reopened, run, run_evaluate

from torchrl_wpo.config.limits import LIMITS
from torchrl_wpo.trainers.steppers import update

CUSTOM = ["policy=custom", "policy.parameters=[loc,scale]"]
MANY = ["env.factory=batched_envs.Drift", "+env.kwargs.count=256", *QUICK[:2]]


def test_auto_goes_on_without_a_compiler_that_fails_and_says_so(tmp_path, monkeypatch, capfd):
    def broken(graph, inputs):
        raise RuntimeError("Python.h: No such file or directory\n" + "more\n" * 100)

    monkeypatch.setattr("torchrl_wpo._private.compile_graph", broken)
    monkeypatch.setattr(update, "_UPDATES_WORTH_COMPILING", 1)
    run(tmp_path, *TINY, "update.compile=auto")
    errors = capfd.readouterr().err
    assert errors.count("cannot be compiled") == 1
    assert len(errors.splitlines()) < 4
    assert json.loads((tmp_path / "chosen.json").read_text())["update"]["compile"] is False


def test_a_bug_is_not_taken_for_a_compiler_that_fails(tmp_path, monkeypatch):
    monkeypatch.setattr("torchrl_wpo._private.compile_graph", lambda graph, inputs: graph.slip)
    monkeypatch.setattr(update, "_UPDATES_WORTH_COMPILING", 1)
    with pytest.raises(AttributeError, match="slip"):
        run(tmp_path, *TINY, "update.compile=auto")


def test_a_run_records_what_auto_chose_and_keeps_the_word(tmp_path):
    run(tmp_path, *TINY, "device=auto")
    text = (tmp_path / "chosen.json").read_text()
    assert "auto" not in text
    assert (json.loads(text)["policy"], json.loads(text)["eval"]["max_steps"]) == ("gaussian", 10)
    assert yaml.safe_load((tmp_path / "config.yaml").read_text())["device"] == "auto"


@pytest.mark.parametrize(
    "setting",
    [
        "algo.loss.num_samples=1e9",
        "algo.n_steps=1e9",
        "algo.frames_per_batch=1e9",
        "algo.critic_bins=1e9",
        "algo.batch_size=1e9",
        "algo.actor_hidden=[8,1000000000]",
        "algo.critic_hidden=[100000,100000]",
        "eval.episodes=1e9",
        "env.num_envs=1e6",
    ],
)
def test_an_absurd_size_is_refused_by_its_key(setting, tmp_path):
    message = refusal(run, tmp_path / "run", *TINY, setting)
    assert setting.partition("=")[0] in message
    assert "limit" in message


def test_the_manual_states_every_limit():
    text = (Path(__file__).parents[2] / "docs/scaling.md").read_text()
    rows = re.findall(r"^\| ([\d,]+) \| (`.*) \|$", text, re.MULTILINE)
    assert {int(n.replace(",", "")): re.findall("`(.*?)`", keys) for n, keys in rows} == LIMITS


def test_a_kl_penalty_on_a_custom_policy_that_is_not_gaussian_is_refused_at_once(tmp_path):
    policy = ["policy.head=toy_envs.head", "policy.distribution=torch.distributions.Laplace"]
    overrides = [*CUSTOM, *policy, "algo.loss.kl_mean_weight=1"]
    assert "Gaussian" in refusal(run, tmp_path, *TINY, *overrides)
    assert not (tmp_path / "checkpoints").exists()


@pytest.mark.parametrize("head", ["unfinished_head", "failing_head"])
def test_a_bug_in_a_users_head_keeps_its_traceback(head, tmp_path):
    policy = [f"policy.head=toy_envs.{head}", "policy.distribution=torch.distributions.Normal"]
    with pytest.raises(Exception, match="their own bug") as caught:
        run(tmp_path, *TINY, *CUSTOM, *policy)
    assert "toy_envs.py" in str(caught.getrepr(style="short"))


def test_an_export_that_cannot_be_written_is_one_line(tmp_path):
    run(tmp_path, "algo=trpo", *TINY_ON_POLICY, "total_frames=100")
    assert "/proc/policy.pt2" in refusal(run_evaluate, tmp_path, "export=/proc/policy.pt2")


@pytest.mark.parametrize("algo", ["wpo", "trpo"])
def test_settings_for_a_few_environments_get_a_warning_that_names_the_preset(
    algo, tmp_path, caplog
):
    logger = logging.getLogger("torchrl_wpo")
    logger.addHandler(caplog.handler)
    build(tmp_path, f"algo={algo}", *MANY, "++env.kwargs.count=1024").make_collector(0)
    assert "preset=many_envs" in caplog.text
    caplog.clear()
    training = build(tmp_path, f"algo={algo}", *MANY, "preset=many_envs")
    training.make_collector(0)
    logger.removeHandler(caplog.handler)
    assert not caplog.text
    assert training.cfg.algo.frames_per_batch % 256 == 0


def test_values_that_follow_the_environments_are_saved_as_numbers(tmp_path):
    sizes = ["total_frames=8*envs", "algo.warmup_frames=2*envs", "algo.batch_size=16"]
    assert (
        run(tmp_path, *TINY, *MANY, "preset=many_envs", *sizes, "algo.updates_per_step=2/envs")[
            "frames"
        ]
        == 8 * 256
    )
    algo = yaml.safe_load((tmp_path / "config.yaml").read_text())["algo"]
    assert (algo["warmup_frames"], algo["updates_per_step"]) == (512, 2 / 256)


def test_the_copies_of_a_stateless_environment_start_apart(tmp_path):
    overrides = ["env.factory=batched_envs.pendulums", "+env.kwargs.count=20", "algo=trpo"]
    batch = build(tmp_path, *overrides, "env.observations=[th]").make_collector(0).sample()
    assert len(batch["observation_0"][:, 0].unique()) == 20


def test_sizes_that_are_absurd_only_together_are_refused_by_their_keys(tmp_path):
    sizes = ["algo.batch_size=100000", "algo.loss.num_samples=100000"]
    assert re.search("batch_size.*num_samples", refusal(run, tmp_path, *TINY, *sizes))


@pytest.mark.parametrize("text", ["envs", "envs*8", "0.5*envs", "8/envs"])
def test_another_form_of_a_value_for_each_environment_is_shown_the_right_one(text, tmp_path):
    message = refusal(run, tmp_path, *TINY, f"total_frames={text}")
    assert f"total_frames={text} " in message
    assert "8*envs" in message


def test_a_value_for_each_environment_is_checked_once_it_is_known(tmp_path):
    cfg = build(tmp_path, *TINY, "total_frames=1e3*envs", "algo.updates_per_step=20000/envs").cfg
    assert (cfg.total_frames, cfg.algo.updates_per_step) == (4000, 5000)


def test_a_batch_that_overflows_the_replay_gets_a_warning(tmp_path, capfd):
    run(tmp_path, *TINY, "algo.replay_size=50", "total_frames=100")
    assert "never learned from" in capfd.readouterr().err


def test_vmas_trains_with_the_preset_and_its_info_is_not_observed(tmp_path):
    pytest.importorskip("vmas")
    keywords = "+env.kwargs={scenario:navigation,num_envs:8,n_agents:1,max_steps:10}"
    overrides = ["env.factory=torchrl.envs.VmasEnv", keywords, "total_frames=64*envs", *QUICK[:2]]
    run(tmp_path, "algo=trpo", "preset=many_envs", *overrides)
    assert [leaf.name for leaf in reopened(tmp_path).envs.spaces.leaves] == ["agents.observation"]
