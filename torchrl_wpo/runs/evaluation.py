"""Evaluating, exporting and filming a saved run."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal

from torchrl_wpo._errors import RunError
from torchrl_wpo._schema import Count, Natural, Schema, parse
from torchrl_wpo.agent.agent import Agent
from torchrl_wpo.envs.reports import RETURN, SUCCESS
from torchrl_wpo.record.export import SUFFIXES, check_destination, export_policy, signature
from torchrl_wpo.record.metrics import episode_means, has_given
from torchrl_wpo.runs.loggers import check_logger, send_video
from torchrl_wpo.runs.saved_run import SavedRun, check_trust, evaluating, load_agent, with_episodes
from torchrl_wpo.runs.video import record_video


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
        with evaluating(agent, cfg) as evaluator:
            record_video(agent, task, evaluator, video)
        yield str(video)
        if upload:
            send_video(cfg, folder, progress, video)
