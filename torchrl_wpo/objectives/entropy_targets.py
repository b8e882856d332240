"""The entropies that the temperatures aim at, when the user names none."""

import math
from typing import Any

import torch
from tensordict import NestedKey
from torch import Tensor
from torchrl.data import Binary, Categorical, Composite, MultiCategorical, MultiOneHot, OneHot

from torchrl_wpo.geometry.shapes import sum_to, total
from torchrl_wpo.objectives.families.categorical import CategoricalFamily
from torchrl_wpo.objectives.policy import Draws, Policy
from torchrl_wpo.objectives.utils import as_path


def leaf_spec(spec: Any, key: NestedKey) -> tuple[Any, int]:
    """The spec of the action under ``key``, if any, and its dimensions that index states."""
    if not isinstance(spec, Composite):
        return spec, 0
    for name in as_path(key):
        if not isinstance(spec, Composite):
            return None, 0
        spec, ndim = spec.get(name, None), spec.ndim
    return spec, ndim


def is_discrete_spec(spec: Any) -> bool:
    return isinstance(spec, Categorical | OneHot)


def class_counts(spec: Any) -> tuple[int, ...]:
    """The number of classes of each choice in a discrete spec."""
    if isinstance(spec, OneHot):
        each = spec.nvec if isinstance(spec, MultiOneHot) else [spec.shape[-1]]
        return tuple(map(int, each)) * spec.shape[:-1].numel()
    if isinstance(spec, MultiCategorical):
        return tuple(spec.nvec.expand(spec.shape).flatten().tolist())
    return (2 if isinstance(spec, Binary) else spec.n,) * spec.shape.numel()


def size_of_spec(spec: Any, ndim: int) -> float:
    """An action's number of dimensions or, if it is discrete, its largest possible entropy."""
    if isinstance(spec, Composite):  # a group of parts
        return sum(size_of_spec(part, ndim) for part in spec.values(True, True) if part is not None)
    if not is_discrete_spec(spec):
        return spec.shape[ndim:].numel()
    return sum(map(math.log, class_counts(spec))) / spec.shape[:ndim].numel()


def sizes_of_policy(policy: Policy, draws: Draws) -> list[float]:
    """The same for each part of a policy, where no spec says."""
    sizes = []
    for (key, family), draw in zip(policy.parts, draws, strict=True):
        if isinstance(family, CategoricalFamily):
            sizes.append(_largest_entropy(family, policy.ndim))
        elif family.discrete:
            raise ValueError(f"The choices of {key!r} cannot be counted: give target_entropy.")
        else:
            sizes.append(draw.latent.shape[policy.ndim + 1 :].numel())
    return sizes


def _largest_entropy(family: CategoricalFamily, ndim: int) -> float:
    return family.probs.shape[ndim:-1].numel() * math.log(family.width)


def allowed_entropy(policy: Policy) -> Tensor | None:
    """The largest entropy of the choices that are allowed in each state, if all can be counted."""
    families = [family for family in policy.families if family.discrete]
    if not families or not all(isinstance(family, CategoricalFamily) for family in families):
        return None
    counts = [family.allowed().sum(-1, dtype=torch.float32) for family in families]
    return total([sum_to(count.log(), policy.ndim) for count in counts])
