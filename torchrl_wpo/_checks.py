"""Checks of arguments and settings. Each takes keywords, and its message names the invalid one."""

import math
from collections.abc import Callable
from numbers import Integral, Real
from typing import Any, ClassVar

from torch import Tensor

Check = Callable[..., object]


def check_choice(name: str, value: object, *choices: object) -> None:
    if value not in choices:
        raise ValueError(f"{name} must be one of {choices}, got {value!r}.")


def check_count(**values: object) -> None:
    for name, value in values.items():
        if isinstance(value, bool) or not isinstance(value, Integral) or value < 1:
            raise ValueError(f"{name} must be a positive integer, got {value!r}.")


def _check_numbers(values: dict[str, Any], is_valid: Callable[[float], bool], wanted: str) -> None:
    for name, value in values.items():
        if not isinstance(value, Real) or not is_valid(float(value)):
            raise ValueError(f"{name} must be {wanted}, got {value!r}.")


def check_finite(**values: object) -> None:
    _check_numbers(values, math.isfinite, "a finite number")


def check_non_negative(**values: object) -> None:
    _check_numbers(values, lambda x: 0 <= x < math.inf, "a finite number, 0 or more")


def check_positive(**values: object) -> None:
    _check_numbers(values, lambda x: 0 < x < math.inf, "a finite number above 0")


def check_fraction(**values: object) -> None:
    _check_numbers(values, lambda x: 0 < x <= 1, "above 0 and at most 1")


def check_ratio(**values: object) -> None:
    _check_numbers(values, lambda x: 1 < x < math.inf, "finite and above 1")


def one_of(*choices: object) -> Check:
    """Return a check that accepts only ``choices``."""

    def check(**values: object) -> None:
        for name, value in values.items():
            check_choice(name, value, *choices)

    return check


def optional(check: Check, default: object = None) -> Check:
    """Return a check that accepts ``default``, and whatever ``check`` accepts."""
    return lambda **values: check(**{name: x for name, x in values.items() if x != default})


class CheckedSettings:
    """Checks each assignment to a setting, whether the constructor makes it or a user does later.

    Attributes:
        CHECKS: the check of each setting. A tensor, as a schedule may give, passes unread.
    """

    CHECKS: ClassVar[dict[str, Check]] = {}

    def __setattr__(self, name: str, value: Any) -> None:
        if name in self.CHECKS and not isinstance(value, Tensor):
            self.CHECKS[name](**{name: value})
        super().__setattr__(name, value)
