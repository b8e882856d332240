"""Hearing what a method of the user's environment returns, with no wrapper in between."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any
from unittest import mock


def listening(owner: Any, method: str, hear: Callable[[Any], Any]) -> AbstractContextManager[Any]:
    """Within it, ``hear`` is given each result of ``owner``'s method.

    A wrapper would hide the attributes of ``owner`` from the user's own wrappers. The method is no
    closure, so that an environment which copies itself to plan ahead goes on to step the copy.
    """
    return mock.patch.object(owner, method, partial(_call, getattr(owner, method), hear))


def _call(method: Any, hear: Callable[[Any], Any], *arguments: Any, **keywords: Any) -> Any:
    hear(result := method(*arguments, **keywords))
    return result
