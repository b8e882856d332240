"""The presets. That of the paper has a clipped Gaussian and networks of its own."""

import numpy as np
import pytest
import torch
from commands import TINY, refusal, resume, run
from folders import actor_weights, config, copy_at, metric, replay

from torchrl_wpo import load

PAPER = ["preset=paper", *TINY]


def test_the_paper_preset_trains_with_kl_penalties_and_resumes(tmp_path):
    run(tmp_path, *PAPER)
    assert resume(tmp_path, "total_frames=400")["frames"] == 400
    loss = config(tmp_path)["algo"]["loss"]
    assert (loss["entropy_bonus"], loss["bootstrap"]) == (False, "max")
    assert loss["kl_mean_weight"] * loss["num_samples"] == pytest.approx(np.log(2), abs=1e-3)
    assert loss["kl_scale_weight"] * loss["num_samples"] == 10_000
    assert metric(tmp_path, "train/kl_mean")[-1][1] > 0
    assert not torch.equal(actor_weights(tmp_path), actor_weights(tmp_path, 0))


def test_the_first_policy_is_a_gaussian_of_half_the_radius_that_is_clipped(tmp_path):
    run(tmp_path / "run", *PAPER)
    policy = load(copy_at(tmp_path / "run", 0, tmp_path / "start"))
    torques = policy.predict(np.ones((4000, 3)), deterministic=False)
    assert np.abs(torques).max() == 2
    assert (np.abs(torques) < 1).mean() == pytest.approx(0.683, abs=0.03)
    assert replay(tmp_path / "run")["action"].abs().max() > 1


def test_the_critic_gives_no_velocity_beyond_the_bounds(tmp_path, monkeypatch):
    monkeypatch.setattr(torch, "randn", lambda shape, **options: torch.full(shape, 9.0, **options))
    run(tmp_path, *PAPER)
    assert {rate for _, rate in metric(tmp_path, "train/energy_rate")} == {0}


@pytest.mark.parametrize("preset", ["paper", "fast", "sample_efficient"])
def test_no_value_of_a_preset_is_refused_as_if_the_user_had_set_it(preset, tmp_path):
    own = ["algo.loss.loss_function=l2", "algo.optimizer={_target_:torch.optim.SGD,lr:0.01}"]
    assert run(tmp_path, f"preset={preset}", *TINY, *own, "total_frames=1")["frames"] > 0


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["env.wrappers=[gymnasium.wrappers.ClipAction]"], "policy=clipped needs bounded actions"),
        (["algo.critic_normalization=none"], "would have no effect"),
    ],
)
def test_what_does_not_suit_the_paper_preset_is_refused(overrides, message, tmp_path):
    assert message in refusal(run, tmp_path, *PAPER, *overrides)
