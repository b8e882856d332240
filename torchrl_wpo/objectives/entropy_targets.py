"""The entropies that the temperatures aim at, when the user names none."""

import math
from typing import Any

import torch
from tensordict import NestedKey
from torch import Tensor
from torchrl.data import Binary, Categorical, Composite, MultiCategorical, MultiOneHot, OneHot

from torchrl_wpo.geometry.shapes import sum_to, total
from torchrl_wpo.objectives.families.categorical import CategoricalFamily
from torchrl_wpo.objectives.keys import as_path
from torchrl_wpo.objectives.policy import FactoredPolicy, Samples


def leaf_spec(spec: Any, key: NestedKey) -> tuple[Any, int]:
    """Return the spec of the action under ``key``, if any, and its dimensions that index states."""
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
    """Return the number of classes of each choice in a discrete spec."""
    if isinstance(spec, OneHot):
        each = spec.nvec if isinstance(spec, MultiOneHot) else [spec.shape[-1]]
        return tuple(map(int, each)) * spec.shape[:-1].numel()
    if isinstance(spec, MultiCategorical):
        return tuple(spec.nvec.expand(spec.shape).flatten().tolist())
    return (2 if isinstance(spec, Binary) else spec.n,) * spec.shape.numel()


def size_of_spec(spec: Any, ndim: int) -> float:
    """Return an action's number of dimensions or, if it is discrete, its largest entropy."""
    if isinstance(spec, Composite):  # a group of parts
        return sum(size_of_spec(part, ndim) for part in spec.values(True, True) if part is not None)
    if not is_discrete_spec(spec):
        return spec.shape[ndim:].numel()
    return sum(map(math.log, class_counts(spec))) / spec.shape[:ndim].numel()


def sizes_of_policy(policy: FactoredPolicy, samples: Samples) -> list[float]:
    """Return each part's number of dimensions or, if it is discrete, its largest entropy."""
    sizes = []
    for key, family in policy.parts.items():
        if isinstance(family, CategoricalFamily):
            sizes.append(family.probs.shape[policy.ndim : -1].numel() * math.log(family.width))
        elif family.discrete:
            raise ValueError(f"The choices of {key!r} cannot be counted: give target_entropy.")
        else:
            sizes.append(samples[key].latent.shape[policy.ndim + 1 :].numel())
    return sizes


def allowed_entropy(policy: FactoredPolicy) -> Tensor | None:
    """Return the largest entropy of each state's allowed choices, if all can be counted."""
    families = [family for family in policy.parts.values() if family.discrete]
    if not families or not all(isinstance(family, CategoricalFamily) for family in families):
        return None
    counts = [family.allowed().sum(-1, dtype=torch.float32) for family in families]
    return total([sum_to(count.log(), policy.ndim) for count in counts])
