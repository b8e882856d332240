"""The errors that the commands report in a line or two."""

import pkgutil
import site
import sysconfig
import traceback
from collections.abc import Iterator
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

_PACKAGE = Path(__file__).parent


class RunError(Exception):
    """Something that the user can mend. The message names the cause and the fix."""


def require_extra(module: str, extra: str, need: str) -> None:
    if find_spec(module) is None:
        raise RunError(f"{need} needs {module}: install the extra, with pip install '.[{extra}]'.")


def _resolve(path: str) -> Any:
    try:
        return pkgutil.resolve_name(path)
    except AttributeError as error:
        # pkgutil takes a submodule whose import fails for a missing attribute of its package.
        if hasattr(error.obj, "__path__"):
            name = f"{getattr(error.obj, '__name__', '')}.{error.name}"
            if find_spec(name):
                import_module(name)
        raise


def locate(key: str, path: str) -> Any:
    """The object at the import path that the config gives for ``key``."""
    try:
        return _resolve(path)
    except (ImportError, AttributeError, ValueError) as error:
        if raised_by_user(error):
            raise
        raise RunError(f"{key}={path} cannot be imported: {error}.") from error


def _files(error: BaseException | None) -> Iterator[Path]:
    """The source files through which an error, and any that it arose from, was raised."""
    while error is not None:
        for frame, _ in traceback.walk_tb(error.__traceback__):
            yield Path(frame.f_code.co_filename)
        error = error.__cause__ or error.__context__


def raised_by_user(error: BaseException) -> bool:
    """Whether it passed through code that is neither ours nor installed, and so may be mended."""
    installed = [sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages()]
    homes = [_PACKAGE, *map(Path, installed)]
    return any(
        file.is_absolute() and not any(map(file.is_relative_to, homes)) for file in _files(error)
    )


def needs_traceback(error: BaseException) -> bool:
    """Whether it came from the user's code, or from any environment's reset or step."""
    from_env = any(file.is_relative_to(_PACKAGE / "envs") for file in _files(error))
    return not isinstance(error, RunError) and (from_env or raised_by_user(error))
