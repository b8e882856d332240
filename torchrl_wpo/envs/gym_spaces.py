"""Reading a Gymnasium environment's spaces."""

from collections.abc import Iterator
from itertools import takewhile
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from torchrl_wpo._errors import RunError
from torchrl_wpo.envs.spaces import Action, Leaf, Path


def walk(space: gym.Space, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    """Each space that holds no other, with its path."""
    if isinstance(space, spaces.Dict | spaces.Tuple):
        inner = space.items() if isinstance(space, spaces.Dict) else enumerate(space)
        for part, subspace in inner:
            yield from walk(subspace, (*path, part))
    else:
        yield path, space


def observations(env: gym.Env) -> tuple[list[Leaf], list[Path]]:
    """The leaves that have a fixed shape, and the paths of the others."""
    whole, leaves, others = env.observation_space, [], []
    for path, space in walk(whole):
        names = tuple(takewhile(lambda part: isinstance(part, str), path))
        if names == ("state",) and "observation" not in getattr(whole, "spaces", ()):
            names = ()  # as TorchRL renames it
        key: Any = names or ("observation",)
        if isinstance(space, spaces.Discrete):
            alone = all(isinstance(part, str) for part in path)
            leaves.append(Leaf(path, key, (), "int64", (int(space.n),), (int(space.start),), alone))
        elif isinstance(space, spaces.MultiDiscrete):
            classes, start = (tuple(x.flatten().tolist()) for x in (space.nvec, space.start))
            leaves.append(Leaf(path, key, space.shape, "int64", classes, start))
        elif isinstance(space, spaces.Box | spaces.MultiBinary):
            leaves.append(Leaf(path, key, space.shape, str(space.dtype)))
        elif isinstance(space, spaces.Text | spaces.OneOf) and space.is_np_flattenable:
            leaves.append(Leaf(path, key, (spaces.flatdim(space),), "float32", flattened=True))
        else:
            others.append(path)
    return leaves, others


def action(env: gym.Env) -> Action:
    space = env.action_space
    if isinstance(space, spaces.Discrete):
        return Action(("action",), (), "int64", int(space.n), int(space.start))
    if not isinstance(space, spaces.Box):
        raise RunError(
            f"Composite actions, such as this {type(space).__name__}, are not supported: "
            "wrap them as one Box or Discrete."
        )
    low, high = (
        tuple(np.where(finite, bound, infinity).flatten().tolist())
        for finite, bound, infinity in (
            (space.bounded_below, space.low, -np.inf),
            (space.bounded_above, space.high, np.inf),
        )
    )
    return Action(("action",), space.shape, str(space.dtype), low=low, high=high)


def wrappers(env: Any) -> Iterator[gym.Wrapper]:
    while isinstance(env, gym.Wrapper):
        yield env
        env = env.env


def has_time_limit(env: gym.Env) -> bool:
    return any(isinstance(wrapper, gym.wrappers.TimeLimit) for wrapper in wrappers(env))
