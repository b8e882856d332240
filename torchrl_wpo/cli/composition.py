"""Composing a run's config from Python, where the caller may have a Hydra of their own."""

import os
import re
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import hydra
import numpy as np
import torch
from hydra.core.global_hydra import GlobalHydra
from hydra.core.utils import JobRuntime
from hydra.version import VersionBase
from omegaconf import OmegaConf

from torchrl_wpo._errors import RunError
from torchrl_wpo._schema import CONF, GROUPS
from torchrl_wpo.cli import command
from torchrl_wpo.cli.overrides import (
    as_hydra_reads,
    name_experiment,
    overridden_paths,
    resumed_groups,
)

_ONE_AT_A_TIME = threading.Lock()  # Hydra's state is global


@contextmanager
def _own_hydra() -> Iterator[None]:
    with _ONE_AT_A_TIME, command.namesakes_hidden():
        singletons: list[Any] = [kind.instance() for kind in (GlobalHydra, VersionBase, JobRuntime)]
        theirs = [dict(vars(singleton)) for singleton in singletons]
        try:
            for singleton in singletons:
                type(singleton).__init__(singleton)
            hydra.initialize_config_dir(str(CONF), "train", version_base="1.3")
            command.register_resolvers()
            yield
        finally:
            for singleton, state in zip(singletons, theirs, strict=True):
                vars(singleton).update(state)


def _plain(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _plain(inner) for key, inner in value.items()}
    if isinstance(value, Sequence) and not isinstance(value, str | bytes):
        return list(map(_plain, value))
    if isinstance(value, np.generic | np.ndarray):
        return value.tolist()
    if isinstance(value, torch.device):
        return str(value)
    if callable(value):
        raise RunError(f"A config holds only plain values: give the import path of {value!r}.")
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _changes(path: list[str], value: Any) -> Iterator[tuple[list[str], Any]]:
    """Each value to set, with its path. A dictionary that is the user's own data stays whole."""
    is_section = isinstance(value, dict) and all(isinstance(key, str) for key in value)
    if is_section and "kwargs" not in path[:-1]:
        for key, inner in value.items():
            yield from _changes([*path, key], inner)
    else:
        yield path, value


def compose_run(
    overrides: Sequence[str], settings: Mapping[str, Any], folder: Any
) -> tuple[dict[str, Any], list[list[str]], str]:
    """The plain config, the path to each value that the user set, and a new run's folder."""
    for override in overrides:
        if not isinstance(override, str):
            raise RunError(f'An override is a string, such as "seed=1": got {override!r}.')
        if re.match(r"[^'\"\s]*\s+[+~]*[\w.]+=", override):
            raise RunError(f"{override!r} holds several overrides: pass each as its own string.")
    settings = _plain(settings)
    if not isinstance(settings.get("resume"), str | None):
        raise RunError(f"resume is the folder of a run: got {settings['resume']!r}.")
    groups = [key for key in (*GROUPS, "preset") if isinstance(settings.get(key), str)]
    arguments = [*overrides, *(f"{key}={settings.pop(key)}" for key in groups)]
    for group, key in GROUPS.items():  # a section that names an option also chooses it
        if isinstance(settings.get(group), dict) and key in settings[group]:
            arguments.append(f"{group}={settings[group].pop(key)}")
    resume = [f"resume={settings['resume']}"] if settings.get("resume") else []
    chosen = resumed_groups(arguments + resume)
    arguments = [as_hydra_reads(argument, sweep=False) for argument in arguments]
    changes = [change for key, x in settings.items() for change in _changes(key.split("."), x)]
    try:
        with _own_hydra():
            cfg = hydra.compose("config", chosen + arguments, return_hydra_config=True)
            for path, value in changes:
                OmegaConf.update(
                    cfg, ".".join(path), value, merge=isinstance(value, dict), force_add=True
                )
            choices = dict(cfg.hydra.runtime.choices)
            new_folder = cfg.hydra.run.dir if folder is None else os.fspath(folder)
            OmegaConf.set_struct(cfg, False)
            del cfg["hydra"]
            values = command.without_helpers(command.plain(cfg), cfg)
    except command.CONFIG_ERRORS as error:
        raise RunError(command.one_line(error)) from error
    name_experiment(values, choices, arguments)
    resumed = values["resume"]
    places = {Path(path).expanduser().resolve() for path in (resumed, folder) if path}
    if len(places) > 1:
        raise RunError(
            f"A resumed run goes on in its own folder, {resumed}. To start a new one in {folder} "
            "from its networks, use init_from in place of resume."
        )
    return values, overridden_paths(arguments) + [path for path, _ in changes], new_folder
