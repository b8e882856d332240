"""Evaluating, exporting and filming a saved run."""

from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import Any

from torchrl_wpo._errors import RunError
from torchrl_wpo.builders.agents import make_agent
from torchrl_wpo.builders.environments import DM_CONTROL, make_env
from torchrl_wpo.builders.loggers import make_destination
from torchrl_wpo.builders.run_envs import RunEnvs
from torchrl_wpo.builders.saved_run import SavedRun
from torchrl_wpo.builders.schema import Count, Natural, Schema, parse
from torchrl_wpo.collectors.evaluation import episode_returns
from torchrl_wpo.record.export import export_policy
from torchrl_wpo.record.progress import Progress
from torchrl_wpo.record.video import record_video


class _Options(Schema):
    run: str | None
    episodes: Count | None
    seed: Natural | None
    video: bool | str
    export: bool | str
    wandb: bool | None
    trust: bool


def _destination(option: bool | str, default: Path, suffix: str) -> Path | None:
    if isinstance(option, bool):
        return default.with_suffix(suffix) if option else None
    path = Path(option).expanduser()
    if path.suffix != suffix:
        raise RunError(f"{option} must end in {suffix}.")
    path.parent.mkdir(parents=True, exist_ok=True)
    return path


def review(values: dict[str, Any]) -> Iterator[str]:
    """Do what the values of ``conf/evaluate.yaml`` ask, and yield a line about each result."""
    options = parse(_Options, values)
    if options.run is None:
        raise RunError("Name the folder of a run, with run=RUN_DIR.")
    folder = SavedRun(options.run)
    folder.require_checkpoint("run")
    cfg = folder.read_config()
    if (code := [f"{key}={path}" for key, path in cfg.imports().items()]) and not options.trust:
        raise RunError(
            f"This run imports code ({', '.join(code)}). If you trust it, add trust=true."
        )
    cfg.eval = cfg.eval.model_copy(
        update=options.model_dump(include={"episodes", "seed"}, exclude_none=True)
    )
    video = _destination(options.video, folder.path / "video", ".mp4")
    export = _destination(options.export, folder.path / "policy", ".pt2")
    upload = video and (cfg.logger.backend == "wandb" if options.wandb is None else options.wandb)
    if upload:
        cfg.logger.backend = "wandb"
        destination = make_destination(cfg)

    with RunEnvs(cfg, folder.checkpoints, training=False) as envs:
        agent, progress, plan = make_agent(cfg, envs.spaces), Progress(), envs.episodes()
        folder.checkpoints.load({"agent": agent, "progress": progress})
        returns = episode_returns(agent, envs.evaluation, plan)
    yield (
        f"return {returns.mean():.2f} ± {returns.std(correction=0):.2f} (standard deviation), "
        f"from {returns.min():.2f} to {returns.max():.2f}, over {len(returns)} episodes, "
        f"after {progress.frames} frames"
    )
    if export:
        export_policy(agent, export)
        yield f"{export} takes {', '.join(leaf.name for leaf in envs.spaces.leaves)}"
    if video:
        simulator = cfg.env.factory is None and cfg.env.name.startswith(DM_CONTROL)
        native = cfg.env.factory is None and not simulator
        render = {"render_mode": "rgb_array"} if native else {}
        with closing(make_env(cfg.env, 1, envs.spaces, **render)) as env:
            record_video(agent, env, plan, video, simulator)
        yield str(video)
        if upload:
            destination.send_video(folder, progress, video)
