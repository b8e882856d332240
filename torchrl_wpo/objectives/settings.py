"""Settings that mean the same whether they are given to a loss or assigned to it later."""

from collections.abc import Callable
from typing import Any, ClassVar

from torch import Tensor

from torchrl_wpo._checks import check_choice

Check = Callable[..., None]
"""Takes a setting as a keyword, and raises if its value is invalid."""


def one_of(*choices: object) -> Check:
    def check(**values: object) -> None:
        for name, value in values.items():
            check_choice(name, value, *choices)

    return check


def optional(check: Check) -> Check:
    """``check``, which also lets ``None`` pass."""
    return lambda **values: check(**{n: v for n, v in values.items() if v is not None})


class Settings:
    """Checks each assignment to a setting. A loss reads its settings anew in every call.

    Attributes:
        CHECKS: the check of each setting. A tensor, as a schedule may give, passes unread.
    """

    CHECKS: ClassVar[dict[str, Check]] = {}

    def __setattr__(self, name: str, value: Any) -> None:
        if name in self.CHECKS and not isinstance(value, Tensor):
            self.CHECKS[name](**{name: value})
        super().__setattr__(name, value)
