"""Deciding what a new run's policy reads and gives, from its environment."""

import logging
import math
from dataclasses import replace
from typing import Any

import gymnasium as gym
import numpy as np
import torch

from torchrl_wpo._errors import RunError
from torchrl_wpo.envs import gym_spaces, torchrl_specs
from torchrl_wpo.envs.lanes import as_array, first_observation
from torchrl_wpo.envs.spaces import Action, Leaf, Path, Spaces, name_of
from torchrl_wpo.envs.tabular import FiniteMDPEnv

_log = logging.getLogger(__name__)
# Where a bound cannot be infinite, people write a type's largest number, or one nearly as large.
_NO_BOUND = 1e18
# Values further than this factor from 1 could overflow or vanish in float32.
_EXTREME = 1e18


def reader_of(env: Any) -> Any:
    """The module that reads this kind of environment's spaces."""
    return gym_spaces if isinstance(env, gym.Env) else torchrl_specs


def in_order(leaves: list[Leaf]) -> list[Leaf]:
    return sorted(leaves, key=lambda leaf: str(leaf.key[0] if len(leaf.key) == 1 else leaf.key))


def check_fits(spaces: Spaces, env: Any) -> None:
    spaces.check_fits(reader_of(env).observations(env)[0], reader_of(env).action(env))


def survey(env: Any, *, normalize: bool, seed: int) -> Spaces:
    """The spaces of a new run. It resets ``env`` once, with ``seed``.

    Args:
        env: a ``gymnasium.Env`` or an ``EnvBase``.
        normalize: whether the policy will standardise its observations. If so, it is free to
            measure them from any origin and in any unit.
        seed: the seed of that reset.
    """
    action = _with_real_bounds(reader_of(env).action(env))
    leaves = _readable(env)
    mask = _find_mask(env, leaves, action)
    observation = first_observation(env, seed)
    for index, leaf in enumerate(leaves):
        if index == mask:
            leaves[index] = replace(leaf, dtype="bool", classes=(), start=())
        elif leaf.classes:
            leaves[index] = replace(leaf, dtype="int64")
        elif not leaf.flattened:
            first = as_array(leaf.pick(observation), leaf)
            leaf = replace(leaf, dtype=held_dtype(leaf.dtype, str(first.dtype)))
            leaves[index] = _measured_from(first, leaf) if normalize and not leaf.discrete else leaf
    core = getattr(env, "unwrapped", None)
    features = core.features if isinstance(core, FiniteMDPEnv) else None
    table = None if features is None else torch.tensor(features, dtype=torch.float64)
    return Spaces(tuple(leaves), action, mask, features=table)


def held_dtype(*names: str) -> str:
    """A type that torch and NumPy share, and that loses nothing of these types' values."""
    kinds = set(names)
    if len(kinds) == 1 and kinds <= {"bool", "uint8"}:
        return names[0]
    if not any("float" in name for name in kinds):
        return "int64"
    return "float32" if kinds <= {"float16", "bfloat16", "float32"} else "float64"


def _readable(env: Any) -> list[Leaf]:
    leaves, others = reader_of(env).observations(env)
    records = set() if isinstance(env, gym.Env) else torchrl_specs.bookkeeping(env)

    def observed(path: Path) -> bool:
        return not any(path[: len(record)] == record for record in records)

    leaves = [leaf for leaf in leaves if observed(leaf.path) and leaf.size]
    if arrays := [leaf for leaf in leaves if not leaf.flattened]:
        leaves, others = arrays, others + [leaf.path for leaf in leaves if leaf.flattened]
    left_out = ", ".join(repr(name_of(path)) for path in others if observed(path))
    if not leaves:
        detail = f": {left_out} is no array of a fixed shape" if left_out else ""
        raise RunError(f"The environment has no numeric observation{detail}.")
    if left_out:
        _log.warning(
            f"The policy does not read the observation {left_out}, which is no array of a fixed "
            "shape. If it matters, turn it into one with a wrapper."
        )
    return in_order(leaves)


def _find_mask(env: Any, leaves: list[Leaf], action: Action) -> int | None:
    named = None if isinstance(env, gym.Env) else torchrl_specs.mask_path(env)
    masks = [
        leaf
        for leaf in leaves
        if (leaf.path == named if named else leaf.path[-1:] == ("action_mask",))
    ]
    if not (masks and action.choices):
        return None
    mask = min(masks, key=lambda leaf: len(leaf.path))
    if math.prod(mask.shape) != action.choices:
        raise RunError(
            f"The mask {mask.name!r} has shape {list(mask.shape)}, and the action is {action}."
        )
    return leaves.index(mask)


def _measured_from(first: np.ndarray, leaf: Leaf) -> Leaf:
    """Keep what rounding to float32 would lose: the changes in a timestamp, or a tiny value."""
    if leaf.dtype not in ("float64", "int64"):
        return leaf
    origin = np.nan_to_num(first.astype(leaf.dtype).flatten(), nan=0, posinf=0, neginf=0)
    size = np.abs(origin, dtype=float)
    extreme = (size > _EXTREME) | ((size > 0) & (size < 1 / _EXTREME))
    unit = np.where(extreme, size, 1.0).tolist() if extreme.any() else ()
    return replace(leaf, origin=tuple(origin.tolist()), unit=tuple(unit))


def _with_real_bounds(action: Action) -> Action:
    limit = 2**31 - 1 if action.dtype == "int32" else _NO_BOUND
    low, high = (
        tuple(bound if bound is not None and abs(bound) < limit else None for bound in side)
        for side in (action.low, action.high)
    )
    return replace(action, low=low, high=high)
