"""Deciding what a new run's policy reads and gives, from its environment."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from tensordict import TensorDict

from torchrl_wpo._errors import RunError
from torchrl_wpo.envs import gym_spaces, masks, torchrl_specs
from torchrl_wpo.envs.adapters import as_array, first_observation
from torchrl_wpo.envs.finite_mdp import FiniteMDPEnv
from torchrl_wpo.envs.kinds import core_of
from torchrl_wpo.envs.mdp_reader import masks_by_state
from torchrl_wpo.envs.simulator import Simulator
from torchrl_wpo.envs.spaces import MASK, Action, ObservationField, Path, Spaces, name_of

_log = logging.getLogger(__name__)
# Values further than this factor from 1 could overflow or vanish in float32.
_EXTREME = 1e18
_BRIGHTEST = (0.5, 1, 255)
# The actor's group and the critic's, as mjlab, Isaac Lab and MuJoCo Playground name them.
_GROUPS = (("actor", "critic"), ("policy", "critic"), ("state", "privileged_state"))
_SAFE_ORIGIN = 1e3  # float32 keeps the small changes of a value that is this far from its origin
Arrays = tuple[list[ObservationField], list[Path]]
"""An observation's arrays that have a fixed shape, and the paths of its other values."""
Observe = Callable[[int], tuple[Any, list[ObservationField]]]
"""Gives the first observation of the episode with a number, and any mask that comes beside it."""


@dataclass(frozen=True)
class ObservationOptions:
    """What the user asks of a run's observations.

    Attributes:
        normalize: whether the policy will standardise them. If so, it is free to measure them
            from any origin and in any unit.
        actor: the names of those that the actor reads, or ``None`` for all or for its group.
        critic: those that the critic reads, or ``None`` for its group or for the actor's.
        stack: how many of the latest values of each the networks see.
        least_side: an array with a shorter side is no image. With ``None``, no array is one.
        given_masks: whether to obey a mask that comes beside the observation.
    """

    normalize: bool = False
    actor: Sequence[str] | None = None
    critic: Sequence[str] | None = None
    stack: int = 1
    least_side: int | None = None
    given_masks: bool = True


def reader_of(env: Any) -> Any:
    """The module that reads this kind of environment's spaces."""
    return gym_spaces if isinstance(env, gym.Env) else torchrl_specs


def in_order(fields: list[ObservationField]) -> list[ObservationField]:
    return sorted(fields, key=lambda field: str(field.key[0] if len(field.key) == 1 else field.key))


def fitting(spaces: Spaces, env: Any) -> Spaces:
    """Saved spaces, once it is checked that the environment still has them."""
    action = reader_of(env).action(env).with_real_bounds()
    if not masks.goes_by_order(spaces):
        action = action.in_the_order_of(spaces.action)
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
    """Saved spaces for acting alone, once it is checked that the environment has the actor's part.

    One of the actor's arrays keeps the place of each that only the critic reads.
    """
    stand_in = next(field for field in spaces.fields if field.actor)
    fields = tuple(field if field.actor else stand_in for field in spaces.fields)
    return fitting(replace(spaces, fields=fields), env)


def time_limit(env: Any) -> int | None:
    """The steps after which the environment says that it ends an episode, if it does."""
    return env.time_limit if isinstance(env, Simulator) else reader_of(env).time_limit(env)


def infer_spaces(env: Any, options: ObservationOptions, seed: int) -> Spaces:
    """The spaces of a new run in a ``gymnasium.Env`` or an ``EnvBase``, which it resets."""
    reader, observe = reader_of(env), cache(lambda number: first_observation(env, seed + number))
    return _spaces(env, reader.action(env), reader.observations(env), options, observe)


def spaces_of_specs(env: Any, options: ObservationOptions, team: torchrl_specs.Team) -> Spaces:
    """The spaces of one agent in an ``EnvBase``, from its specs alone."""
    example = env.observation_spec_unbatched.zero()
    if team.path:
        example = TensorDict({team.path: team.of_one(example[team.path])})
    arrays = torchrl_specs.observations(env, team)
    return _spaces(env, torchrl_specs.action(env, team), arrays, options, lambda _: (example, []))


def _spaces(
    env: Any, action: Action, arrays: Arrays, options: ObservationOptions, observe: Observe
) -> Spaces:
    action, usual = action.with_real_bounds(), _readable(env, arrays, warn=options.actor is None)
    root = _mask_root(env, usual) if action.counts else None
    fields = _chosen(arrays[0], usual, options, root)
    observation, given_mask = observe(0)
    if given_mask and action.counts and root is None and options.given_masks:
        fields, root = fields + given_mask, (MASK,)
    mask = None if root is None else masks.describe(fields, root, action)
    for index, field in enumerate(fields):
        if mask is not None and index in mask.fields:
            dtype = "uint8" if 1 in mask.forbidding else "bool"
            fields[index] = replace(field, dtype=dtype, classes=(), start=())
        else:
            field = _as_held(replace(field, stack=options.stack), observation, options)
            fields[index] = _with_usual_origin(field, observe)
    if mask is not None and fields[-1].source and isinstance(env, gym.Env):
        mask = replace(mask, by_state=masks_by_state(env))
    core = core_of(env)
    features = core.features if isinstance(core, FiniteMDPEnv) else None
    table = None if features is None else torch.tensor(features, dtype=torch.float64)
    return Spaces(
        tuple(fields),
        action,
        mask,
        features=table,
        gymnasium=isinstance(env, gym.Env),
        refuses_masks=bool(action.counts) and mask is None and options.given_masks,
    )


def _as_held(
    field: ObservationField, observation: Any, options: ObservationOptions
) -> ObservationField:
    """The field with its type, and how it is measured, given the first observation."""
    if field.classes:
        return replace(field, dtype="int64")
    if field.flattened:
        return field
    first, image = as_array(field.pick(observation), field), _channels(field, options.least_side)
    dtype = held_dtype(field.dtype, str(first.dtype))
    if (
        image
        and field.dtype == "uint8"
        and dtype == "int64"
        and 0 <= first.min() <= first.max() < 256
    ):
        dtype = "uint8"
    # What is not bounded as a picture is may be a table, whose columns have their own units.
    is_picture = field.dtype in ("bool", "uint8") or field.largest in _BRIGHTEST
    field = replace(field, dtype=dtype, image=image, per_element=bool(image) and not is_picture)
    if options.normalize and not field.discrete and (field.per_element or not image):
        return _measured_from(first, field)
    return field


def _channels(field: ObservationField, least_side: int | None) -> str:
    """Whether an image's channels come ``"first"`` or ``"last"``. It is empty for no image."""
    shape = field.shape
    if least_side is None or field.discrete or not 2 <= len(shape) <= 4:
        return ""
    if len(shape) == 2 and field.dtype not in ("uint8", "bool"):
        least_side *= 2  # a small matrix of reals is more often a table than a picture
    last = len(shape) > 2 and shape[-1] <= shape[-3]
    if min(shape[-3:-1] if last else shape[-2:]) < least_side:
        return ""
    return "last" if last else "first"


def _chosen(
    known: list[ObservationField],
    usual: list[ObservationField],
    options: ObservationOptions,
    mask: Path | None,
) -> list[ObservationField]:
    """The fields that a network reads. A name stands for everything below it."""
    known = in_order([field for field in known if field.size])

    def named(names: Sequence[str], key: str) -> set[Path]:
        paths: set[Path] = set()
        for name in names:
            below = {field.path for field in known if f"{field.name}.".startswith(f"{name}.")}
            if not below:
                have = ", ".join(repr(field.name) for field in known)
                raise RunError(f"{key} names {name!r}, and the environment's arrays are {have}.")
            paths |= below
        return paths

    masking = {x.path for x in usual if mask is not None and x.path[: len(mask)] == mask}
    actor_names, critic_names = options.actor, options.critic
    if (groups := _own_groups(usual)) and groups[1] not in (actor_names or ()):
        actor_names, critic_names = actor_names or groups[:1], critic_names or groups[1:]
    actor = {field.path for field in usual}
    if actor_names is not None:
        actor = named(actor_names, "env.observations") | masking
    critic = actor if critic_names is None else named(critic_names, "env.critic_observations")
    unread = [repr(field.name) for field in usual if field.path not in actor | critic]
    if unread and options.actor is None and options.critic is None:
        _log.warning(
            f"The actor and the critic read their own groups, and neither reads {', '.join(unread)}"
            ". To choose for yourself, set env.observations and env.critic_observations."
        )
    read = [field for field in known if field.path in actor | critic]
    return [replace(x, actor=x.path in actor, critic=x.path in critic) for x in read]


def _own_groups(fields: list[ObservationField]) -> tuple[str, str] | None:
    """The names of the actor's group and the critic's, if each has its own."""
    groups = {field.path[0] for field in fields if field.path}
    return next((pair for pair in _GROUPS if groups.issuperset(pair)), None)


def held_dtype(*names: str) -> str:
    """A type that torch and NumPy share, and that loses nothing of these types' values."""
    kinds = set(names)
    if len(kinds) == 1 and kinds <= {"bool", "uint8"}:
        return names[0]
    if not any("float" in name for name in kinds):
        return "int64"
    return "float32" if kinds <= {"float16", "bfloat16", "float32"} else "float64"


def _readable(env: Any, arrays: Arrays, warn: bool) -> list[ObservationField]:
    fields, others = arrays
    records = set() if isinstance(env, gym.Env) else torchrl_specs.bookkeeping(env)

    def observed(path: Path) -> bool:
        in_info = bool(records) and "info" in path[:-1]  # each group of agents has its own
        return not in_info and not any(path[: len(record)] == record for record in records)

    fields = [field for field in fields if observed(field.path) and field.size]
    if plain := [field for field in fields if not field.flattened]:
        fields, others = plain, others + [field.path for field in fields if field.flattened]
    left_out = ", ".join(repr(name_of(path)) for path in others if observed(path))
    if not fields:
        detail = f": {left_out} is no array of a fixed shape" if left_out else ""
        raise RunError(f"The environment has no numeric observation{detail}.")
    if left_out and warn:
        _log.warning(
            f"The policy does not read the observation {left_out}, which is no array of a fixed "
            "shape. If it matters, turn it into one with a wrapper."
        )
    return in_order(fields)


def _mask_root(env: Any, fields: list[ObservationField]) -> Path | None:
    """The path at or below which the observation holds a mask."""
    declared = None if isinstance(env, gym.Env) else torchrl_specs.mask_path(env)
    is_read = declared and any(field.path[: len(declared)] == declared for field in fields)
    return declared if is_read else masks.root_in(fields)


def _with_usual_origin(field: ObservationField, observe: Observe) -> ObservationField:
    """A large origin may be a faulty reading, so it becomes the median of three resets."""
    if not field.origin or np.abs(field.origin).max() <= _SAFE_ORIGIN:
        return field
    others = [as_array(field.pick(observe(number)[0]), field).flatten() for number in (1, 2)]
    return _measured_from(np.sort([np.array(field.origin, field.dtype), *others], 0)[1], field)


def _measured_from(first: np.ndarray, field: ObservationField) -> ObservationField:
    """Keep what rounding to float32 would lose: the changes in a timestamp, or a tiny value."""
    if field.dtype not in ("float64", "int64"):
        return field
    origin = np.nan_to_num(first.astype(field.dtype).flatten(), nan=0, posinf=0, neginf=0)
    size = np.abs(origin, dtype=float)
    extreme = (size > _EXTREME) | ((size > 0) & (size < 1 / _EXTREME))
    unit = np.where(extreme, size, 1.0).tolist() if extreme.any() else ()
    return replace(field, origin=tuple(origin.tolist()), unit=tuple(unit))
