"""A network that an earlier version pickled may name a module that has since gone."""

import sys
import types

import numpy as np
from commands import TINY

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
