"""Sizes that no machine holds, and sizes that follow the number of environments."""

import re

import pytest
from commands import QUICK, TINY, refusal, run
from folders import config
from manual import PAGES, text_of

MANY = ["env.factory=batched_envs.Drift", "+env.kwargs.count=256", *QUICK[:2]]
# The option of a group that a key belongs to, where the default does not have the key.
OPTIONS = {
    "algo.critic_steps": "algo=trpo",
    "algo.epochs": "algo=ppo",
    "collector.workers": "collector=sync",
    "network.memory_size": "network=gru",
    "network.sequence_length": "network=gru",
    "policy.num_components": "policy=mixture",
}
LISTS = ("algo.actor_hidden", "algo.critic_hidden", "network.channels")


def stated_limits():
    """The manual's table of the largest value of each key."""
    (page,) = (page for page in PAGES if "| Limit | Keys |" in text_of(page))
    rows = re.findall(r"^\| ([\d,]+) \| (`.*) \|$", text_of(page), re.MULTILINE)
    return {key: int(n.replace(",", "")) for n, keys in rows for key in re.findall("`(.*?)`", keys)}


LIMITS = {"env.frame_stack": 1000, "network.sequence_length": 10_000} | stated_limits()


@pytest.mark.parametrize("key", LIMITS)
def test_a_size_above_the_manuals_limit_is_refused_with_its_key_and_that_limit(key, tmp_path):
    value = f"[8,{LIMITS[key] + 1}]" if key in LISTS else LIMITS[key] + 1
    message = refusal(run, tmp_path / "run", OPTIONS.get(key, "algo=wpo"), f"{key}={value}")
    assert key in message
    assert str(LIMITS[key]) in re.findall(r"\d+", message.replace(",", ""))


def test_a_layer_with_too_many_weights_is_refused_by_its_key(tmp_path):
    message = refusal(run, tmp_path / "run", *TINY, "algo.critic_hidden=[100000,100000]")
    assert "algo.critic_hidden" in message
    assert "limit" in message


@pytest.mark.parametrize("algo", ["wpo", "trpo"])
def test_settings_for_a_few_environments_get_a_warning_that_names_the_preset(algo, tmp_path, capfd):
    one_batch = [f"algo={algo}", *MANY, "total_frames=1"]
    run(tmp_path / "plain", *one_batch, "++env.kwargs.count=1024")
    assert "preset=many_envs" in capfd.readouterr().err
    run(tmp_path / "preset", *one_batch, "preset=many_envs")
    assert not capfd.readouterr().err
    assert config(tmp_path / "preset")["algo"]["frames_per_batch"] % 256 == 0


def test_values_that_follow_the_environments_are_saved_as_numbers(tmp_path):
    sizes = ["total_frames=8*envs", "algo.warmup_frames=2*envs", "algo.batch_size=16"]
    assert (
        run(tmp_path, *TINY, *MANY, "preset=many_envs", *sizes, "algo.updates_per_step=2/envs")[
            "frames"
        ]
        == 8 * 256
    )
    algo = config(tmp_path)["algo"]
    assert (algo["warmup_frames"], algo["updates_per_step"]) == (512, 2 / 256)


def test_sizes_that_are_absurd_only_together_are_refused_by_their_keys(tmp_path):
    sizes = ["algo.batch_size=100000", "algo.loss.num_samples=100000"]
    assert re.search("batch_size.*num_samples", refusal(run, tmp_path, *TINY, *sizes))


@pytest.mark.parametrize("text", ["envs", "envs*8", "0.5*envs", "8/envs"])
def test_another_form_of_a_value_for_each_environment_is_shown_the_right_one(text, tmp_path):
    message = refusal(run, tmp_path, *TINY, f"total_frames={text}")
    assert f"total_frames={text} " in message
    assert "8*envs" in message


def test_a_value_for_each_environment_is_checked_once_it_is_known(tmp_path):
    """The limit on algo.updates_per_step is 10,000. The run ends with its warm-up."""
    sizes = ["total_frames=1e3*envs", "algo.updates_per_step=20000/envs"]
    run(tmp_path, *TINY, *sizes, "eval.interval=100", "stop.eval_return=-1e9")
    values = config(tmp_path)
    assert (values["total_frames"], values["algo"]["updates_per_step"]) == (4000, 5000)
