"""Sizes that no machine holds, and sizes that follow the number of environments."""

import re
from itertools import pairwise

import pytest
from batched_envs import Drift
from commands import QUICK, TINY, refusal, run
from folders import config, metric
from manual import PAGES, text_of
from toy_envs import Clock

from torchrl_wpo import fit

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


def sizes_for(count, folder, *overrides):
    """The numbers that a run saves. It stops after its first batch."""
    fit(
        Drift(count, length=1),
        *QUICK,
        "log_interval=1",
        *overrides,
        folder=folder,
        callbacks=lambda _: True,
    )
    values = config(folder)
    numbers = values | values["algo"] | values["algo"]["loss"]
    return {key: x for key, x in numbers.items() if type(x) in (int, float) and x > 0}


@pytest.mark.parametrize(
    ("algo", "few", "usual"),
    [
        ("wpo", 8, {"total_frames": 5000, "frames_per_batch": 100, "updates_per_step": 1}),
        ("sac", 1, {"batch_size": 128, "n_steps": 1, "warmup_frames": 1000}),
        ("trpo", 8, {"total_frames": 100_000, "frames_per_batch": 2000, "fisher_fraction": 1}),
        ("ppo", 4, {"total_frames": 100_000, "frames_per_batch": 1000, "batch_size": 64}),
    ],
)
def test_a_few_copies_keep_the_usual_sizes(algo, few, usual, tmp_path):
    assert sizes_for(few, tmp_path, f"algo={algo}").items() >= usual.items()


def test_sizes_follow_the_copies_with_no_jump_and_no_warning(tmp_path, capfd):
    counts = [6, 12, 24, 48, 768, 1536, 10_000]
    sizes = [sizes_for(n, tmp_path / str(n), "algo.actor_hidden=[8]") for n in counts]
    assert not capfd.readouterr().err
    for (fewer, before), (more, after) in pairwise(zip(counts, sizes, strict=True)):
        for key in before.keys() - {"updates_per_step"}:
            assert 1 <= after[key] / before[key] <= (more / fewer) ** 1.25, key
        assert 2 <= round(after["updates_per_step"] * more, 6) <= 8
        assert after["frames_per_batch"] >= 2 * more * after["n_steps"]


def test_a_horizon_that_is_too_short_gets_a_warning(tmp_path, capfd):
    run(tmp_path, "algo=trpo", *MANY, "total_frames=1", "algo.frames_per_batch=2000")
    assert "only 8 of each environment's steps" in capfd.readouterr().err


class Counted(Drift):
    """It counts its steps. Its episodes' length is known only if it is declared."""

    def __init__(self, length, declared):
        super().__init__(16, length=length)
        self.steps = 0
        if declared:
            self.max_episode_length = length

    def _step(self, state):
        self.steps += 1
        return super()._step(state)


IDLE = ["progress=false", "algo.warmup_frames=1e6", "algo.actor_hidden=[]", "algo.replay_size=999"]


@pytest.mark.parametrize(("length", "declared"), [(100, True), (20, False)])
def test_evaluation_takes_a_tenth_of_a_default_run_at_most(length, declared, tmp_path):
    env = Counted(length, declared)
    result = fit(env, *IDLE, folder=tmp_path)
    training, evaluations = result.frames // 16, len(metric(tmp_path, "eval/return"))
    assert env.steps - training == evaluations * length <= training / 10
    assert evaluations == {100: 1, 20: 3}[length]
    assert 0 <= result.frames - config(tmp_path)["total_frames"] < 128


def test_a_length_or_an_interval_that_the_user_gives_is_kept(tmp_path):
    assert fit(Counted(20, True), *IDLE, total_frames=1280, folder=tmp_path / "a").frames == 1280
    assert len(metric(tmp_path / "a", "eval/return")) == 1
    fit(Counted(20, True), *IDLE, "eval.interval=640", total_frames=1280, folder=tmp_path / "b")
    assert len(metric(tmp_path / "b", "eval/return")) == 2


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


def test_evaluating_a_task_that_never_ends_costs_a_few_times_its_training(tmp_path):
    made = []
    make = lambda: made.append(Clock(length=10**9)) or made[-1]  # noqa: E731
    result = fit(make, *IDLE, folder=tmp_path)
    assert result.metrics["eval/episode_length"] == result.frames / 4
    assert sum(env.steps for env in made) - result.frames <= 3 * result.frames
    assert fit(make, resume=tmp_path, total_frames=6000).eval_return == result.eval_return
