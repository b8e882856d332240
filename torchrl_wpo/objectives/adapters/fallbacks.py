"""Going on to a slower method where a layer has no rule for a quicker one."""

import re
import warnings
from collections.abc import Callable
from typing import Any, TypeVar

T = TypeVar("T")

# torch raises a plain RuntimeError for a missing rule, so only its text tells it from a bug.
_MISSING_RULE = re.compile(
    r"vmap|functorch|torch\.func|[Bb]atching rule|BatchedTensor|TensorWrapper"
    r"|(function|\)) transform|Tensor that doesn't have storage|saved tensor hooks"
    r"|derivative for .* is not implemented|[Dd]ouble backward|differentiate twice"
    r"|use_reentrant=True|batched tensor|[Ss]parse( \w+)? tensors"
    r"|from user code:"  # torch.compile's own crash, at a break in the graph in torch.func
)


class UnfitError(RuntimeError):
    """A method would give a wrong result for this network."""


class Fallbacks:
    """Tries methods in turn for one loss, and tells the user once of each that it falls back on."""

    def __init__(self) -> None:
        self._told: set[str] = set()
        self._chosen: dict[str, str] = {}

    def warn_once(self, message: str, cause: str = "") -> None:
        if message not in self._told:
            self._told.add(message)
            warnings.warn(f"{message} The cause is: {cause}" if cause else message, stacklevel=2)

    def first_that_works(
        self, task: str, methods: dict[str, Any], remember: bool, attempt: Callable[[Any], T]
    ) -> T:
        """Return ``attempt(method)`` for the first method that the network's layers allow.

        Args:
            task: what the methods do, as the subject of a sentence.
            methods: the methods by their names, with the preferred one first.
            remember: start later calls for this task from the method that worked.
            attempt: does the task. Any error that is not about a missing rule is raised.
        """
        names, cause = list(methods), ""
        if task in self._chosen:
            names = names[names.index(self._chosen[task]) :]
        for name in names[:-1]:
            try:
                result = attempt(methods[name])
                break
            except (RuntimeError, AssertionError) as error:
                is_declared = isinstance(error, UnfitError | NotImplementedError)
                if not (is_declared or _MISSING_RULE.search(str(error))):
                    raise
                cause = str(error).strip().partition("\n")[0]
        else:
            name, result = names[-1], attempt(methods[names[-1]])
        if name != names[0]:
            self.warn_once(f"{task} falls back on {name}.", cause)
            if remember:
                self._chosen[task] = name
        return result
