"""A program that imports from where version 0.2 kept things still runs."""

import importlib
import shutil
from pathlib import Path

import pytest

RELEASED = {
    "agent": "Agent Explorer CHOICE",
    "checkpoints": "Checkpoints FORMAT_VERSION",
    "collectors": "make_collector",
    "config": "Config Schema Env Policy Wpo Sac Npg Ppo LogLinear OffPolicy OnPolicy parse",
    "curves": "save_curves draw_groups",
    "deploy": "export_policy record_video",
    "envs": "make_env make_base_env",
    "errors": "RunError",
    "evaluation": "episode_returns",
    "finite": "NotFinite",
    "finite_mdp": "FiniteMDP",
    "interface": "ObservationReader ActionWriter",
    "learner": "Learner",
    "line_search": "LineSearchStepper",
    "loggers": "Loggers",
    "metrics": "Metrics",
    "off_policy": "OffPolicyLearner",
    "on_policy": "OnPolicyLearner CriticFreeLearner",
    "policies": "make_agent diagonal_normal diagonal_beta orthogonal_init",
    "progress": "Progress",
    "replay": "Replay",
    "reporter": "Reporter",
    "run": "Run Stopped",
    "run_folder": "RunFolder",
    "samplers": "ExactSampler PaperSampler",
    "torchrl_configs": "make_wpo_loss make_npg_loss",
    "update": "UpdateStepper bfloat16_pays",
}


@pytest.mark.parametrize("name", RELEASED)
def test_each_module_holds_its_names(name):
    module = importlib.import_module(f"torchrl_wpo.trainers.{name}")
    assert set(RELEASED[name].split()) <= set(vars(module))


def test_the_released_way_to_reopen_a_run(tmp_path):
    from torchrl_wpo.trainers.run import Run
    from torchrl_wpo.trainers.run_folder import RunFolder

    from torchrl_wpo.trainers import config

    stored = Path(__file__).parents[1] / "fixtures/format_1/wpo"
    folder = RunFolder(shutil.copytree(stored, tmp_path / "run"))
    run = Run(config.parse(config.Config, folder.read_config().model_dump()), folder)
    run.restore()
    assert (run.progress.frames, len(run.learner.replay)) == (300, 100)
