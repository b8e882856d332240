"""Filming a trained policy."""

from pathlib import Path
from tempfile import TemporaryDirectory

import gymnasium as gym
import numpy as np
from torchrl.envs import EnvBase

from torchrl_wpo._errors import RunError, require_extra
from torchrl_wpo._files import write_whole
from torchrl_wpo.agent.agent import Agent
from torchrl_wpo.collectors.evaluation import Episodes, play_episodes
from torchrl_wpo.envs.layout import EnvLayout
from torchrl_wpo.envs.pixels import cannot_render
from torchrl_wpo.envs.serial import SerialEnvs

_MAX_FILMED_STEPS = 2000


def record_video(
    agent: Agent, env: EnvBase, layout: EnvLayout, plan: Episodes, path: Path, simulator: bool
) -> None:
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

    steps = min(plan.max_steps or _MAX_FILMED_STEPS, _MAX_FILMED_STEPS)
    first_episode = plan._replace(episodes=1, max_steps=steps, warn=False)
    with TemporaryDirectory() as scratch:  # ffmpeg does not say when the disk is full
        with imageio.get_writer(
            filmed := Path(scratch, "a.mp4"), fps=30, macro_block_size=2
        ) as writer:
            play_episodes(agent, env, layout, first_episode, film)
        path.parent.mkdir(parents=True, exist_ok=True)
        write_whole(path, filmed.read_bytes())
