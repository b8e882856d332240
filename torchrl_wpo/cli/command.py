"""What the commands share: Hydra's start-up, and errors in a line or two."""

import functools
import logging
import os
import re
import sys
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

import hydra
import yaml
from hydra.core.config_search_path import ConfigSearchPath
from hydra.core.plugins import Plugins
from hydra.errors import HydraException
from hydra.plugins.config_source import ConfigSource
from hydra.plugins.search_path_plugin import SearchPathPlugin
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from torchrl_wpo import _private
from torchrl_wpo._errors import RunError, needs_traceback

_PACKAGE = Path(__file__).parents[1]
CONF = _PACKAGE / "conf" if (_PACKAGE / "conf").is_dir() else _PACKAGE.parent / "conf"

_TEXT_KEYS = (
    "resume|run|video|export|hydra.run.dir|hydra.sweep.dir|env.name|device"
    "|logger.name|logger.project|logger.group|logger.entity"
)
_TEXT_OVERRIDE = re.compile(rf"(\+*(?:{_TEXT_KEYS}))=([^'\"].*)", re.DOTALL)


class _OwnConfigs(SearchPathPlugin):
    """Keeps our groups in reach when ``--config-path`` names a user's own folder."""

    def manipulate_search_path(self, search_path: ConfigSearchPath) -> None:
        search_path.append("torchrl_wpo", f"file://{CONF}")


def _as_text(argument: str, sweep: bool) -> str:
    """Quote a name or a path, in which Hydra would read ``1.10`` as a number and refuse ``é``."""
    match = _TEXT_OVERRIDE.fullmatch(argument)
    if match is None or re.fullmatch(r".*?=null|(video|export)=(?i:true|false)", argument):
        return argument
    if sweep and re.fullmatch(r"choice\(.*\)", match[2]):  # as Hydra's sweepers take it
        return argument
    values = match[2].split(",") if sweep and not match[1].startswith("hydra") else [match[2]]
    escaped = (
        re.sub(r"(\\*)('|$)", lambda m: 2 * m[1] + "\\" * len(m[2]) + m[2], v) for v in values
    )
    return match[1] + "=" + ",".join(f"'{value}'" for value in escaped)


def _prepare_hydra() -> None:
    Plugins.instance().register(_OwnConfigs)
    # Hydra misses a "# @package" line that follows a byte-order mark or a "---".
    _private.clean_config_headers(
        ConfigSource, lambda text: text.removeprefix("\ufeff").removeprefix("---")
    )
    register_resolvers()
    os.environ["HYDRA_FULL_ERROR"] = "1"  # so that errors reach us, and are not printed


def register_resolvers() -> None:
    OmegaConf.register_new_resolver(
        "wpo.if", lambda test, yes, no: yes if test else no, replace=True
    )


def plain(cfg: DictConfig) -> Any:
    return OmegaConf.to_container(cfg, resolve=True, throw_on_missing=True)


def show_warnings() -> None:
    """Print the package's warnings, and silence TorchRL's notes about its own workings."""
    logging.getLogger("torchrl").setLevel(logging.WARNING)
    warnings.filterwarnings("ignore", "Using lock_|`torch._prims_common.check`")  # from compiling
    logger = logging.getLogger("torchrl_wpo")
    logger.handlers, logger.propagate, logger.disabled = [logging.StreamHandler()], False, False


def fail(error: BaseException) -> NoReturn:
    lines = [line.strip() for line in str(error).splitlines() if line.strip()]
    if isinstance(error, HydraException):
        text = " ".join(lines).partition("Config search path")[0].partition("See https")[0]
        if "is not in struct" in str(error.__cause__):  # Hydra would suggest adding the key
            text = f"{error.__cause__.full_key} is not a config key. --cfg job lists the keys."  # type: ignore[union-attr]
            if "env.kwargs." in text:
                text = "A keyword of the environment needs a plus sign: +env.kwargs.NAME=VALUE."
        lines = [text]
    sys.exit("Error: " + " ".join(lines))


def run_command(task: Callable[[DictConfig], Any], config_name: str) -> None:
    """Compose the config from the command line, and call ``task`` on it."""
    sweep = "-m" in sys.argv or "--multirun" in sys.argv
    sys.argv[1:] = [_as_text(argument, sweep) for argument in sys.argv[1:]]
    sys.path.append(os.getcwd())  # a console script imports a user's modules as python -m does
    _prepare_hydra()

    @functools.wraps(task)
    def job(cfg: DictConfig) -> Any:
        try:
            return task(cfg)
        except (RunError, OmegaConfBaseException, OSError) as error:
            if sweep or needs_traceback(error):  # in a sweep, the other jobs go on
                raise
            fail(error)

    try:
        hydra.main(str(CONF), config_name, version_base="1.3")(job)()
    except (
        RunError,
        HydraException,
        OmegaConfBaseException,
        yaml.YAMLError,
        UnicodeError,
        OSError,
    ) as error:
        if needs_traceback(error):
            raise
        fail(error)
    except KeyboardInterrupt:
        sys.exit(130)
