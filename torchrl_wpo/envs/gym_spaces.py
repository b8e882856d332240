"""Reading a Gymnasium environment's spaces."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import accumulate, takewhile
from operator import getitem
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from torchrl_wpo import _private
from torchrl_wpo._errors import RunError
from torchrl_wpo.envs.spaces import Action, ObservationField, Path, joined, largest_of, name_of


def walk(space: gym.Space, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    """Each space that holds no other, with its path."""
    if isinstance(space, spaces.Dict | spaces.Tuple):
        inner = space.items() if isinstance(space, spaces.Dict) else enumerate(space)
        for part, subspace in inner:
            yield from walk(subspace, (*path, part))
    else:
        yield path, space


def observations(env: gym.Env) -> tuple[list[ObservationField], list[Path]]:
    """The fields that have a fixed shape, and the paths of the others."""
    whole, fields, others = env.observation_space, [], []
    for path, space in walk(whole):
        names = tuple(takewhile(lambda part: isinstance(part, str), path))
        if names == ("state",) and "observation" not in getattr(whole, "spaces", ()):
            names = ()  # as TorchRL renames it
        key: Any = names or ("observation",)
        field = partial(ObservationField, path, key)
        if isinstance(space, spaces.Discrete):
            alone = all(isinstance(part, str) for part in path)
            fields.append(field((), "int64", (int(space.n),), (int(space.start),), alone))
        elif isinstance(space, spaces.MultiDiscrete):
            classes, start = (tuple(x.flatten().tolist()) for x in (space.nvec, space.start))
            largest = max(classes, default=1) - 1
            fields.append(field(space.shape, "int64", classes, start, largest=largest))
        elif isinstance(space, spaces.MultiBinary):
            fields.append(field(space.shape, str(space.dtype), largest=1))
        elif isinstance(space, spaces.Box):
            largest = largest_of(space.low, space.high)
            fields.append(field(space.shape, str(space.dtype), largest=largest))
        elif isinstance(space, spaces.Text | spaces.OneOf) and space.is_np_flattenable:
            fields.append(field((spaces.flatdim(space),), "float32", flattened=True))
        else:
            others.append(path)
    return fields, others


def action(env: gym.Env) -> Action:
    whole: Any = env.action_space
    if not isinstance(env.action_space, spaces.Dict | spaces.Tuple):
        return _array(whole, "The action space")
    parts = []
    for path, space in walk(whole):
        holders = accumulate(path[:-1], getitem, initial=whole)
        in_tuple = tuple(isinstance(holder, spaces.Tuple) for holder in holders)
        part = _array(space, f"The action {name_of(path)!r}")
        parts.append(replace(part, key=tuple(map(str, path)), path=path, in_tuple=in_tuple))
    return joined(parts)


def _array(space: Any, name: str) -> Action:
    if isinstance(space, spaces.Discrete):
        return Action(("action",), (), str(space.dtype), int(space.n), int(space.start))
    if isinstance(space, spaces.MultiBinary):
        space = spaces.MultiDiscrete(np.full(space.shape, 2), dtype=space.dtype)
    if isinstance(space, spaces.MultiDiscrete):
        classes, starts = (tuple(x.flatten().tolist()) for x in (space.nvec, space.start))
        return Action(("action",), space.shape, str(space.dtype), classes=classes, starts=starts)
    if not isinstance(space, spaces.Box):
        raise RunError(
            f"{name} is a {type(space).__name__}, which no policy here can sample. Use Box, "
            "Discrete, MultiDiscrete, MultiBinary, or a Dict or a Tuple of them."
        )
    low = tuple(np.where(space.bounded_below, space.low, -np.inf).flatten().tolist())
    high = tuple(np.where(space.bounded_above, space.high, np.inf).flatten().tolist())
    return Action(("action",), space.shape, str(space.dtype), low=low, high=high)


def wrappers(env: Any) -> Iterator[gym.Wrapper]:
    while isinstance(env, gym.Wrapper):
        yield env
        env = env.env


def checked_reset(result: Any) -> tuple[Any, Any]:
    if not (isinstance(result, tuple) and len(result) == 2):
        raise RunError("The environment's reset() must return (observation, info).")
    return result


def checked_step(result: Any) -> Any:
    if len(result) != 5:
        raise RunError(
            "The environment's step() must return (observation, reward, terminated, "
            "truncated, info)."
        )
    return result


def seed_spaces(env: Any, seed: int) -> None:
    """A task may draw from its spaces, whose generators ``reset`` does not seed."""
    for layer in (*wrappers(env), env.unwrapped):
        owned = [getattr(layer, name, None) for name in ("observation_space", "action_space")]
        found = {id(x): x for x in (*owned, *vars(layer).values()) if isinstance(x, gym.Space)}
        for index, space in enumerate(found.values()):
            space.seed(seed + (index + 1) * 2**32)  # apart from the task's own generator


def time_limit(env: gym.Env) -> int | None:
    limits = (x for x in wrappers(env) if isinstance(x, gym.wrappers.TimeLimit))
    return min(map(_private.time_limit_of, limits), default=None)
