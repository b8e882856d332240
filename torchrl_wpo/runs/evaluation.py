"""Evaluating, exporting and filming a saved run."""

from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Literal

from torchrl_wpo._errors import RunError
from torchrl_wpo.agent.agent import Agent
from torchrl_wpo.builders.environments import is_dm_control, make_batch
from torchrl_wpo.builders.loggers import make_destination
from torchrl_wpo.config.parsing import parse
from torchrl_wpo.config.values import Count, Natural, Schema
from torchrl_wpo.record.export import SUFFIXES, check_destination, export_policy, signature
from torchrl_wpo.record.video import record_video
from torchrl_wpo.runs.environments import RunEnvs, saved_spaces
from torchrl_wpo.runs.saved_run import SavedRun, check_trust, load_agent, restored


class _Options(Schema):
    run: str | None
    checkpoint: Literal["last", "best"] = "last"
    episodes: Count | None
    seed: Natural | None
    video: bool | str
    export: bool | str
    wandb: bool | None
    trust: bool


def _destination(option: bool | str, default: Path, *suffixes: str) -> Path | None:
    if isinstance(option, bool):
        return default.with_suffix(suffixes[0]) if option else None
    path = Path(option).expanduser()
    if path.suffix not in suffixes:
        raise RunError(f"{option} must end in {' or '.join(suffixes)}.")
    path.parent.mkdir(parents=True, exist_ok=True)
    return path


def _exported(agent: Agent, path: Path) -> str:
    export_policy(agent, path)
    return f"{path} takes {', '.join(signature(agent))}"


def evaluate_run(values: dict[str, Any]) -> Iterator[str]:
    """Do what the values of ``conf/evaluate.yaml`` ask, and yield a line about each result."""
    options = parse(_Options, values)
    if options.run is None:
        raise RunError("Name the folder of a run, with run=RUN_DIR.")
    folder = SavedRun(options.run)
    folder.require_checkpoint("run")
    cfg = folder.read_config()
    check_trust(cfg.imports(), options.trust, "trust=true")
    cfg.eval = cfg.eval.model_copy(
        update=options.model_dump(include={"episodes", "seed"}, exclude_none=True)
    )
    video = _destination(options.video, folder.path / "video", ".mp4")
    export = _destination(options.export, folder.path / "policy", *SUFFIXES)
    if export:
        check_destination(export)
    upload = video and (cfg.logger.backend == "wandb" if options.wandb is None else options.wandb)
    if upload:
        cfg.logger.backend = "wandb"
        destination = make_destination(cfg)

    if cfg.env.from_python and export and not video:  # an export needs no environment
        yield _exported(load_agent(folder, cfg, options.checkpoint, options.trust), export)
        return
    with RunEnvs(cfg, saved_spaces(cfg, folder), training=False) as envs:
        agent, progress = restored(folder, cfg, envs.spaces, options.checkpoint)
        plan, returns = envs.episodes(), envs.evaluate(agent)
    yield (
        f"return {returns.mean():.2f} ± {returns.std(correction=0):.2f} (standard deviation), "
        f"from {returns.min():.2f} to {returns.max():.2f}, over {len(returns)} episodes, "
        f"after {progress.frames} frames"
    )
    if export:
        yield _exported(agent, export)
    if video:
        simulator = is_dm_control(cfg.env)
        native = cfg.env.factory is None and not simulator
        render = {"render_mode": "rgb_array"} if native else {}
        with ExitStack() as opened:
            env = make_batch(cfg.env, 1, envs.spaces, opened, **render)
            record_video(agent, env, plan, video, simulator)
        yield str(video)
        if upload:
            destination.send_video(folder, progress, video)
