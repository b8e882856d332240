"""Going on to a slower method where a layer has no rule for a quicker one."""

import re
import warnings
from collections.abc import Callable, Mapping
from typing import TypeVar

T = TypeVar("T")

# torch raises a plain RuntimeError for a missing rule, so only its text tells it from a bug.
_MISSING_RULE = re.compile(
    "|".join(
        [
            r"vmap|functorch|torch\.func|[Bb]atching rule|BatchedTensor|TensorWrapper",
            r"(function|\)) transform|Tensor that doesn't have storage|saved tensor hooks",
            r"derivative for .* is not implemented|[Dd]ouble backward|differentiate twice",
            r"use_reentrant=True|batched tensor|[Ss]parse( \w+)? tensors",
            r"from user code:",  # torch.compile's own crash, at a break in the graph in torch.func
        ]
    )
)


class UnfitError(RuntimeError):
    """A method would give a wrong result for this network."""


def _is_missing_rule(error: Exception) -> bool:
    is_declared = isinstance(error, UnfitError | NotImplementedError)
    return is_declared or _MISSING_RULE.search(str(error)) is not None


class Fallbacks:
    """Tries methods in turn for one loss, and tells the user once of each that it falls back on."""

    def __init__(self) -> None:
        self._told: set[str] = set()

    def tell(self, message: str, cause: str = "") -> None:
        """Warn, unless this loss has given the same ``message`` before."""
        if message not in self._told:
            self._told.add(message)
            warnings.warn(f"{message} The cause is: {cause}" if cause else message, stacklevel=2)

    def first_that_works(self, task: str, methods: Mapping[str, Callable[[], T]]) -> T:
        """The result of the first method that the network's layers allow. Other errors are raised.

        Args:
            task: what the methods do, as the subject of a sentence.
            methods: the methods by their names, with the preferred one first.
        """
        *earlier, last = methods
        cause = ""
        for name in earlier:
            try:
                result = methods[name]()
                break
            except (RuntimeError, AssertionError) as error:
                if not _is_missing_rule(error):
                    raise
                cause = str(error).strip().partition("\n")[0]
        else:
            name, result = last, methods[last]()
        if cause:
            self.tell(f"{task} falls back on {name}.", cause)
        return result
