"""Finding the densities for which WPO's cross term is not valid.

Its derivation integrates by parts. So the density must be smooth in the action, and must vanish
at the edge of its support.
"""

from typing import Any

import torch
from torch import Tensor
from torch import distributions as D
from torch.distributions import constraints

from torchrl_wpo._torch.autodiff import may_read
from torchrl_wpo.objectives.families.anatomy import core_of, reparameterizes
from torchrl_wpo.objectives.families.table import find_row
from torchrl_wpo.objectives.utils import is_shipped


def source_of(dist: Any) -> Any:
    """The distribution before any transforms or mixing, other than those that torch names."""
    dist = core_of(dist)
    if type(dist) is D.MixtureSameFamily:
        return source_of(dist.component_distribution)
    is_plain = type(dist) is D.TransformedDistribution or not is_shipped(type(dist))
    if isinstance(dist, D.TransformedDistribution) and is_plain:
        return source_of(dist.base_dist)
    return dist


def _declared_support(dist: Any) -> Any:
    try:
        support = dist.support
    except NotImplementedError:
        return None
    while isinstance(support, constraints.independent):
        support = support.base_constraint
    return support


def has_hard_edge(dist: Any) -> bool:
    """Whether the density is known to stay above 0 at an edge of its support."""
    source = source_of(dist)
    if not find_row(type(source))[1].hard_edge:
        return False
    return source is dist or _declared_support(dist) is not constraints.real


def may_have_hard_edge(dist: Any) -> bool:
    """Whether it is of an unknown class that declares a bound, and whose samples could be moved."""
    source = source_of(dist)
    if is_shipped(find_row(type(source))[0]) or not reparameterizes(dist):
        return False
    support = _declared_support(source)
    return hasattr(support, "lower_bound") or hasattr(support, "upper_bound")


def has_kink(dist: Any) -> bool:
    return find_row(type(source_of(dist)))[1].kink


def least_concentration_below(limit: float, dist: Any) -> Tensor | None:
    """Whether any concentration is below ``limit``, or ``None`` if the class has none."""
    source = source_of(dist)
    names = find_row(type(source))[1].concentrations
    return torch.stack([(getattr(source, n) < limit).any() for n in names]).any() if names else None


def is_concentration_below(limit: float, dist: Any) -> bool:
    """The same as a boolean. It is false in a compiled or captured graph, which cannot branch."""
    below = least_concentration_below(limit, dist)
    return below is not None and may_read(below) and bool(below)
