"""What the commands share: Hydra's start-up, and errors in a line or two."""

import functools
import logging
import os
import re
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, NoReturn

import hydra
import yaml
from hydra.core.config_search_path import ConfigSearchPath
from hydra.core.config_store import ConfigStore
from hydra.core.object_type import ObjectType
from hydra.core.plugins import Plugins
from hydra.errors import HydraException
from hydra.plugins.config_source import ConfigSource
from hydra.plugins.search_path_plugin import SearchPathPlugin
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from torchrl_wpo import _private
from torchrl_wpo._errors import RunError, needs_traceback
from torchrl_wpo._schema import CONF, GROUPS, unknown_key
from torchrl_wpo.cli.overrides import as_hydra_reads, open_swept_groups
from torchrl_wpo.runs.config import Config, maximizes

_LEAST_LEVELS = {
    **dict.fromkeys(["torchrl", "tensordict", "absl", "onnx_ir", "onnxscript"], logging.WARNING),
    "torch.onnx._internal.exporter._registration": logging.ERROR,  # it asks for torchvision
}
_MAXIMIZES = "${wpo.maximizes:${oc.select:eval.metric,return},${oc.select:eval.direction,auto}}"
# Hydra's sweepers would minimise whatever a job returns, and submitit would never requeue a job.
_PLUGIN_DEFAULTS = {
    "sweeper/optuna": ("direction", f"${{wpo.if:{_MAXIMIZES},maximize,minimize}}"),
    "sweeper/nevergrad": ("optim.maximize", _MAXIMIZES),
    "sweeper/ax": ("ax_config.experiment.minimize", f"${{wpo.if:{_MAXIMIZES},false,true}}"),
    "launcher/submitit_slurm": ("max_num_timeout", 100),
}
CONFIG_ERRORS = (HydraException, OmegaConfBaseException, yaml.YAMLError, UnicodeError)


class _PackageConfigs(SearchPathPlugin):
    """Keeps our groups in reach when ``--config-path`` names a user's own folder."""

    def manipulate_search_path(self, search_path: ConfigSearchPath) -> None:
        search_path.append("torchrl_wpo", f"file://{CONF}")


def _package_line(text: str) -> str:
    """Hydra misses a ``# @package`` that follows a byte-order mark, a ``---`` or a comment."""
    found = re.match(r"\ufeff?(?:[ \t]*(?:#.*|---)?\n)*?\s*(#\s*@package .*)", text)
    return found[1] if found else ""


def _prepare_hydra() -> None:
    Plugins.instance().register(_PackageConfigs)
    _private.clean_config_headers(ConfigSource, _package_line)
    _private.mend_hydras_parser(sys.modules["hydra.main"])
    _set_plugin_defaults()
    register_resolvers()
    os.environ["HYDRA_FULL_ERROR"] = "1"  # so that errors reach us, and are not printed


def _set_plugin_defaults() -> None:
    store = ConfigStore.instance()
    for name, (key, value) in _PLUGIN_DEFAULTS.items():
        if store.get_type(path := f"hydra/{name}.yaml") == ObjectType.CONFIG:
            entry = store.load(path)
            OmegaConf.update(entry.node, key, value)
            store.store(Path(name).name, entry.node, entry.group, entry.package, entry.provider)


def _without_namesakes(stored: dict[str, Any], folder: Path = CONF) -> dict[str, Any]:
    keys = set(Config.model_fields) - {"experiment", *GROUPS} if folder == CONF else set()
    return {
        name: _without_namesakes(entry, folder / name) if isinstance(entry, dict) else entry
        for name, entry in stored.items()
        if name not in keys and not (folder / name).is_file()
    }


@contextmanager
def namesakes_hidden() -> Iterator[None]:
    """Hide each config or group in Hydra's store that has the name of one of our files or keys.

    Hydra would take it for that file's schema, or take the key for that group. TorchRL stores a
    ``logger/csv`` and a ``checkpoint`` group of its own.
    """
    Plugins.instance()  # plugins store their configs once, and those must outlive this block
    store = ConfigStore.instance()
    theirs, store.repo = store.repo, _without_namesakes(store.repo)
    try:
        yield
    finally:
        store.repo = theirs


def register_resolvers() -> None:
    OmegaConf.register_new_resolver(
        "wpo.if", lambda test, yes, no: yes if test else no, replace=True
    )
    OmegaConf.register_new_resolver("wpo.maximizes", maximizes, replace=True)


def plain(cfg: DictConfig) -> Any:
    return OmegaConf.to_container(cfg, resolve=True, throw_on_missing=True)


def without_helpers(values: dict[str, Any], *sources: Any) -> dict[str, Any]:
    """Drop the user's own top-level keys that an interpolation in ``sources`` reads."""
    text = "".join(str(OmegaConf.to_container(source)) for source in sources)
    read = set(re.findall(r"\$\{(?:oc\.select:)?\s*\.*(\w+)", text))
    helpers = read - {"resume", *Config.model_fields}
    return {key: value for key, value in values.items() if key not in helpers}


@contextmanager
def quiet_libraries() -> Iterator[None]:
    """Silence TorchRL's and torch's notes about their own workings."""
    warnings.filterwarnings("ignore", "Using lock_|`torch._prims_common.check`")  # from compiling
    warnings.filterwarnings("ignore", r"`isinstance\(treespec")  # from exporting to ONNX
    loggers = {logging.getLogger(name): least for name, least in _LEAST_LEVELS.items()}
    with ExitStack() as stack:
        for logger, least in loggers.items():
            stack.callback(logger.setLevel, logger.level)
            logger.setLevel(max(logger.level, least))
        yield


def show_warnings() -> None:
    """Print the package's warnings, which Hydra's own logging would swallow."""
    logger = logging.getLogger("torchrl_wpo")
    logger.handlers, logger.propagate, logger.disabled = [logging.StreamHandler()], False, False


def one_line(error: BaseException) -> str:
    lines = [line.strip() for line in str(error).splitlines() if line.strip()]
    if isinstance(error, HydraException):
        text = " ".join(lines).partition("Config search path")[0].partition("See https")[0]
        if "is not in struct" in str(error.__cause__):  # Hydra would suggest adding the key
            text = unknown_key(error.__cause__.full_key)  # type: ignore[union-attr]
            if section := re.match(r"[\w.]*env\.kwargs\.", text):
                text = f"A keyword of the environment needs a plus sign: +{section[0]}NAME=VALUE."
        lines = [text]
    return " ".join(lines)


def fail(error: BaseException) -> NoReturn:
    sys.exit(f"Error: {one_line(error)}")


def run_command(task: Callable[[DictConfig], Any], config_name: str) -> None:
    """Compose the config from the command line, and call ``task`` on it."""
    sweep = bool({"-m", "--multirun", "hydra.mode=MULTIRUN"} & set(sys.argv))
    sys.argv[1:] = [as_hydra_reads(argument, sweep) for argument in sys.argv[1:]]
    if sweep:
        sys.argv[1:] = open_swept_groups(sys.argv[1:])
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
        finally:  # a sweep composes its next job beside whatever this one has imported
            store = ConfigStore.instance()
            store.repo = _without_namesakes(store.repo)

    try:
        with namesakes_hidden():
            hydra.main(str(CONF), config_name, version_base="1.3")(job)()
    except (RunError, OSError, *CONFIG_ERRORS) as error:
        if needs_traceback(error):
            raise
        fail(error)
    except KeyboardInterrupt:
        sys.exit(130)
