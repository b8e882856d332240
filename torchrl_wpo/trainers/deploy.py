"""Taking a trained policy out of its run: as a film, or as a program for torch alone."""

from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
import torch

from torchrl_wpo.trainers import config
from torchrl_wpo.trainers.agent import Agent
from torchrl_wpo.trainers.envs import DM_CONTROL, make_env
from torchrl_wpo.trainers.errors import RunError, require_extra
from torchrl_wpo.trainers.evaluation import episode_returns

_MAX_FILMED_STEPS = 2000


def imported_code(cfg: config.Config) -> list[str]:
    """The settings whose values name code that building the environment and the agent would run."""
    settings = {"env.factory": cfg.env.factory}
    if ":" in cfg.env.name:  # Gymnasium imports what comes before it
        settings["env.name"] = cfg.env.name
    if cfg.policy.name == "custom":
        settings |= {"policy.head": cfg.policy.head, "policy.distribution": cfg.policy.distribution}
    if isinstance(cfg.algo, config.LogLinear):
        name = cfg.algo.features.name
        settings["algo.features.name"] = None if name in ("auto", "one_hot", "fourier") else name
    return [f"{key}={value}" for key, value in settings.items() if value is not None]


def export_policy(agent: Agent, env: Any, path: Path) -> None:
    """Save the map from a batch of raw observations to actions, the normaliser included."""
    sample = env.observation_spec_unbatched.zero([2])
    example = tuple(sample.get(key).cpu() for key in agent.observations.keys)
    batch = torch.export.Dim("batch")
    shapes = {"observations": tuple({0: batch} for _ in example)}
    torch.export.save(torch.export.export(agent, example, dynamic_shapes=shapes), path)


def record_video(agent: Agent, cfg: config.Config, path: Path) -> None:
    """Film the first evaluation episode."""
    require_extra("imageio_ffmpeg", "video", "A video")
    import imageio

    simulator = cfg.env.factory is None and cfg.env.name.startswith(DM_CONTROL)
    native = cfg.env.factory is None and not simulator
    env = make_env(cfg.env, 1, **({"render_mode": "rgb_array"} if native else {}))
    steps = min(cfg.eval.max_steps, _MAX_FILMED_STEPS)

    def film() -> None:
        try:
            frame = env.physics[0].render(camera_id=0) if simulator else env.render()[0]
        except gym.error.DependencyNotInstalled as error:
            raise RunError(f"A video needs a package that is missing. {error}") from error
        except Exception as error:  # each OpenGL backend fails in its own way
            raise RunError(
                f"The environment did not render ({error!r}). With no display, MuJoCo needs "
                "MUJOCO_GL=egl or MUJOCO_GL=osmesa."
            ) from error
        if frame is None:
            raise RunError("The environment's render() must return an RGB array.")
        writer.append_data(np.asarray(frame))

    with imageio.get_writer(path, fps=30, macro_block_size=2) as writer:
        episode_returns(
            agent, env, cfg.eval.model_copy(update={"episodes": 1, "max_steps": steps}), film
        )
    env.close()
