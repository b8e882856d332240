"""The scripts that TorchRL ships, run briefly with the swaps that docs/swapping.md gives."""

import runpy
import sys
from pathlib import Path

import pytest
import torch
import torchrl.objectives
from omegaconf import OmegaConf
from pipelines import weights
from torchrl._utils import timeit

from torchrl_wpo import NPGLoss, WPOLoss

SCRIPTS = Path(torchrl.__file__).parents[1] / "sota-implementations"
# The wheel holds the scripts but not their configs. This one has every key that any of them reads.
CONFIG = """
seed: 0
resume: null
env:
  {name: Pendulum-v1, env_name: Pendulum-v1, library: gymnasium, backend: gym, seed: 0,
   max_episode_steps: 10, config_overrides: null, num_envs: 1, batch_mode: parallel,
   normalize_observation: true, scenario_name: navigation, scenario: {n_agents: 3}, max_steps: 10,
   task: '', continuous_actions: true, categorical_actions: true}
collector:
  {total_frames: 60, frames_per_batch: 20, init_random_frames: 20, env_per_collector: 1,
   device: cpu, n_iters: 2, reset_at_each_iter: false}
replay_buffer: {size: 100, prb: false, scratch_dir: null}
buffer: {}
network:
  {device: cpu, hidden_sizes: [8], actor_hidden_sizes: [8], critic_hidden_sizes: [8],
   activation: relu, actor_activation: relu, critic_activation: relu, default_policy_scale: 1.0,
   scale_lb: 0.1, batch_norm_momentum: 0.01, warmup_steps: 5}
model: {shared_parameters: false, centralised_critic: true}
optim:
  {device: cpu, lr: 1.0e-3, batch_size: 8, utd_ratio: 0.2, gamma: 0.99, loss_function: l2,
   alpha_init: 1.0, target_update_polyak: 0.99, weight_decay: 0, adam_eps: 1.0e-8, beta1: 0.5,
   beta2: 0.999, policy_update_delay: 2, anneal_lr: true, target_entropy_weight: 0.2}
loss:
  {gamma: 0.9, gae_lambda: 0.9, lmbda: 0.9, tau: 0.01, mini_batch_size: 10, ppo_epochs: 2,
   clip_epsilon: 0.2, anneal_clip_epsilon: true, loss_critic_type: l2, entropy_coeff: 0.01,
   entropy_eps: 0.01, critic_coeff: 0.5}
train: {lr: 1.0e-3, minibatch_size: 10, num_epochs: 1, max_grad_norm: 40}
eval: {evaluation_episodes: 1, evaluation_interval: 100}
logger: {backend: null, exp_name: swap, video: false, eval_iter: 1000, test_interval: 1000,
         num_test_episodes: 1}
checkpoint: {dir: null, path: null, interval: 1000, keep_last: 1, include_replay_buffer: false}
compile: {compile: false, compile_mode: null, cudagraphs: false}
"""
SWAPS = {
    "sac/sac.py": ("SACLoss", WPOLoss),
    "discrete_sac/discrete_sac.py": ("DiscreteSACLoss", WPOLoss),
    "crossq/crossq.py": ("CrossQLoss", WPOLoss),
    "ppo/ppo_mujoco.py": ("ClipPPOLoss", NPGLoss),
    "multiagent/sac.py": ("SACLoss", WPOLoss),
    "multiagent/mappo_ippo.py": ("ClipPPOLoss", NPGLoss),
}


@pytest.fixture
def isolated(monkeypatch, tmp_path):
    """Each script imports a ``utils`` of its own, and changes some of torch's settings."""
    monkeypatch.chdir(tmp_path)
    precision = torch.get_float32_matmul_precision()
    yield
    torch.set_float32_matmul_precision(precision)
    timeit.erase()
    for name in [name for name in sys.modules if name.split(".")[0] in ("utils", "utils_mujoco")]:
        del sys.modules[name]


@pytest.mark.parametrize("script", SWAPS)
@pytest.mark.usefixtures("isolated")
def test_the_script_trains_both_networks_with_its_class_swapped(script, monkeypatch):
    if not (SCRIPTS / script).exists():
        pytest.skip("this build of TorchRL ships no scripts")
    if script.startswith("multiagent"):
        pytest.importorskip("vmas")
    (name, kind), built = SWAPS[script], []

    def swapped(*args, **keywords):
        loss = kind(*args, **keywords)
        critic = loss.critic_network_params if kind is NPGLoss else loss.qvalue_network_params
        built.extend((part, weights(part)) for part in (loss.actor_network, critic))
        return loss

    for module in (getattr(torchrl.objectives, name).__module__, "torchrl.objectives"):
        monkeypatch.setattr(sys.modules[module], name, swapped)
    monkeypatch.syspath_prepend((SCRIPTS / script).parent)
    namespace = runpy.run_path(str(SCRIPTS / script))
    config = CONFIG.replace("Pendulum", "CartPole") if name == "DiscreteSACLoss" else CONFIG
    namespace.get("main", namespace.get("train"))(OmegaConf.create(config))
    assert len(built) == 2
    for part, before in built:
        assert weights(part).isfinite().all()
        assert not torch.equal(weights(part), before)
