"""The spaces of a run of format 1, which saved none: they follow from its environment."""

import math
from dataclasses import replace
from typing import Any

import gymnasium as gym
import torch
from gymnasium import spaces

from torchrl_wpo.envs import gym_spaces
from torchrl_wpo.envs.inference import held_dtype, in_order, reader_of
from torchrl_wpo.envs.spaces import Leaf, Spaces


def spaces_of_format_1(env: Any, action_repeat: int) -> Spaces:
    """Such a run read every numeric observation as it came, counters too, and masked nothing."""
    leaves, action = reader_of(env).observations(env)[0], reader_of(env).action(env)
    if not isinstance(env, gym.Env):
        leaves = in_order([_with_equal_classes(leaf) for leaf in leaves])
    elif isinstance(env.observation_space, spaces.Dict):
        kinds = dict(gym_spaces.walk(env.observation_space))
        leaves = [_in_a_dict(leaf, kinds[leaf.path], action_repeat > 1) for leaf in leaves]
        leaves = in_order([leaf for leaf in leaves if not leaf.flattened])
    leaves = [replace(leaf, dtype=held_dtype(leaf.dtype)) for leaf in leaves if leaf.size]
    # The checkpoint holds the bounds themselves. Here they only say which actions are squashed.
    largest = torch.finfo(torch.float32).max
    bounded = [high - low < largest for low, high in zip(action.low, action.high, strict=True)]
    low, high = (
        tuple(bound if both else None for bound, both in zip(side, bounded, strict=True))
        for side in (action.low, action.high)
    )
    action = replace(action, low=low, high=high)
    return Spaces(tuple(leaves), action, variance_floor=1e-8, gymnasium=isinstance(env, gym.Env))


def _with_equal_classes(leaf: Leaf) -> Leaf:
    if not leaf.classes:
        return leaf
    count = math.prod(leaf.shape)
    return replace(leaf, classes=(max(leaf.classes),) * count, start=(0,) * count, discrete=True)


def _in_a_dict(leaf: Leaf, space: Any, repeated: bool) -> Leaf:
    """A vector environment made several indices into reals. A run that repeated used none."""
    if not repeated:
        several = isinstance(space, spaces.MultiDiscrete)
        return replace(leaf, classes=(), start=()) if several else leaf
    if isinstance(space, spaces.MultiBinary):
        return replace(leaf, discrete=True)
    return _with_equal_classes(leaf)
