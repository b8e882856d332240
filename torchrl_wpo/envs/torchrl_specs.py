"""Reading a TorchRL environment's specs."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from tensordict import TensorDictBase, unravel_key
from torch import Tensor
from torchrl import envs
from torchrl.data import Binary, Bounded, Categorical, NonTensor, OneHot
from torchrl.envs import EnvBase
from torchrl.envs.libs.isaac_lab import IsaacLabWrapper

from torchrl_wpo import _private
from torchrl_wpo._errors import RunError
from torchrl_wpo.envs.actions import Action, joined
from torchrl_wpo.envs.simulator import declared_limit
from torchrl_wpo.envs.spaces import ObservationField, Path, largest_of
from torchrl_wpo.objectives.keys import as_path
from torchrl_wpo.objectives.temperature import class_counts

_USUAL_COUNTERS = ("step_count", "episode_reward", "is_init", "traj_count")


def _dtype(spec: Any) -> str:
    return str(spec.dtype).removeprefix("torch.")


def observations(env: EnvBase) -> tuple[list[ObservationField], list[Path]]:
    """The fields that have a fixed shape, and the paths of the others."""
    fields: list[ObservationField] = []
    others: list[Path] = []
    for key, spec in env.observation_spec_unbatched.items(True, True):
        path, shape = as_path(key), tuple(spec.shape)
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


def action(env: EnvBase) -> Action:
    parts = [_array(as_path(key), env.full_action_spec_unbatched[key]) for key in env.action_keys]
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


def action_keys(action: Action, env: EnvBase) -> list[Any]:
    """The key in ``env`` of each of the action's arrays."""
    return [part.key for part in action.parts] or [env.action_key]


class OutcomeReader:
    """Finds the reward and the flags in what a TorchRL environment's step returns."""

    def __init__(self, env: EnvBase) -> None:
        rewards = dict(env.full_reward_spec_unbatched.items(True, True))
        if sum(spec.shape.numel() for spec in rewards.values()) != 1:
            shapes = {key: list(spec.shape) for key, spec in rewards.items()}
            raise RunError(
                f"The reward must be one number, and this environment's is {shapes}. For several "
                "agents, use the losses in a loop of your own."
            )
        group = min(map(as_path, env.done_keys), key=len)[:-1]
        self.keys = [*rewards, unravel_key((*group, "done")), unravel_key((*group, "terminated"))]

    def __call__(self, after: TensorDictBase) -> tuple[Tensor, Tensor, Tensor]:
        """The reward, ``done`` and ``terminated``, each in the shape of ``after``."""
        reward, done, terminated = (after.get(key).reshape(*after.shape, -1) for key in self.keys)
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
    return next((as_path(mask.in_keys[1]) for mask in masks), None)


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
