"""What the caller gives and has set arrives as it is, and stays as it was."""

import subprocess
import sys

import gymnasium as gym
import numpy as np
import pytest
import torch
from commands import TINY, TINY_ON_POLICY, TINY_TRPO
from folders import actor_weights, config
from toy_envs import Clock

from torchrl_wpo import fit, load

GIVEN = []


class Keyed(Clock):
    def __init__(self, rules):
        super().__init__()
        GIVEN.append(dict(rules))
        rules.pop("wage", None)


@pytest.mark.parametrize(
    "rules", [{"wage": 3, "tax": 1}, {0: -1, 3: 10}, {"a.b": {1.5: [2]}, "wage": {}}, {}], ids=str
)
def test_each_copy_gets_its_keywords_as_they_were_given(rules, tmp_path):
    GIVEN.clear()
    fit(Keyed, *TINY, **{"env.kwargs": {"rules": rules}}, folder=tmp_path)
    fit(resume=tmp_path, total_frames=400)
    assert len(GIVEN) > 8
    assert all(own == rules for own in GIVEN)
    assert config(tmp_path)["env"]["kwargs"] == {"rules": rules}


@pytest.fixture
def float64():
    yield lambda: torch.set_default_dtype(torch.float64)
    torch.set_default_dtype(torch.float32)


@pytest.mark.parametrize(
    "overrides",
    [
        [*TINY, "total_frames=600", "algo.updates_per_step=0.5"],  # so that the range moves
        [*TINY, "algo.critic_bins=1", "algo.updates_per_step=1"],
        [*TINY, "env.name=CartPole-v1"],
        [*TINY, "policy=cholesky", "algo.n_steps=3", "algo.critic_normalization=batch"],
        [*TINY, "policy=mixture", "network=gru", "algo.search_frames=200"],
        [*TINY, "network.critic._target_=torch.nn.Linear", "update.compile=true"],
        TINY_TRPO,
        [*TINY_TRPO, "network=lstm", "algo.epochs=2"],
        ["algo=ppo", *TINY_ON_POLICY],
        ["algo=q_npg", *TINY_ON_POLICY],
        ["algo=log_linear_npg", *TINY_ON_POLICY, "algo.exact=true", "total_frames=3"],
        ["algo=log_linear_npg", *TINY_ON_POLICY, "algo.sampler=paper", "env.name=CartPole-v1"],
    ],
    ids=lambda overrides: " ".join(x for x in overrides if x not in TINY + TINY_ON_POLICY),
)
def test_it_trains_in_a_program_whose_default_is_float64(overrides, float64, compiled, tmp_path):
    float64()
    fit(*overrides, folder=tmp_path)
    assert torch.get_default_dtype() == torch.float64
    assert not torch.equal(actor_weights(tmp_path), actor_weights(tmp_path, 0))
    policy, env = load(tmp_path), gym.make(config(tmp_path)["env"]["name"])
    assert env.action_space.contains(policy.predict(env.reset(seed=0)[0]))
    assert np.isfinite(policy.evaluate()).all()
    assert policy.export(tmp_path / "policy.pt2")


def test_importing_the_package_hooks_no_module():
    program = (
        "import torch, torchrl.objectives; module = torch.nn.modules.module\n"
        "hooks = [x for name, x in vars(module).items() if name.endswith('_hooks')]\n"
        "before = sum(map(len, hooks)); import torchrl_wpo.modules, torchrl_wpo.train\n"
        "assert hooks and sum(map(len, hooks)) == before"
    )
    subprocess.run([sys.executable, "-c", program], check=True)
