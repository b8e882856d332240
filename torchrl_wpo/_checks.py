"""Checks of arguments, with messages that name the argument."""

import math
from numbers import Integral, Real


def check_choice(name: str, value: object, *choices: object) -> None:
    if value not in choices:
        raise ValueError(f"{name} must be one of {choices}, got {value!r}.")


def check_count(**values: object) -> None:
    for name, value in values.items():
        if isinstance(value, bool) or not isinstance(value, Integral) or value < 1:
            raise ValueError(f"{name} must be a positive integer, got {value!r}.")


def check_finite(**values: object) -> None:
    for name, value in values.items():
        if not isinstance(value, Real) or not math.isfinite(value):
            raise ValueError(f"{name} must be a finite number, got {value!r}.")


def check_non_negative(**values: object) -> None:
    for name, value in values.items():
        if not isinstance(value, Real) or not 0 <= float(value) < math.inf:
            raise ValueError(f"{name} must be a finite number, 0 or more, got {value!r}.")


def check_positive(**values: object) -> None:
    for name, value in values.items():
        if not isinstance(value, Real) or not 0 < float(value) < math.inf:
            raise ValueError(f"{name} must be a finite number above 0, got {value!r}.")


def check_fraction(**values: object) -> None:
    for name, value in values.items():
        if not isinstance(value, Real) or not 0 < float(value) <= 1:
            raise ValueError(f"{name} must be above 0 and at most 1, got {value!r}.")


def check_ratio(**ratios: float) -> None:
    for name, ratio in ratios.items():
        if not 1 < ratio < math.inf:
            raise ValueError(f"{name} must be finite and above 1, got {ratio!r}.")
