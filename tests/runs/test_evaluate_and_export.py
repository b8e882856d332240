"""The evaluate command, and the exports that it writes."""

import io
import pathlib
import subprocess
import sys

import gymnasium as gym
import pytest
import torch
import yaml
from commands import CLOCK, TINY, TINY_ON_POLICY, TINY_TRPO, refusal, run, run_evaluate
from folders import checkpoints, config, members, result, write_members

from torchrl_wpo import load


def test_evaluate_repeats_the_runs_own_figure(trained, capsys):
    done = result(trained)
    run_evaluate(trained)
    figure = f"return {done['eval_return']:.2f} ± {done['eval_return_std']:.2f}"
    assert figure in capsys.readouterr().out
    run_evaluate(trained, "episodes=13")
    assert "13 episodes" in capsys.readouterr().out
    assert "no checkpoint" in refusal(run_evaluate, trained / "metrics")


def random_observations(env, count):
    """A batch as ``predict`` takes it, and as an export does."""
    if env["factory"] == "toy_envs.Point":
        x, time = torch.randn(count, 2), torch.randn(count, 1)
        return {"body": {"x": x}, "time": time}, [x, time]
    space = gym.vector.utils.batch_space(gym.make(env["name"]).observation_space, count)
    space.seed(0)
    batch = space.sample()
    return batch, [torch.as_tensor(batch)]


@pytest.mark.parametrize(
    "overrides",
    [
        [*TINY, CLOCK, "policy=cholesky"],
        [*TINY, "policy=mixture"],
        [*TINY, "policy=beta"],
        [*TINY, "env.factory=toy_envs.Point"],
        [*TINY_TRPO, "policy=cholesky"],
        ["algo=ppo", *TINY_ON_POLICY],
        [*TINY_TRPO, "env.name=CartPole-v1"],
        ["algo=q_npg", *TINY_ON_POLICY],
    ],
)
def test_the_exported_policy_acts_as_the_trained_one(overrides, short_stacks, tmp_path):
    run(tmp_path, *overrides)
    run_evaluate(tmp_path, "export=true", "trust=true")
    policy, exported = load(tmp_path), torch.export.load(tmp_path / "policy.pt2").module()
    for count in (1, 5):
        observations, arrays = random_observations(config(tmp_path)["env"], count)
        torch.testing.assert_close(exported(*arrays), torch.as_tensor(policy.predict(observations)))


def test_the_export_runs_with_torch_alone(trained, tmp_path):
    run_evaluate(trained, f"export={tmp_path / 'out/mine.pt2'}")
    code = (
        "import sys; sys.modules.update(torchrl=None, tensordict=None, torchrl_wpo=None);"
        "import torch;"
        "print(torch.export.load('out/mine.pt2').module()(torch.ones(1, 3)).item())"
    )
    printed = subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, text=True)
    assert float(printed) == pytest.approx(load(trained).predict([1, 1, 1]).item(), abs=1e-6)


class Touch:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return pathlib.Path.touch, (self.path,)


def test_a_strangers_pickle_is_not_run(trained, tmp_path):
    path, payload = checkpoints(trained)[300], io.BytesIO()
    torch.save(Touch(tmp_path / "touched"), payload)
    files = members(path)
    write_members(path, files | {name: payload.getvalue() for name in files if "agent" in name})
    assert "cannot be loaded" in refusal(run_evaluate, trained)
    assert not (tmp_path / "touched").exists()


@pytest.mark.parametrize(
    ("section", "values", "message"),
    [
        ("env", {"factory": "planted.make"}, "trust=true"),
        ("env", {"name": "planted:Pendulum-v1"}, "trust=true"),
        (
            "policy",
            {
                "name": "custom",
                "head": "planted.head",
                "distribution": "planted.D",
                "parameters": ["x"],
            },
            "trust=true",
        ),
        ("env", {"_target_": "planted.make"}, "not a config key"),
        ("env", {"kwargs": {"extra": {"_target_": "planted.make"}}}, "extra"),
    ],
)
def test_a_strangers_config_imports_nothing(
    section, values, message, trained, tmp_path, monkeypatch
):
    (tmp_path / "planted.py").touch()
    monkeypatch.syspath_prepend(tmp_path)
    cfg = config(trained)
    cfg[section].update(values)
    (trained / "config.yaml").write_text(yaml.safe_dump(cfg))
    assert message in refusal(run_evaluate, trained)
    assert "planted" not in sys.modules
