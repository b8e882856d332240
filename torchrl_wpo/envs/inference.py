"""Deciding what a new run's policy reads and gives, from its environment."""

import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import gymnasium as gym
import numpy as np
import torch

from torchrl_wpo._errors import RunError
from torchrl_wpo.envs import gym_spaces, torchrl_specs
from torchrl_wpo.envs.actions import Action
from torchrl_wpo.envs.lanes import as_array, first_observation
from torchrl_wpo.envs.spaces import Leaf, Path, Spaces, name_of
from torchrl_wpo.envs.tabular import FiniteMDPEnv

_log = logging.getLogger(__name__)
# Values further than this factor from 1 could overflow or vanish in float32.
_EXTREME = 1e18


@dataclass(frozen=True)
class Wishes:
    """What the user asks of a run's observations.

    Attributes:
        normalize: whether the policy will standardise them. If so, it is free to measure them
            from any origin and in any unit.
        actor: the names of those that the actor reads, or ``None`` for all.
        critic: those that the critic reads, or ``None`` for the actor's.
        stack: how many of the latest values of each the networks see.
        least_side: an array with a shorter side is no image. With ``None``, no array is one.
    """

    normalize: bool = False
    actor: Sequence[str] | None = None
    critic: Sequence[str] | None = None
    stack: int = 1
    least_side: int | None = None


def reader_of(env: Any) -> Any:
    """The module that reads this kind of environment's spaces."""
    return gym_spaces if isinstance(env, gym.Env) else torchrl_specs


def in_order(leaves: list[Leaf]) -> list[Leaf]:
    return sorted(leaves, key=lambda leaf: str(leaf.key[0] if len(leaf.key) == 1 else leaf.key))


def fitting(spaces: Spaces, env: Any) -> Spaces:
    """Saved spaces, once it is checked that the environment still has them."""
    action = reader_of(env).action(env).with_real_bounds()
    try:
        spaces.check_fits(reader_of(env).observations(env)[0], action)
    except RunError as error:
        if spaces.gymnasium == isinstance(env, gym.Env):
            raise
        library = "Gymnasium" if spaces.gymnasium else "TorchRL"
        raise RunError(f"The run was trained in a {library} environment, and needs one.") from error
    if (action.low, action.high) != (spaces.action.low, spaces.action.high):
        _log.warning(
            f"The policy's actions lie between {list(spaces.action.low)} and "
            f"{list(spaces.action.high)}, and this environment's bounds are {list(action.low)} "
            f"and {list(action.high)}. They are not rescaled."
        )
    return spaces


def fitting_the_actor(spaces: Spaces, env: Any) -> Spaces:
    """The same for acting alone. One of the actor's arrays keeps the place of each critic's own."""
    stand_in = next(leaf for leaf in spaces.leaves if leaf.actor)
    return fitting(
        replace(spaces, leaves=tuple(x if x.actor else stand_in for x in spaces.leaves)), env
    )


def survey(env: Any, wishes: Wishes, seed: int) -> Spaces:
    """The spaces of a new run in a ``gymnasium.Env`` or an ``EnvBase``, which it resets once."""
    action = reader_of(env).action(env).with_real_bounds()
    leaves = _readable(env, warn=wishes.actor is None)
    found = _find_mask(env, leaves, action)
    leaves = _chosen(env, leaves, wishes, found)
    mask = next((i for i, leaf in enumerate(leaves) if found and leaf.path == found.path), None)
    observation = first_observation(env, seed)
    for index, leaf in enumerate(leaves):
        leaf = replace(leaf, stack=wishes.stack)
        if index == mask:
            leaf = replace(leaf, dtype="bool", classes=(), start=(), stack=1)
        elif leaf.classes:
            leaf = replace(leaf, dtype="int64")
        elif not leaf.flattened:
            first = as_array(leaf.pick(observation), leaf)
            image = _channels(leaf, wishes.least_side)
            in_bytes = image and leaf.dtype == "uint8" and (first == first.astype("uint8")).all()
            dtype = "uint8" if in_bytes else held_dtype(leaf.dtype, str(first.dtype))
            leaf = replace(leaf, dtype=dtype, image=image)
            if wishes.normalize and not (leaf.discrete or image):
                leaf = _measured_from(first, leaf)
        leaves[index] = leaf
    core = getattr(env, "unwrapped", None)
    features = core.features if isinstance(core, FiniteMDPEnv) else None
    table = None if features is None else torch.tensor(features, dtype=torch.float64)
    return Spaces(tuple(leaves), action, mask, features=table, gymnasium=isinstance(env, gym.Env))


def _channels(leaf: Leaf, least_side: int | None) -> str:
    """Whether an image's channels come ``"first"`` or ``"last"``. It is empty for no image."""
    shape = leaf.shape
    if least_side is None or leaf.discrete or not 2 <= len(shape) <= 4:
        return ""
    if len(shape) == 2 and leaf.dtype not in ("uint8", "bool"):
        least_side *= 2  # a small matrix of reals is more often a table than a picture
    last = len(shape) > 2 and shape[-1] <= shape[-3]
    if min(shape[-3:-1] if last else shape[-2:]) < least_side:
        return ""
    return "last" if last else "first"


def _chosen(env: Any, usual: list[Leaf], wishes: Wishes, mask: Leaf | None) -> list[Leaf]:
    """The leaves that a network reads. A name stands for everything below it."""
    known = in_order([leaf for leaf in reader_of(env).observations(env)[0] if leaf.size])

    def named(names: Sequence[str], key: str) -> set[Path]:
        paths: set[Path] = set()
        for name in names:
            below = {leaf.path for leaf in known if f"{leaf.name}.".startswith(f"{name}.")}
            if not below:
                have = ", ".join(repr(leaf.name) for leaf in known)
                raise RunError(f"{key} names {name!r}, and the environment's arrays are {have}.")
            paths |= below
        return paths

    actor = {leaf.path for leaf in usual}
    if wishes.actor is not None:
        actor = named(wishes.actor, "env.observations") | ({mask.path} if mask else set())
    critic = actor if wishes.critic is None else named(wishes.critic, "env.critic_observations")
    return [
        replace(leaf, actor=leaf.path in actor, critic=leaf.path in critic)
        for leaf in known
        if leaf.path in actor | critic
    ]


def held_dtype(*names: str) -> str:
    """A type that torch and NumPy share, and that loses nothing of these types' values."""
    kinds = set(names)
    if len(kinds) == 1 and kinds <= {"bool", "uint8"}:
        return names[0]
    if not any("float" in name for name in kinds):
        return "int64"
    return "float32" if kinds <= {"float16", "bfloat16", "float32"} else "float64"


def _readable(env: Any, warn: bool) -> list[Leaf]:
    leaves, others = reader_of(env).observations(env)
    records = set() if isinstance(env, gym.Env) else torchrl_specs.bookkeeping(env)

    def observed(path: Path) -> bool:
        in_info = bool(records) and "info" in path[:-1]  # each group of agents has its own
        return not in_info and not any(path[: len(record)] == record for record in records)

    leaves = [leaf for leaf in leaves if observed(leaf.path) and leaf.size]
    if arrays := [leaf for leaf in leaves if not leaf.flattened]:
        leaves, others = arrays, others + [leaf.path for leaf in leaves if leaf.flattened]
    left_out = ", ".join(repr(name_of(path)) for path in others if observed(path))
    if not leaves:
        detail = f": {left_out} is no array of a fixed shape" if left_out else ""
        raise RunError(f"The environment has no numeric observation{detail}.")
    if left_out and warn:
        _log.warning(
            f"The policy does not read the observation {left_out}, which is no array of a fixed "
            "shape. If it matters, turn it into one with a wrapper."
        )
    return in_order(leaves)


def _find_mask(env: Any, leaves: list[Leaf], action: Action) -> Leaf | None:
    named = None if isinstance(env, gym.Env) else torchrl_specs.mask_path(env)
    masks = [
        leaf
        for leaf in leaves
        if (leaf.path == named if named else leaf.path[-1:] == ("action_mask",))
    ]
    if not (masks and action.counts):
        return None
    mask = min(masks, key=lambda leaf: len(leaf.path))
    if math.prod(mask.shape) != sum(action.counts):
        raise RunError(
            f"The mask {mask.name!r} has shape {list(mask.shape)}, and the action is {action}. "
            f"It needs {sum(action.counts)} flags, one for each class of each choice."
        )
    return mask


def _measured_from(first: np.ndarray, leaf: Leaf) -> Leaf:
    """Keep what rounding to float32 would lose: the changes in a timestamp, or a tiny value."""
    if leaf.dtype not in ("float64", "int64"):
        return leaf
    origin = np.nan_to_num(first.astype(leaf.dtype).flatten(), nan=0, posinf=0, neginf=0)
    size = np.abs(origin, dtype=float)
    extreme = (size > _EXTREME) | ((size > 0) & (size < 1 / _EXTREME))
    unit = np.where(extreme, size, 1.0).tolist() if extreme.any() else ()
    return replace(leaf, origin=tuple(origin.tolist()), unit=tuple(unit))
