"""What an earlier version stored may name a module that has since gone."""

import sys
import types

import numpy as np
import pytest
from commands import TINY, resume

from torchrl_wpo import fit, load
from torchrl_wpo.modules import BatchNormCritic


def test_an_encoder_that_was_made_with_an_old_module_loads(tmp_path, monkeypatch):
    old = types.ModuleType("torchrl_wpo.trainers.policies")
    old.Mlp = BatchNormCritic.__base__
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, old.__name__, old)
        encoder = lambda size: old.Mlp([size, 4], None)  # noqa: E731
        trained = fit("Pendulum-v1", *TINY, encoder=encoder, folder=tmp_path).policy
    assert old.__name__.encode() in (tmp_path / "encoder.pkl").read_bytes()
    observation = np.float32([1, 0, 2])
    assert load(tmp_path, trust=True).predict(observation) == trained.predict(observation)


@pytest.mark.parametrize("module", ["trainers.policies", "builders.families.gaussian"])
def test_a_config_that_names_an_old_module_resumes(module, tmp_path):
    path = "torchrl_wpo.modules.distributions.diagonal_normal"
    policy = {"head": "toy_envs.head", "distribution": path, "parameters": ["loc", "scale"]}
    fit("Pendulum-v1", *TINY, "policy=custom", policy=policy, folder=tmp_path)
    config = tmp_path / "config.yaml"
    config.write_text(config.read_text().replace("modules.distributions", module))
    assert resume(tmp_path, "total_frames=400")["frames"] == 400
