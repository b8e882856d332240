"""Choosing where a run's metrics go."""

from torchrl_wpo.builders.schema import Config
from torchrl_wpo.record.loggers import Destination


def make_destination(cfg: Config) -> Destination:
    """The config's logger. It is refused here if it could not be opened."""
    logger = cfg.logger
    destination = Destination(
        logger.backend,
        logger.name or f"{cfg.algo.name}-{cfg.env.title}-{cfg.seed}",
        logger.offline,
        logger.model_dump(include={"project", "entity", "group", "tags"}),
        cfg.model_dump(exclude_unset=True),
    )
    destination.check()
    return destination
