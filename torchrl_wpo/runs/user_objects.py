"""The objects that Python gives a run, and how its config records them."""

import logging
import os
import pkgutil
from contextlib import suppress
from typing import Any

from torchrl.envs import EnvBase

from torchrl_wpo._errors import RunError
from torchrl_wpo._schema import value_at
from torchrl_wpo.envs.kinds import is_environment, what_to_pass
from torchrl_wpo.learners.settings import PARTS, PYTHON
from torchrl_wpo.runs.config import Config, EnvConfig

_log = logging.getLogger(__name__)


class UserObjects:
    """``fit``'s arguments of these names, and of the ``PARTS``. ``None`` is the config's."""

    def __init__(self, env: Any = None, eval_env: Any = None, **parts: Any) -> None:
        self.env, self.eval_env = env, eval_env
        self.parts = {name: part for name, part in parts.items() if part is not None}
        for name, env in (("env", self.env), ("eval_env", self.eval_env)):
            if _is_object(env) and not (is_environment(env) or callable(env)):
                raise RunError(
                    f"{name} must be a name, an environment, or a callable that makes one. "
                    + what_to_pass(env)
                )

    def has_objects(self) -> bool:
        return _is_object(self.env) or _is_object(self.eval_env) or bool(self.parts)

    @property
    def env_name(self) -> str | None:
        return os.fspath(self.env) if isinstance(self.env, str | os.PathLike) else None

    @property
    def is_env(self) -> bool:
        return is_environment(self.env)

    def record(self, values: dict[str, Any]) -> None:
        """Say in a new run's plain config what it was given."""
        if self.env is not None:
            values["env"] |= self._env_values()
        for part in self.parts:
            parent, _, key = PARTS[part].rpartition(".")
            section = value_at(values, parent)
            if key not in section and part != "loss":
                raise RunError(f"{parent}={section['name']} takes no {part}.")
            section[key] = PYTHON

    def _env_values(self) -> dict[str, Any]:
        if self.env_name is not None:
            return {"name": self.env_name, "factory": None, "from_python": False}
        if not self.is_env and (path := _import_path(self.env)):
            return {"factory": path, "from_python": False}
        name = getattr(self.env, "__name__", None) if not self.is_env else None
        return {"name": name or type(self.env).__name__, "factory": None, "from_python": True}

    def attach(self, cfg: Config) -> None:
        """Put the objects in place of whatever the config names."""
        if _is_object(self.env):
            cfg.env.objects["env"] = self.env
        if self.eval_env is not None:  # a resumed run may be evaluated anew
            other = {"name": None} | UserObjects(self.eval_env)._env_values()
            cfg.eval.env = cfg.eval.env.model_copy(update=other)
            if other["from_python"]:
                cfg.eval.env.objects["env"] = self.eval_env
        for part, given in self.parts.items():
            if not cfg.named(part):
                raise RunError(f"This run was not trained with its own {part}, so it takes none.")
            cfg.objects[part] = given

    def warn_if_named_otherwise(self, cfg: Config) -> None:
        """A resumed run's config goes on naming what it named, whatever is given in its place."""
        named = {PARTS[part]: cfg.named(part) for part in self.parts if cfg.named(part) != PYTHON}
        is_named = cfg.env.factory is not None and _import_path(self.env) == cfg.env.factory
        if _is_object(self.env) and not (cfg.env.from_python or is_named):
            named["the environment"] = cfg.env.title
        for key, value in named.items():
            _log.warning(
                f"Training goes on with what you passed, but this run names {key} {value}, which "
                "load and evaluate will use. If they differ, start a new run with init_from."
            )

    def in_place_of(self, own: EnvConfig) -> EnvConfig:
        """A run's ``env`` section, for the given environment. Wrappers and repeats stay."""
        values = own.model_dump() | self._env_values()
        if self.env_name is not None:
            same_kind = self.env_name == own.title
        else:
            same_kind = not self.is_env and (own.from_python or own.factory is not None)
            values["pixels"] = False
        section = EnvConfig.model_validate(values | {"kwargs": own.kwargs if same_kind else {}})
        if self.env_name is None:
            section.objects["env"] = self.env
        return section


def _is_object(env: Any) -> bool:
    return not isinstance(env, str | os.PathLike | None)


def _import_path(maker: Any) -> str | None:
    """The path by which another process would find a class or a function, if it has one."""
    with suppress(AttributeError, ImportError, ValueError):
        path = f"{maker.__module__}.{maker.__qualname__}"
        in_script = maker.__module__ in ("__main__", "__mp_main__")
        if not in_script and pkgutil.resolve_name(path) is maker:
            return path
    return None


def name_of(env: Any) -> str:
    """What to call an environment that no config names."""
    core = getattr(env, "base_env", env) if isinstance(env, EnvBase) else env.unwrapped
    name = getattr(getattr(core, "spec", None), "id", None)
    return name if isinstance(name, str) else type(core).__name__
