"""Our losses and stepper in TorchRL's own trainers, and the installed package."""

import os
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
import torch
from commands import TINY, plain_hydra, without_torchrls_notice
from folders import config, metric, result
from pipelines import family_actor, weights
from torchrl.collectors import Collector
from torchrl.envs import GymEnv
from torchrl.modules import ValueOperator
from torchrl.trainers import Trainer

from torchrl_wpo import NPGLoss
from torchrl_wpo.trainers import LineSearchStepper

ROOT = Path(__file__).parents[2]
SCRIPT = """
import sys, hydra, torch
from torchrl.trainers.algorithms.configs import *

@hydra.main(".", version_base="1.3")
def main(cfg):
    trainer = hydra.utils.instantiate(cfg.trainer)
    actor = trainer.loss_module.actor_network
    before = torch.nn.utils.parameters_to_vector(actor.parameters()).clone()
    trainer.train()
    moved = (torch.nn.utils.parameters_to_vector(actor.parameters()) != before).any()
    print("RESULT", type(trainer.loss_module).__name__, bool(moved))

for arguments in sys.argv[1:]:
    sys.argv[1:] = arguments.split()
    main()
"""
APPLICATION = """
import sys, torchrl, torchrl.objectives
before = set(sys.modules)
import torchrl_wpo
print({"hydra", "wandb", "gymnasium"} & set(sys.modules) - before)

import hydra, torchrl_wpo.trainers.torchrl_configs
hydra.main(".", "app", version_base="1.3")(lambda cfg: print(cfg.loss._target_))()
"""
CONFIG = """
defaults:
  - env@environment: gym
  - model@actor: tanh_normal
  - model@critic: value
  - network@actor.network: mlp
  - network@critic.network: mlp
  - collector@collector: sync
  - replay_buffer@replay: base
  - storage@replay.storage: lazy_tensor
  - sampler@replay.sampler: random
  - writer@replay.writer: round_robin
  - optimizer@optimizer: adam
  - target_net_updater@targets: soft
  - loss@loss: ALGO
  - trainer@trainer: ALGO
  - _self_
environment: {env_name: Pendulum-v1}
actor:
  network: {in_features: 3, out_features: 2, num_cells: [8]}
  in_keys: [observation]
  param_keys: [loc, scale]
  out_keys: [action]
  return_log_prob: true
collector:
  create_env_fn: ${environment}
  policy: ${actor}
  frames_per_batch: 50
  total_frames: 100
replay: {batch_size: 16, storage: {max_size: 50}}
"""
TRAINER = """
trainer:
  collector: ${collector}
  optimizer: ${optimizer}
  replay_buffer: ${replay}
  loss_module: ${loss}
  logger: null
  total_frames: 100
  optim_steps_per_batch: 2
  progress_bar: false
  enable_logging: false
  save_trainer_file: null
"""
SAC = """  target_net_updater: ${targets}
critic:
  network: {in_features: 4, out_features: 1, num_cells: [8]}
  in_keys: [observation, action]
  out_keys: [state_action_value]
loss:
  actor_network: ${actor}
  qvalue_network: ${critic}
  gamma: 0.9
  target_entropy: auto
  alpha_init: 1.0
  loss_function: l2
  delay_qvalue: true
  num_qvalue_nets: 2
"""
PPO = """critic:
  network: {in_features: 3, out_features: 1, num_cells: [8]}
  in_keys: [observation]
loss: {actor_network: "${actor}", critic_network: "${critic}", entropy_coeff: 0.01}
"""


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    """The environment of a Python that finds the package in a wheel, and not in the checkout."""
    folder = tmp_path_factory.mktemp("site")
    subprocess.run(
        [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", folder],
        cwd=ROOT,
        check=True,
    )
    with zipfile.ZipFile(next(folder.glob("*.whl"))) as wheel:
        wheel.extractall(folder)
    shipped = {path.relative_to(folder / "torchrl_wpo/conf") for path in folder.rglob("*.yaml")}
    assert shipped == {path.relative_to(ROOT / "conf") for path in ROOT.glob("conf/**/*.yaml")}
    return {**os.environ, "PYTHONPATH": str(folder)}


def python(folder, env, *arguments):
    return subprocess.check_output([sys.executable, *arguments], cwd=folder, env=env, text=True)


@plain_hydra
def test_a_stock_trainer_script_takes_our_losses(installed, tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    for algo, rest in (("sac", SAC), ("ppo", PPO)):
        (tmp_path / f"{algo}.yaml").write_text(CONFIG.replace("ALGO", algo) + TRAINER + rest)
    jobs = ["--config-name=sac loss=wpo", "--config-name=ppo loss=npg"]
    printed = python(tmp_path, installed, "script.py", *jobs)
    assert "RESULT WPOLoss True" in printed
    assert "RESULT NPGLoss True" in printed


@plain_hydra
def test_the_losses_import_no_trainers_library_and_reach_a_users_application(tmp_path):
    (tmp_path / "app.yaml").write_text("defaults:\n  - loss: null\n")
    (tmp_path / "app.py").write_text(APPLICATION)
    imported, target = python(tmp_path, os.environ, "app.py", "loss=wpo").splitlines()
    assert imported == "set()"
    assert target.startswith("torchrl_wpo.")


def test_the_wheels_command_writes_the_run_folder_and_shows_progress(installed, tmp_path):
    command = [sys.executable, "-m", "torchrl_wpo.train", *TINY, "progress=true"]
    done = subprocess.run(
        command, cwd=tmp_path, env=installed, capture_output=True, text=True, check=True
    )
    (folder,) = tmp_path.glob("outputs/*/*")
    assert "\nframes 300," in done.stdout
    assert "frame/s" in done.stderr
    assert "return=" in done.stderr
    assert "Warning" not in without_torchrls_notice(done.stderr)
    assert result(folder)["frames"] == 300
    assert result(folder)["eval_return"] == metric(folder, "eval/return")[-1][1] < 0
    assert [frames for frames, _ in metric(folder, "train/loss_qvalue")] == [200, 300]
    assert (folder / "learning_curve.png").read_bytes().startswith(b"\x89PNG")
    assert config(folder)["algo"]["name"] == "wpo"


@plain_hydra
def test_the_plugin_leaves_other_applications_alone(installed, tmp_path):
    (tmp_path / "app.yaml").write_text("loss: mse\n")
    (tmp_path / "app.py").write_text(
        "import hydra, sys\n"
        "hydra.main('.', 'app', '1.3')(lambda cfg: print(cfg.loss, 'torch' in sys.modules))()\n"
    )
    assert python(tmp_path, installed, "app.py", "loss=l1").strip() == "l1 False"


def test_the_line_search_is_a_stepper_for_a_stock_trainer():
    actor = family_actor("tanh", action_dim=1)
    loss, before = NPGLoss(actor, ValueOperator(torch.nn.Linear(3, 1))), weights(actor)
    collector = Collector(
        GymEnv("Pendulum-v1"), actor, frames_per_batch=50, auto_register_policy_transforms=False
    )
    stepper = LineSearchStepper(loss, critic_steps=2)
    Trainer(
        collector=collector,
        total_frames=100,
        frame_skip=1,
        optim_steps_per_batch=1,
        loss_module=loss,
        optimization_stepper=stepper,
        progress_bar=False,
    ).train()
    assert (weights(actor) != before).any()
    assert stepper.state_dict()["optimizer"]["state"][0]["step"] == 4
