"""The errors that the commands report in a line or two."""

import pkgutil
from importlib.util import find_spec
from typing import Any


class RunError(Exception):
    """Something that the user can mend. The message names the cause and the fix."""


def require_extra(module: str, extra: str, need: str) -> None:
    if find_spec(module) is None:
        older = f" An older pip needs it spelt {extra.replace('_', '-')}." * ("_" in extra)
        raise RunError(
            f"{need} needs {module}: install the extra, with pip install '.[{extra}]'.{older}"
        )


def locate(key: str, path: str) -> Any:
    """The object at the import path that the config gives for ``key``."""
    try:
        return pkgutil.resolve_name(path)
    except (ImportError, AttributeError, ValueError) as error:
        raise RunError(f"{key}={path} cannot be imported: {error}.") from error
