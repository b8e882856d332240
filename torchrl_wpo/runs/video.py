"""Filming an evaluation's first episode."""

from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory

import gymnasium as gym
import numpy as np

from torchrl_wpo._errors import RunError, require_extra
from torchrl_wpo._files import write_whole
from torchrl_wpo.agent.agent import Agent
from torchrl_wpo.collectors.evaluation import play_episodes
from torchrl_wpo.envs.pixels import cannot_render
from torchrl_wpo.envs.randomness import own_randomness
from torchrl_wpo.envs.serial import SerialEnvs
from torchrl_wpo.runs.config import EnvConfig
from torchrl_wpo.runs.environments import Evaluator
from torchrl_wpo.runs.tasks import is_dm_control, make_batch

_MAX_FILMED_STEPS = 2000


def record_video(agent: Agent, task: EnvConfig, evaluator: Evaluator, path: Path | None) -> None:
    """With no ``path``, it only checks that a step can be filmed."""
    require_extra("imageio_ffmpeg", "video", "A video")
    import imageio

    env, simulator = evaluator.env, is_dm_control(task)

    def film() -> None:
        first = env.envs[0] if isinstance(env, SerialEnvs) else env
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

    plan = evaluator.episodes()
    steps = min(plan.max_steps or _MAX_FILMED_STEPS, _MAX_FILMED_STEPS if path else 1)
    first_episode = plan._replace(episodes=1, max_steps=steps, warn=False)
    with TemporaryDirectory() as scratch, own_randomness(0), ExitStack() as opened:
        if not (task.factory or task.from_python or simulator):  # others set their own mode
            env = make_batch(task, 1, evaluator.layout.spaces, opened, render_mode="rgb_array")
        filmed = Path(scratch, "a.mp4")  # ffmpeg does not say when the disk is full
        with imageio.get_writer(filmed, fps=30, macro_block_size=2) as writer:
            play_episodes(agent, env, evaluator.layout, first_episode, film)
        if path is not None:
            path.parent.mkdir(parents=True, exist_ok=True)
            write_whole(path, filmed.read_bytes())
