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
from torchrl_wpo.objectives.adapters.unwrap import core_of, is_shipped, reparameterizes
from torchrl_wpo.objectives.families.table import find_row


def source_of(dist: Any) -> Any:
    """Return the distribution before any transforms or mixing, except those that torch names."""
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
    """Return whether the density is known to stay above 0 at an edge of its support."""
    source = source_of(dist)
    if not find_row(type(source))[1].hard_edge:
        return False
    return source is dist or _declared_support(dist) is not constraints.real


def may_have_hard_edge(dist: Any) -> bool:
    """Return whether an unknown class declares a bound, and its samples could be moved."""
    source = source_of(dist)
    if is_shipped(find_row(type(source))[0]) or not reparameterizes(dist):
        return False
    support = _declared_support(source)
    return hasattr(support, "lower_bound") or hasattr(support, "upper_bound")


def has_kink(dist: Any) -> bool:
    return find_row(type(source_of(dist)))[1].kink


def concentration_flag(limit: float, dist: Any) -> Tensor | None:
    """Return a tensor that says whether a concentration is below ``limit``, if there are any."""
    source = source_of(dist)
    names = find_row(type(source))[1].concentrations
    return torch.stack([(getattr(source, n) < limit).any() for n in names]).any() if names else None


def is_concentration_below(limit: float, dist: Any) -> bool:
    """Return whether a concentration is below ``limit``, or false where a graph cannot branch."""
    below = concentration_flag(limit, dist)
    return below is not None and may_read(below) and bool(below)
