"""Evaluating, exporting and filming a saved run."""

from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Literal

import gymnasium as gym
import numpy as np
from torchrl.envs import EnvBase

from torchrl_wpo._errors import RunError, require_extra
from torchrl_wpo._files import write_whole
from torchrl_wpo._schema import Count, Natural, Schema, parse
from torchrl_wpo.agent.agent import Agent
from torchrl_wpo.collectors.evaluation import Episodes, play_episodes
from torchrl_wpo.envs.layout import EnvLayout
from torchrl_wpo.envs.pixels import cannot_render
from torchrl_wpo.envs.reports import RETURN, SUCCESS
from torchrl_wpo.envs.serial import SerialEnvs
from torchrl_wpo.record.export import SUFFIXES, check_destination, export_policy, signature
from torchrl_wpo.record.metrics import episode_means, has_given
from torchrl_wpo.runs.loggers import check_logger, send_video
from torchrl_wpo.runs.saved_run import SavedRun, check_trust, evaluating, load_agent, with_episodes
from torchrl_wpo.runs.tasks import is_dm_control, make_batch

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


class _Options(Schema):
    run: str | None
    checkpoint: Literal["last", "best"] = "last"
    episodes: Count | None
    seed: Natural | None
    video: bool | str
    export: bool | str
    float32: bool
    wandb: bool | None
    trust: bool


def _destination(option: bool | str, default: Path, *suffixes: str) -> Path | None:
    if isinstance(option, bool):
        return default.with_suffix(suffixes[0]) if option else None
    path = Path(option).expanduser()
    if path.suffix not in suffixes:
        raise RunError(f"{option} must end in {' or '.join(suffixes)}.")
    return path


def _exported(agent: Agent, path: Path, float32: bool) -> str:
    export_policy(agent, path, float32)
    return f"{path} takes {', '.join(signature(agent))}"


def evaluate_run(values: dict[str, Any]) -> Iterator[str]:
    """Do what the values of ``conf/evaluate.yaml`` ask, and yield a line about each result."""
    options = parse(_Options, values)
    if options.run is None:
        raise RunError("Name the folder of a run, with run=RUN_DIR.")
    folder = SavedRun(options.run)
    folder.require_checkpoint("run", options.checkpoint)
    cfg = with_episodes(folder.read_config(), options.episodes, options.seed)
    check_trust(cfg.imports(), options.trust, "trust=true")
    video = _destination(options.video, folder.path / "video", ".mp4")
    export = _destination(options.export, folder.path / "policy", *SUFFIXES)
    if export:
        check_destination(export, options.float32)
    elif options.float32:
        raise RunError("float32=true would have no effect: it needs export=FILE.onnx.")
    upload = video and (cfg.logger.backend == "wandb" if options.wandb is None else options.wandb)
    if upload:
        cfg.logger.backend = "wandb"
        check_logger(cfg.logger)

    agent, progress = load_agent(folder, cfg, options.checkpoint, options.trust)
    task = cfg.evaluated_env
    if task.from_python and export and not video:  # an export needs no environment
        yield _exported(agent, export, options.float32)
        return
    with evaluating(agent, cfg) as evaluator:
        episodes = evaluator.play(agent)
    means = episode_means(episodes, has_given(episodes[SUCCESS]))
    returns, others = episodes[RETURN], (f"{k} {x:.6g}" for k, x in means.items() if k != RETURN)
    yield (
        f"return {returns.mean():.2f} ± {returns.std(correction=0):.2f} (standard deviation), "
        f"from {returns.min():.2f} to {returns.max():.2f}, over {len(returns)} episodes, "
        f"after {progress.frames} frames; {', '.join(others)}"
    )
    if export:
        yield _exported(agent, export, options.float32)
    if video:
        simulator = is_dm_control(task)
        native = task.factory is None and not simulator
        render = {"render_mode": "rgb_array"} if native else {}
        with ExitStack() as opened:
            env = make_batch(task, 1, evaluator.layout.spaces, opened, **render)
            record_video(agent, env, evaluator.layout, evaluator.episodes(), video, simulator)
        yield str(video)
        if upload:
            send_video(cfg, folder, progress, video)
