"""Filming a trained policy."""

from pathlib import Path

import gymnasium as gym
import numpy as np
from torchrl.envs import EnvBase

from torchrl_wpo._errors import RunError, require_extra
from torchrl_wpo.agent.agent import Agent
from torchrl_wpo.collectors.evaluation import Episodes, episode_returns
from torchrl_wpo.envs.layout import EnvLayout
from torchrl_wpo.envs.pixels import cannot_render
from torchrl_wpo.envs.serial import SerialEnvs

_MAX_FILMED_STEPS = 2000


def record_video(agent: Agent, env: EnvBase, plan: Episodes, path: Path, simulator: bool) -> None:
    """Film the first evaluation episode. ``simulator`` says that it is dm_control's."""
    require_extra("imageio_ffmpeg", "video", "A video")
    import imageio

    first = env.envs[0] if isinstance(env, SerialEnvs) else env

    def film() -> None:
        try:
            frame = first.physics.render(camera_id=0) if simulator else first.render()
        except gym.error.DependencyNotInstalled as error:
            raise RunError(f"A video needs a package that is missing. {error}") from error
        except Exception as error:  # each OpenGL backend fails in its own way
            raise cannot_render(error) from error
        if frame is None:
            raise RunError("The environment's render() must return an RGB array.")
        image = np.asarray(frame)
        writer.append_data(image[0] if image.ndim == 4 else image)  # a batch renders every copy

    with imageio.get_writer(path, fps=30, macro_block_size=2) as writer:
        steps = min(plan.max_steps or _MAX_FILMED_STEPS, _MAX_FILMED_STEPS)
        layout = EnvLayout(env, agent.observations.spaces)
        episode_returns(agent, env, layout, Episodes(1, steps, plan.seed), film)
