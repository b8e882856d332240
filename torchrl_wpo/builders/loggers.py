"""Choosing where a run's metrics go."""

from torchrl_wpo.config.schema import Config, LoggerConfig
from torchrl_wpo.record.loggers import Destination
from torchrl_wpo.record.wandb_runs import wandb_settings


def make_destination(cfg: Config) -> Destination:
    """The config's logger. It is refused here if it could not be opened."""
    logger = cfg.logger
    if logger.backend == "wandb":
        _fill_in(logger)
    env = cfg.env.model_dump() | {"name": cfg.env.title}
    parts = (cfg.experiment, cfg.algo.name, cfg.env.title, str(cfg.seed))
    destination = Destination(
        logger.backend,
        logger.name or "-".join(filter(None, parts)),
        logger.offline,
        logger.model_dump(include={"project", "entity", "tags"})
        | {"group": logger.group or cfg.experiment},
        cfg.model_dump(exclude_unset=True) | {"env": env},
        logger.artifact,
    )
    destination.check()
    return destination


def _fill_in(logger: LoggerConfig) -> None:
    """Put what W&B's variables say into the config, so that any shell can resume the same run."""
    settings = wandb_settings()
    for key in ("project", "entity"):
        # W&B keeps a sweep's runs in the sweep's project, whatever they ask for.
        if (value := getattr(settings, key)) and (settings.sweep_id or not getattr(logger, key)):
            setattr(logger, key, value)
    logger.name = logger.name or settings.run_name
    logger.group = logger.group or settings.run_group
    logger.tags = logger.tags or list(settings.run_tags or ())
