"""Filming a trained policy."""

from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np

from torchrl_wpo._errors import RunError, require_extra
from torchrl_wpo.collectors.evaluation import Episodes, episode_returns
from torchrl_wpo.envs.agent import Agent

_MAX_FILMED_STEPS = 2000


def record_video(agent: Agent, env: Any, plan: Episodes, path: Path, simulator: bool) -> None:
    """Film the first evaluation episode. ``simulator`` says that it is dm_control's."""
    require_extra("imageio_ffmpeg", "video", "A video")
    import imageio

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
            agent, env, Episodes(1, min(plan.max_steps, _MAX_FILMED_STEPS), plan.seed), film
        )
