"""The real mjlab, on a CPU. It pins its own MuJoCo, so ``.ci/run`` installs it last."""

import runpy
import sys
from pathlib import Path

import numpy as np
import pytest
from commands import NO_UPDATES
from folders import replay, result
from torchrl.envs import MJLabEnv

from torchrl_wpo import fit

pytest.importorskip("mjlab")
TASK = "Mjlab-Cartpole-Balance"


def ten_steps_long():
    import mjlab.tasks  # noqa: F401
    from mjlab.tasks.registry import load_env_cfg

    cfg = load_env_cfg(TASK)
    cfg.scene.num_envs, cfg.episode_length_s = 2, 9.5 * cfg.decimation * cfg.sim.mujoco.timestep
    return cfg


def bare(cfg):
    from mjlab.envs import ManagerBasedRlEnv

    return ManagerBasedRlEnv(cfg, "cpu")


@pytest.mark.parametrize(
    ("make", "gives_last"),
    [
        (lambda cfg: MJLabEnv(TASK, cfg=cfg, device="cpu"), True),
        (lambda cfg: MJLabEnv(TASK, cfg=cfg, device="cpu", native_autoreset=True), False),
        (bare, False),
    ],
)
def test_its_curriculum_sees_each_episode_once(make, gives_last, tmp_path):
    from mjlab.managers import CurriculumTermCfg

    lengths, cfg = [], ten_steps_long()

    def curriculum(env, env_ids):
        lengths.append(int(env.episode_length_buf[env_ids].max()))

    cfg.curriculum = {"lengths": CurriculumTermCfg(func=curriculum)}
    sizes = ["total_frames=70", "algo.frames_per_batch=70", "algo.normalize_observations=false"]
    policy = fit(make(cfg), *NO_UPDATES, *sizes, folder=tmp_path).policy
    assert np.trim_zeros(lengths, "f")[:4] == [10, 10, 10, 5]  # the evaluation ends the fourth

    rows = replay(tmp_path)
    ended = rows[rows["next", "done"][:, 0]]
    assert len(ended) == 6
    assert not ended["next", "terminated"].any()
    assert (ended["next", "observation"] != ended["observation"]).any() == gives_last
    assert policy.export(tmp_path / "policy.pt2") == ["actor"]


def test_the_example_trains(tmp_path, monkeypatch):
    example = Path(__file__).parents[2] / "examples/mjlab_cartpole.py"
    small = ["total_frames=100", "+env.kwargs.num_envs=4", "eval.max_steps=5"]
    monkeypatch.setattr(sys, "argv", [str(example), *small, "algo.frames_per_batch=100"])
    monkeypatch.chdir(tmp_path)
    runpy.run_path(str(example), run_name="__main__")
    (folder,) = tmp_path.glob("outputs/*/*")
    assert result(folder)["frames"] == 100
