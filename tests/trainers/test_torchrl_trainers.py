"""Our losses and stepper in TorchRL's own trainers, and the installed package."""

import os
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
import torch
from commands import plain_hydra
from pipelines import family_actor, weights
from torchrl.collectors import Collector
from torchrl.envs import GymEnv
from torchrl.modules import ValueOperator
from torchrl.trainers import Trainer

from torchrl_wpo import NPGLoss
from torchrl_wpo.trainers import LineSearchStepper

ROOT = Path(__file__).parents[2]
SCRIPT = """
import hydra, torch
from torchrl.trainers.algorithms.configs import *

@hydra.main(".", "stock", version_base="1.3")
def main(cfg):
    trainer = hydra.utils.instantiate(cfg.trainer)
    actor = trainer.loss_module.actor_network
    before = torch.nn.utils.parameters_to_vector(actor.parameters()).clone()
    trainer.train()
    moved = (torch.nn.utils.parameters_to_vector(actor.parameters()) != before).any()
    print("RESULT", type(trainer.loss_module).__name__, bool(moved))

main()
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


@pytest.mark.parametrize(
    ("algo", "rest", "loss", "name"),
    [("sac", SAC, "wpo", "WPOLoss"), ("ppo", PPO, "npg", "NPGLoss")],
    ids=["sac", "ppo"],
)
@plain_hydra
def test_a_stock_trainer_script_takes_our_loss(algo, rest, loss, name, installed, tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    (tmp_path / "stock.yaml").write_text(CONFIG.replace("ALGO", algo) + TRAINER + rest)
    assert f"RESULT {name} True" in python(tmp_path, installed, "script.py", f"loss={loss}")


def test_the_wheel_trains_outside_the_checkout(installed, tmp_path):
    printed = python(
        tmp_path, installed, "-m", "torchrl_wpo.train", "total_frames=100", "eval.episodes=1"
    )
    assert "\nframes 100," in printed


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
