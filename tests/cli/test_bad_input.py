"""What is refused before training, and what stops it."""

import functools
import os
import sys

import pytest
from commands import (
    CLOCK,
    TINY,
    TINY_ON_POLICY,
    call,
    call_once,
    refusal,
    resume,
    run,
    run_evaluate,
    start,
)
from folders import newest
from omegaconf import OmegaConf

from torchrl_wpo import train

CUSTOM = ["policy=custom", "policy.parameters=[loc,scale]"]


@pytest.mark.parametrize(
    ("overrides", "named"),
    [
        ("env.name=Pendulm-v1", "Did you mean: `Pendulum`"),
        ("env.name=Pendulum-v9", "v9"),
        ("env.factory=nowhere.make", "env.factory=nowhere.make"),
        ("env.factory=toy_envs.Clock +env.kwargs.speed=1", "toy_envs.Clock"),
        ("algo=sac env.factory=gymnasium.make +env.kwargs.id=CartPole-v1", "gymnasium.make has"),
        ("+env.kwargs.gravity=1", "gravity"),
        ("env.kwargs.g=1", "+env.kwargs"),
        ("total_frame=5", "total_frame is not a config key"),
        ("algo.gama=0.9", "algo.gama is not a config key"),
        ("+algo.loss.sample=2", "algo.loss.sample is not a config key"),
        ("algo=wop", "wpo"),
        ("total_frames", "total_frames"),
        ("total_frames=-5", "total_frames=-5"),
        ("total_frames=many", "total_frames='many'"),
        ("total_frames=1.5", "total_frames=1.5"),
        ("total_frames=true", "total_frames=True"),
        ("algo.batch_size=0", "algo.batch_size=0"),
        ("algo.actor_hidden=[8,-1]", "algo.actor_hidden"),
        ("algo.critic_hidden=[]", "algo.critic_hidden"),
        ("algo.batch_size=1e12", "algo.batch_size"),
        ("+env.kwargs.g=abc", "'abc'"),
        ("algo.gamma=1.5", "algo.gamma=1.5"),
        ("algo.critic_bins=0", "algo.critic_bins=0"),
        ("algo.tau=2", "algo.tau=2"),
        ("algo.loss.alpha_init=0", "greater than 0"),
        ("algo.lr=nan", "algo.lr"),
        ("algo.loss.velocity=cubic", "velocity"),
        ("algo.loss.antithetic=true", "even num_samples"),
        ("algo.replay_size=1e13 total_frames=1e13", "memory"),
        ("device=cuda:99", "device=cuda:99"),
        ("device=cpu update.cuda_graph=true", "CUDA"),
        ("algo=sac env.name=CartPole-v1", "algo=wpo"),
        ("algo=trpo env.name=CartPole-v1 policy=cholesky", "policy=auto"),
        ("algo=q_npg env.name=Pendulum-v1", "discrete"),
        ("algo=q_npg env.name=CartPole-v1 algo.exact=true", "table"),
        ("algo=sac policy=mixture", "Gaussian"),
        (f"algo=q_npg {CLOCK} +env.kwargs.actions=several", "algo=trpo"),
        ("resume=nowhere", "no checkpoint"),
    ],
)
def test_refused_by_name_with_nothing_left_behind(overrides, named, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert named in refusal(call_once, train, *overrides.split())
    assert not [path for path in tmp_path.rglob("*") if path.is_file()]


def print_to_files(folder):
    for descriptor, name in ((1, "out"), (2, "err")):
        os.dup2(os.open(folder / name, os.O_WRONLY | os.O_CREAT), descriptor)


def test_a_refusal_is_one_line_and_a_failing_status(tmp_path):
    arguments = ["env.name=Pendulm-v1", f"hydra.run.dir={tmp_path / 'run'}"]
    process = start(*arguments, prepare=functools.partial(print_to_files, tmp_path))
    process.join()
    out, errors = ((tmp_path / name).read_text() for name in ("out", "err"))
    assert (process.exitcode, out, len(errors.splitlines())) == (1, "", 1)


@pytest.mark.parametrize(
    ("override", "extra"),
    [
        ("env.name=dm_control/cheetah-run", "dm_control"),
        ("collector=ray", "ray"),
        ("logger=tensorboard", "tensorboard"),
    ],
)
def test_a_missing_extra(override, extra, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, extra, None)  # it can then be neither found nor imported
    assert f"[{extra.replace('_', '-')}]" in refusal(run, tmp_path, *TINY, override)


def test_online_wandb_without_a_login(tmp_path, monkeypatch):
    for name in ("WANDB_MODE", "WANDB_API_KEY", "WANDB_IDENTITY_TOKEN_FILE"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("NETRC", str(tmp_path / "absent"))
    monkeypatch.setattr("wandb.init", pytest.fail)  # should the check break, nothing goes online
    assert "wandb login" in refusal(run, tmp_path, "logger=wandb")


def test_broken_yaml(tmp_path, monkeypatch):
    """An error that passed through the tests' cache of configs would count as the user's own."""
    monkeypatch.setattr(OmegaConf, "load", OmegaConf.load.__wrapped__)
    (tmp_path / "mine.yaml").write_text("seed: [1\n")
    assert "mine.yaml" in refusal(call, train, "--config-path", tmp_path, "--config-name", "mine")


def test_an_existing_run_is_left_as_it_was(trained):
    files = {path: path.read_bytes() for path in trained.rglob("*") if path.is_file()}
    assert "resume=" in refusal(run, trained, *TINY, "seed=1")
    assert "cannot change" in refusal(resume, trained, "algo.gamma=0.5")
    assert files == {path: path.read_bytes() for path in trained.rglob("*") if path.is_file()}
    assert resume(trained, "total_frames=400")["frames"] == 400


@pytest.mark.parametrize(
    ("fault", "base", "message"),
    [
        (
            "observation",
            TINY,
            "The observation 'observation' is not finite (NaN or infinity) at frame 237.",
        ),
        (
            "observation",
            ["algo=trpo", "+env.kwargs.actions=discrete", *TINY_ON_POLICY],
            "observation' is not finite (NaN or infinity) at frame 237.",
        ),
        ("reward", TINY, "The reward is not finite (NaN or infinity) at frame 237."),
        (
            "loss",
            [*TINY, "algo.batch_size=256", "algo.loss.loss_function=l2"],
            "is not finite (NaN or infinity) at frame 300.",
        ),
    ],
)
def test_a_nan_stops_the_run_and_reaches_no_checkpoint(fault, base, message, tmp_path):
    faulty = [
        CLOCK,
        f"+env.kwargs.fault={fault}",
        "+env.kwargs.fault_step=60",
        "checkpoint.interval=100",
    ]
    stopped = refusal(run, tmp_path, *base, *faulty)
    assert message in stopped
    assert fault in stopped
    assert newest(tmp_path) == 200


def test_a_misspelt_dm_control_task(tmp_path):
    pytest.importorskip("dm_control")
    assert "dm_control/cheetah-run?" in refusal(run, tmp_path, "env.name=dm_control/cheetah-runn")


def test_a_submodule_that_fails_to_import_shows_its_own_error(tmp_path, monkeypatch):
    (tmp_path / "my_lab").mkdir()
    (tmp_path / "my_lab/robots.py").write_text("import a_missing_simulator")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(ModuleNotFoundError, match="a_missing_simulator"):
        run(tmp_path / "run", "env.factory=my_lab.robots.make")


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


def test_an_export_that_cannot_be_written_is_one_line(trained):
    assert "/proc/policy.pt2" in refusal(run_evaluate, trained, "export=/proc/policy.pt2")
