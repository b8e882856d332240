"""The choice between one natural step on each batch and many steps on minibatches."""

import pytest
import yaml
from commands import QUICK, TINY_TRPO, refusal, resume, run
from folders import metric
from gymnasium import spaces
from toy_envs import Clock

from torchrl_wpo import NPGLoss

ONE_STEP = {"epochs": 1, "batch_size": None, "actor_hidden": [64, 64]}
ONE_STEP |= {"fisher": "exact", "regression": None}
MANY_STEPS = ONE_STEP | {"epochs": 4, "batch_size": 1000, "actor_hidden": [256, 256]}
MANY_STEPS |= {"regression": "npg"}
KFAC = ONE_STEP | {"epochs": 4, "batch_size": 250, "fisher": "kfac"}


def with_actions(count):
    env = Clock()
    env.action_space = spaces.Box(-1, 1, (count,))
    return env


def task(actions):
    return [
        "algo=trpo",
        *QUICK,
        f"env.factory={__name__}.with_actions",
        f"+env.kwargs.count={actions}",
    ]


def recipe(folder):
    algo = yaml.safe_load((folder / "config.yaml").read_text())["algo"]
    return {key: (algo | algo["loss"])[key] for key in ONE_STEP}


@pytest.mark.parametrize(
    ("actions", "override", "expected"),
    [
        (15, "seed=0", ONE_STEP),
        (1, "algo.epochs=2", MANY_STEPS | {"epochs": 2}),
        (16, "algo.epochs=1", ONE_STEP),
        (16, "env.num_envs=126", ONE_STEP),
        (16, "algo.loss.max_kl=0.01", MANY_STEPS),
        (16, "algo.frames_per_batch=5*envs", MANY_STEPS | {"batch_size": 100}),
        (16, "algo.critic_steps=1", MANY_STEPS),
        (16, "algo.loss.fisher_fraction=0.5", MANY_STEPS | {"regression": None}),
        (16, "network=layer_norm", MANY_STEPS),
        (15, "algo=npg", KFAC),
        (16, "algo=npg", MANY_STEPS | {"fisher": "kfac", "regression": None}),
        (16, "algo=npg algo.loss.regression=npg", MANY_STEPS),
        (15, "algo=npg algo.loss.regression=npg", KFAC | {"fisher": "exact", "regression": "npg"}),
        (15, "algo=npg algo.epochs=1", ONE_STEP),
        (16, "algo.loss.fisher=kfac", MANY_STEPS | {"fisher": "kfac", "regression": None}),
        (15, "algo.batch_size=500", ONE_STEP | {"batch_size": 500}),
    ],
)
def test_what_chooses_the_recipe(actions, override, expected, tmp_path):
    run(tmp_path, *task(actions), "total_frames=1", *override.split())
    assert recipe(tmp_path) == expected


def test_many_actions_take_many_steps_and_pass_their_widths_on(before_each_call, tmp_path, capfd):
    sizes = []
    before_each_call(NPGLoss, "forward", lambda loss, rows: sizes.append(len(rows)))
    run(tmp_path / "old", *task(16), "total_frames=1")
    assert sizes == [1000] * 32
    assert recipe(tmp_path / "old") == MANY_STEPS
    assert "algo.epochs=4, with a natural step for every 1,000 rows" in capfd.readouterr().out
    tuned = ["algo.epochs=1", "algo.frames_per_batch=100", f"init_from='{tmp_path / 'old'}'"]
    run(tmp_path / "new", *task(16), "total_frames=1", *tuned)
    assert recipe(tmp_path / "new") == ONE_STEP | {"actor_hidden": [256, 256]}


@pytest.mark.parametrize(
    ("actions", "override", "damping"),
    [(15, "seed=0", 0.1), (16, "seed=0", 1), (16, "algo.loss.damping=0.1", 0.1)],
)
def test_many_actions_damp_npg_more_also_when_it_resumes(
    actions, override, damping, before_each_call, tmp_path
):
    seen = set()
    before_each_call(NPGLoss, "forward", lambda loss, rows: seen.add(loss.damping))
    options = "algo=npg", "algo.frames_per_batch=100", override
    run(tmp_path, *task(actions), *options, "total_frames=100")
    resume(tmp_path, "total_frames=200")
    assert seen == {damping}


def test_one_width_can_be_set_and_its_command_repeated(tmp_path):
    command = [*TINY_TRPO, "algo.actor_hidden.0=32", "algo.loss.regression=auto"]
    run(tmp_path, *command)
    assert resume(tmp_path, *command, "total_frames=400")["frames"] == 400
    assert recipe(tmp_path) == ONE_STEP | {"actor_hidden": [32, 64]}
    assert "cannot change" in refusal(resume, tmp_path, "algo.actor_hidden.1=32")


def test_a_geometric_schedule_counts_batches_and_not_their_steps(tmp_path):
    options = ["algo=npg", "algo.schedule=geometric", "algo.gamma=0.5", "algo.epochs=3"]
    run(tmp_path, *TINY_TRPO, *options, "algo.actor_hidden=[8]")
    first, second, _ = (size for _, size in metric(tmp_path, "train/step_size"))
    assert second == pytest.approx(2 * first)


@pytest.mark.parametrize("override", ["algo.lr=2*envs", "algo.epochs=2*envs"])
def test_only_sizes_follow_the_copies(override, tmp_path):
    assert "is not valid" in refusal(run, tmp_path, *TINY_TRPO, override)
