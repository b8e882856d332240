"""Keeps the modules that version 0.2 had in ``torchrl_wpo.trainers`` importable."""

from importlib import import_module
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

# Each old module, and the modules that now hold its names. A later one takes precedence.
MOVED = {
    "agent": "envs.agent collectors.explorer",
    "checkpoints": "record.checkpoints",
    "collectors": "builders.collectors",
    "config": "builders.algorithms.off_policy builders.algorithms.wpo builders.algorithms.ppo"
    " builders.algorithms.npg builders.algorithms.log_linear builders.schema builders.config",
    "curves": "record.curves",
    "deploy": "record.export record.video",
    "envs": "builders.run_envs builders.environments",
    "errors": "_errors",
    "evaluation": "collectors.evaluation",
    "finite": "data.finite",
    "finite_mdp": "envs.finite_mdp",
    "interface": "envs.interface envs.actions",
    "learner": "trainers.learners.base",
    "line_search": "trainers.steppers.line_search",
    "loggers": "record.loggers",
    "metrics": "record.metrics",
    "off_policy": "trainers.learners.off_policy",
    "on_policy": "trainers.learners.on_policy",
    "policies": "modules.networks builders.families.gaussian builders.families.beta"
    " builders.agents",
    "progress": "record.progress",
    "replay": "data.replay",
    "run": "trainers.loop builders.run",
    "run_folder": "record.run_folder builders.saved_run",
    "samplers": "collectors.samplers",
    "update": "trainers.steppers.update",
}
_RENAMED = {"RunFolder": "SavedRun", "Sac": "OffPolicy"}


class MovedModules(MetaPathFinder, Loader):
    """Makes an old module when it is imported, from the names in its new homes."""

    def find_spec(self, fullname: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        package, _, name = fullname.rpartition(".")
        return ModuleSpec(fullname, self) if package == __package__ and name in MOVED else None

    def exec_module(self, module: ModuleType) -> None:
        names = vars(module)
        for home in MOVED[module.__name__.rpartition(".")[2]].split():
            held = vars(import_module(f"torchrl_wpo.{home}"))
            names.update({name: value for name, value in held.items() if name[0] != "_"})
        names.update({old: names[new] for old, new in _RENAMED.items() if new in names})
