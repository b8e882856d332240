"""Evaluate: ``python -m torchrl_wpo.evaluate run=RUN_DIR [video=true] [export=true] ...``."""

from pathlib import Path

from omegaconf import DictConfig

from torchrl_wpo import _command
from torchrl_wpo.trainers import config, deploy
from torchrl_wpo.trainers.envs import make_env
from torchrl_wpo.trainers.errors import RunError
from torchrl_wpo.trainers.evaluation import episode_returns
from torchrl_wpo.trainers.loggers import check_logger, send_video
from torchrl_wpo.trainers.policies import make_agent
from torchrl_wpo.trainers.progress import Progress
from torchrl_wpo.trainers.run_folder import RunFolder


class _Options(config.Schema):
    run: str | None
    episodes: config.Count | None
    seed: config.Natural | None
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


def _evaluate(composed: DictConfig) -> None:
    _command.show_warnings()
    options = config.parse(_Options, _command.plain(composed))
    if options.run is None:
        raise RunError("Name the folder of a run, with run=RUN_DIR.")
    folder = RunFolder(options.run)
    folder.require_checkpoint("run")
    cfg = folder.read_config()
    if (code := deploy.imported_code(cfg)) and not options.trust:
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
        check_logger(cfg.logger)

    env = make_env(cfg.env, min(cfg.eval.episodes, config.MAX_EVAL_ENVS))
    agent, progress = make_agent(cfg, env), Progress()
    folder.checkpoints.load({"agent": agent, "progress": progress})
    returns = episode_returns(agent, env, cfg.eval)
    print(
        f"return {returns.mean():.2f} ± {returns.std(correction=0):.2f} (standard deviation), "
        f"from {returns.min():.2f} to {returns.max():.2f}, over {len(returns)} episodes, "
        f"after {progress.frames} frames"
    )
    if export:
        deploy.export_policy(agent, env, export)
        print(f"{export} takes {', '.join(map(str, agent.observations.keys))}")
    env.close()
    if video:
        deploy.record_video(agent, cfg, video)
        print(video)
        if upload:
            send_video(cfg, folder, progress, video)


def main() -> None:
    _command.run_command(_evaluate, "evaluate")


if __name__ == "__main__":
    main()
