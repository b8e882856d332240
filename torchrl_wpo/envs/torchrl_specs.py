"""Reading a TorchRL environment's specs."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from tensordict import TensorDictBase, unravel_key
from torch import Tensor
from torchrl import envs
from torchrl.data import Binary, Bounded, Categorical, NonTensor, OneHot
from torchrl.envs import EnvBase
from torchrl.envs.libs.isaac_lab import IsaacLabWrapper

from torchrl_wpo import _private
from torchrl_wpo._errors import RunError
from torchrl_wpo.envs.simulator import declared_limit
from torchrl_wpo.envs.spaces import MASK, Action, ObservationField, Path, joined, largest_of
from torchrl_wpo.objectives.keys import as_path
from torchrl_wpo.objectives.temperature import class_counts

_USUAL_COUNTERS = ("step_count", "episode_reward", "is_init", "traj_count")


def _dtype(spec: Any) -> str:
    return str(spec.dtype).removeprefix("torch.")


class Team(NamedTuple):
    """A group of agents, whose entries have its ``shape`` before their own. One agent has none."""

    path: tuple[str, ...] = ()
    shape: tuple[int, ...] = ()

    def has(self, key: Any) -> bool:
        return as_path(key)[: len(self.path)] == self.path

    def of_one(self, spec: Any) -> Any:
        return spec[(0,) * len(self.shape)] if self.shape else spec


ALONE = Team()


def team_of(env: EnvBase, group: Any = None) -> Team:
    """The group of that name, or else the environment's only group of agents, if it has one."""
    spec, paths = env.full_action_spec_unbatched, map(as_path, env.action_keys)
    groups = [path[:end] for path in paths for end in range(1, len(path))]
    teams = {
        x: Team(x, tuple(spec[x].shape))
        for x in groups
        if spec[x].ndim > (spec[x[:-1]] if x[1:] else spec).ndim
    }
    if group is None and len(teams) < 2:
        return next(iter(teams.values()), ALONE)
    if group is None or as_path(group) not in teams:
        names = ", ".join(repr(unravel_key(path)) for path in teams) or "none"
        raise RunError(f"A learner trains one team. Name it with group=: there are {names}.")
    return teams[as_path(group)]


def observations(env: EnvBase, team: Team = ALONE) -> tuple[list[ObservationField], list[Path]]:
    """The fields of one agent that have a fixed shape, and the paths of the others."""
    fields: list[ObservationField] = []
    others: list[Path] = []
    for key, spec in env.observation_spec_unbatched.items(True, True):
        if not team.has(key):
            continue
        path, shape = as_path(key), tuple((spec := team.of_one(spec)).shape)
        if isinstance(spec, NonTensor) or -1 in shape:
            others.append(path)
            continue
        classes: tuple[int, ...] = ()
        if isinstance(spec, Categorical) and not isinstance(spec, Binary):
            classes = class_counts(spec)
        discrete, starts = isinstance(spec, Categorical | OneHot), (0,) * len(classes)
        field = ObservationField(path, path, shape, _dtype(spec), classes, starts, discrete)
        if isinstance(spec, Bounded):
            bounds = (side.double().numpy(force=True) for side in (spec.space.low, spec.space.high))
            field = replace(field, largest=largest_of(*bounds))
        fields.append(field)
    return fields, others


def action(env: EnvBase, team: Team = ALONE) -> Action:
    spec, keys = env.full_action_spec_unbatched, filter(team.has, env.action_keys)
    parts = [_array(as_path(key), team.of_one(spec[key])) for key in keys]
    if len(parts) == 1:
        return parts[0]
    return joined([replace(x, path=x.key, in_tuple=(False,) * len(x.key)) for x in parts])


def _array(key: tuple[str, ...], spec: Any) -> Action:
    if isinstance(spec, NonTensor) or -1 in spec.shape:
        raise RunError(
            f"The action {'.'.join(key)!r} is no array of a fixed shape, so no policy here can "
            "sample it."
        )
    shape, one_hot = tuple(spec.shape), isinstance(spec, OneHot)
    if not isinstance(spec, Categorical | OneHot):
        low = tuple(spec.space.low.expand(shape).flatten().tolist())
        high = tuple(spec.space.high.expand(shape).flatten().tolist())
        return Action(key, shape, _dtype(spec), low=low, high=high)
    classes = class_counts(spec)
    if len(classes) == 1:
        return Action(key, shape, _dtype(spec), classes[0], one_hot=one_hot)
    starts = (0,) * len(classes)
    return Action(key, shape, _dtype(spec), one_hot=one_hot, classes=classes, starts=starts)


def action_keys(action: Action, env: EnvBase, team: Team = ALONE) -> list[Any]:
    """The key in ``env`` of each of the action's arrays."""
    return [part.key for part in action.parts] or list(filter(team.has, env.action_keys))


class OutcomeReader:
    """Finds the reward and the flags in what a TorchRL environment's step returns."""

    def __init__(self, env: EnvBase, team: Team = ALONE) -> None:
        rewards = dict(env.full_reward_spec_unbatched.items(True, True))
        rewards = {key: spec for key, spec in rewards.items() if team.has(key)} or rewards
        if len(rewards) > 1 or next(iter(rewards.values())).shape.numel() not in (
            1,
            math.prod(team.shape),
        ):
            shapes = {key: list(spec.shape) for key, spec in rewards.items()}
            raise RunError(
                f"The reward must be one number, and this environment's is {shapes}. For several "
                "agents, use a learner or the losses in a loop of your own."
            )
        groups = sorted((as_path(key)[:-1] for key in env.done_keys), key=len)
        group = team.path if team.path in groups else groups[0]
        (self.reward,), self._team = rewards, team.shape
        self.keys = [*rewards, unravel_key((*group, "done")), unravel_key((*group, "terminated"))]

    def __call__(self, after: TensorDictBase) -> tuple[Tensor, Tensor, Tensor]:
        """The reward, ``done`` and ``terminated``, each in the shape of ``after`` and any team."""
        reward, done, terminated = (after.get(key).reshape(*after.shape, -1) for key in self.keys)
        if self._team:  # each agent has its own, or all share one
            each = (
                x.expand(*after.shape, math.prod(self._team)) for x in (reward, done, terminated)
            )
            reward, done, terminated = (x.reshape(*after.shape, *self._team, 1) for x in each)
        terminated = terminated.any(-1)
        return reward.squeeze(-1), done.any(-1) | terminated, terminated


def innermost(env: EnvBase) -> EnvBase:
    return innermost(env.base_env) if isinstance(env, envs.TransformedEnv) else env


def transforms_in(holder: Any) -> Iterator[Any]:
    if isinstance(holder, envs.TransformedEnv):
        yield from transforms_in(holder.base_env)
        yield from transforms_in(holder.transform)
    elif isinstance(holder, envs.Compose):
        for transform in holder:
            yield from transforms_in(transform)
    elif not isinstance(holder, EnvBase):
        yield holder


def bookkeeping(env: EnvBase) -> set[Path]:
    """The paths at or below which TorchRL lists, as observations, what are only records."""
    keys, base = ["info"], innermost(env)
    for transform in transforms_in(env):
        if isinstance(transform, envs.StepCounter):
            keys += transform.step_count_keys
        elif isinstance(transform, envs.InitTracker):
            keys += transform.init_keys
        elif isinstance(transform, envs.RewardSum | envs.TrajCounter):
            keys += transform.out_keys
        elif isinstance(transform, envs.TensorDictPrimer) and not transform.random:
            keys += transform.primers.keys(True, True)
    if isinstance(base, envs.SerialEnv | envs.ParallelEnv):
        keys += _USUAL_COUNTERS  # its copies' transforms are out of sight
    if isinstance(base, envs.BraxWrapper):
        keys.append("state")  # the simulator's, which no deployed policy has
    if isinstance(base, envs.GymLikeEnv):
        keys += [key for reader in base.info_dict_reader for key in reader.info_spec]
    return set(map(as_path, keys))


def mask_path(env: EnvBase) -> Path | None:
    """The key that an ``ActionMask`` transform reads."""
    masks = (
        transform for transform in transforms_in(env) if isinstance(transform, envs.ActionMask)
    )
    path: Path | None = next((as_path(mask.in_keys[1]) for mask in masks), None)
    base = innermost(env)
    if path is None and isinstance(base, envs.SerialEnv | envs.ParallelEnv):
        specs = base.observation_spec.items(True, True)
        if any(x.dtype == torch.bool and as_path(key)[-1] != MASK for key, x in specs):
            one = base.create_env_fn[0](**base.create_env_kwargs[0])  # only a copy can tell
            path = mask_path(one)
            one.close(raise_if_closed=False)
    return path


def loses_last_observation(env: EnvBase) -> bool:
    """Whether an episode's last observation is only a filler, or the next episode's first."""
    if isinstance(innermost(env), IsaacLabWrapper) or _private.has_native_autoreset(env):
        return True
    return any(isinstance(each, envs.AutoResetTransform) for each in transforms_in(env))


def time_limit(env: EnvBase) -> int | None:
    core = innermost(env)
    limits = [each.max_steps for each in transforms_in(env) if isinstance(each, envs.StepCounter)]
    if isinstance(core, envs.VmasWrapper):
        limits.append(core.max_steps)
    elif not isinstance(core, envs.SerialEnv | envs.ParallelEnv):  # they answer for any attribute
        limits.append(declared_limit(core))
    return min(filter(None, limits), default=None)
