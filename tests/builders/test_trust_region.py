"""The limit on the divergence that a run of TRPO takes, when its config says ``auto``."""

import json

import pytest
from commands import TINY_ON_POLICY, metric, run

SIGNS = "env.factory=action_envs.Signs"


@pytest.mark.parametrize(
    ("overrides", "limit"),
    [
        (["env.name=Acrobot-v1"], 0.01),  # one choice, of three classes
        (["env.name=Pendulum-v1"], 0.01),
        ([SIGNS, "+env.kwargs.kind=hybrid"], 0.02),
        ([SIGNS, "+env.kwargs.kind=nested"], 0.025),
        ([SIGNS, "+env.kwargs.kind=nested", "algo.loss.max_kl=0.004"], 0.004),
    ],
)
def test_the_limit_grows_with_the_actions_entries(overrides, limit, tmp_path):
    run(tmp_path, "algo=trpo", *TINY_ON_POLICY, *overrides)
    chosen = json.loads((tmp_path / "chosen.json").read_text())
    assert chosen["algo"]["loss"]["max_kl"] == limit
    assert limit / 2 < max(kl for _, kl in metric(tmp_path, "train/kl")) <= limit
