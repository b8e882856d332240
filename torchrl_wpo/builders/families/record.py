"""What a policy family tells the other builders."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor

from torchrl_wpo.config.schema import Policy
from torchrl_wpo.envs.actions import ActionWriter


class Parts(NamedTuple):
    """The end of a policy's network.

    Attributes:
        head: a module that splits ``head.in_features`` numbers into a distribution's parameters.
        parameters: the names of those parameters.
        distribution: makes the distribution from them, by name.
        start: changes, in place, the zero bias of the layer before the head.
    """

    head: Any
    parameters: Sequence[str]
    distribution: Callable[..., Any]
    start: Callable[[Tensor], Any] = lambda bias: None


@dataclass(frozen=True)
class Family:
    """A value of ``policy=``.

    Attributes:
        make: makes the parts from ``cfg.policy``, the action's description, and whether the
            algorithm is off-policy.
        schema: the keys under ``policy``.
        gaussian: whether it is a Gaussian. ``None`` means that only the loss can tell.
        diagonal: whether it may be a diagonal Gaussian.
        discrete: whether it also serves discrete actions.
        capturable: whether its update compiles as one graph and never waits for the GPU.
        width: the length of the interval on which it draws each bounded action.
    """

    make: Callable[[Any, ActionWriter, bool], Parts]
    schema: type[Policy] = Policy
    gaussian: bool | None = False
    diagonal: bool = False
    discrete: bool = False
    capturable: bool = True
    width: float = 2.0


def is_squashed(actions: ActionWriter, off_policy: bool) -> bool:
    """On-policy losses score stored actions, which a saturated tanh would blur, so those clip."""
    return off_policy and actions.bounded
