"""Reading a TorchRL environment's specs."""

from collections.abc import Iterator
from typing import Any

from tensordict import NestedKey
from torchrl.data import Binary, Categorical, MultiCategorical, MultiOneHot, NonTensor, OneHot
from torchrl.envs import (
    ActionMask,
    Compose,
    EnvBase,
    GymLikeEnv,
    InitTracker,
    ParallelEnv,
    RewardSum,
    SerialEnv,
    StepCounter,
    TensorDictPrimer,
    TrajCounter,
    TransformedEnv,
)

from torchrl_wpo._errors import RunError
from torchrl_wpo.envs.spaces import Action, Leaf, Path

_USUAL_COUNTERS = ("step_count", "episode_reward", "is_init", "traj_count")


def as_path(key: NestedKey) -> tuple[str, ...]:
    return (key,) if isinstance(key, str) else tuple(key)


def _dtype(spec: Any) -> str:
    return str(spec.dtype).removeprefix("torch.")


def observations(env: EnvBase) -> tuple[list[Leaf], list[Path]]:
    """The leaves that have a fixed shape, and the paths of the others."""
    leaves: list[Leaf] = []
    others: list[Path] = []
    for key, spec in env.observation_spec_unbatched.items(True, True):
        path, shape = as_path(key), tuple(spec.shape)
        if isinstance(spec, NonTensor) or -1 in shape:
            others.append(path)
            continue
        classes: tuple[int, ...] = ()
        if isinstance(spec, MultiCategorical):
            classes = tuple(spec.nvec.expand(shape).flatten().tolist())
        elif isinstance(spec, Categorical) and not isinstance(spec, Binary):
            classes = (spec.n,) * spec.shape.numel()
        discrete = isinstance(spec, Categorical | OneHot)
        leaves.append(Leaf(path, path, shape, _dtype(spec), classes, (0,) * len(classes), discrete))
    return leaves, others


def action(env: EnvBase) -> Action:
    if len(env.action_keys) != 1:
        raise RunError(f"Composite actions are not supported: join {env.action_keys} into one.")
    spec = env.full_action_spec_unbatched[env.action_key]
    key, shape = as_path(env.action_key), tuple(spec.shape)
    if not isinstance(spec, Categorical | OneHot):
        low, high = (
            tuple(bound.expand(shape).flatten().tolist())
            for bound in (spec.space.low, spec.space.high)
        )
        return Action(key, shape, _dtype(spec), low=low, high=high)
    one_hot = isinstance(spec, OneHot)
    count = spec.shape[:-1].numel() if one_hot else spec.shape.numel()
    if count != 1 or isinstance(spec, Binary | MultiCategorical | MultiOneHot):
        raise RunError(
            f"{type(spec).__name__} actions are not supported: use a Box or one Discrete."
        )
    return Action(key, shape, _dtype(spec), spec.n, one_hot=one_hot)


def innermost(env: EnvBase) -> EnvBase:
    return innermost(env.base_env) if isinstance(env, TransformedEnv) else env


def _transforms(holder: Any) -> Iterator[Any]:
    if isinstance(holder, TransformedEnv):
        yield from _transforms(holder.base_env)
        yield from _transforms(holder.transform)
    elif isinstance(holder, Compose):
        for transform in holder:
            yield from _transforms(transform)
    elif not isinstance(holder, EnvBase):
        yield holder


def bookkeeping(env: EnvBase) -> set[Path]:
    """The paths at or below which TorchRL lists, as observations, what are only records."""
    keys, base = ["info"], innermost(env)
    for transform in _transforms(env):
        if isinstance(transform, StepCounter):
            keys += transform.step_count_keys
        elif isinstance(transform, InitTracker):
            keys += transform.init_keys
        elif isinstance(transform, RewardSum | TrajCounter):
            keys += transform.out_keys
        elif isinstance(transform, TensorDictPrimer) and not transform.random:
            keys += transform.primers.keys(True, True)
    if isinstance(base, SerialEnv | ParallelEnv):  # its copies' transforms are out of sight
        keys += _USUAL_COUNTERS
    if isinstance(base, GymLikeEnv):
        keys += [key for reader in base.info_dict_reader for key in reader.info_spec]
    return set(map(as_path, keys))


def mask_path(env: EnvBase) -> Path | None:
    """The key that an ``ActionMask`` transform reads."""
    masks = (transform for transform in _transforms(env) if isinstance(transform, ActionMask))
    return next((as_path(mask.in_keys[1]) for mask in masks), None)


def has_time_limit(env: EnvBase) -> bool:
    counters = (transform for transform in _transforms(env) if isinstance(transform, StepCounter))
    wrapped = getattr(innermost(env), "spec", None)  # Gymnasium's, if it wraps one of those
    limits = [getattr(wrapped, "max_episode_steps", None), *(c.max_steps for c in counters)]
    return any(limits)
