"""The running statistics that the wrappers of an environment keep, as Gymnasium's normalisers do.

A policy has learned to read observations through them, so they are saved with it, and it is
evaluated with them.
"""

import warnings
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv
from torch import Tensor
from torchrl.envs import EnvBase, GymWrapper, ObservationNorm, VecNorm, VecNormV2

from torchrl_wpo import _private
from torchrl_wpo._errors import RunError
from torchrl_wpo.envs.serial import SerialEnvs
from torchrl_wpo.envs.simulator import Simulator, layers
from torchrl_wpo.envs.torchrl_specs import innermost, transforms_in
from torchrl_wpo.envs.vector import VectorEnvs

Values = dict[str, Tensor]
Statistics = dict[str, list[Values]]
"""Each copy's values, by the name of what holds them and its place among those of that name."""

_MOMENTS = ("mean", "var", "count")
_RUNNING_RETURNS = ("discounted_reward", "accumulated_reward")
_OF_REWARDS, _UPDATES = "return_rms", "update_running_mean"


class _Moments:
    """An attribute of a wrapper that has a mean, a variance and a count."""

    def __init__(self, wrapper: Any, name: str) -> None:
        self.name, self._wrapper = name, wrapper
        self._owners = dict.fromkeys(_MOMENTS, getattr(wrapper, name))
        self._owners |= {key: wrapper for key in _RUNNING_RETURNS if key in vars(wrapper)}

    def read(self) -> Values:
        return {key: _as_tensor(getattr(owner, key)) for key, owner in self._owners.items()}

    def write(self, values: Values) -> None:
        for key, owner in self._owners.items():
            old, new = getattr(owner, key), values.get(key)
            if new is None or (key in _RUNNING_RETURNS and np.shape(old) != new.shape):
                continue  # it belongs to another number of copies
            if isinstance(old, Tensor):
                setattr(owner, key, new.to(old.device, copy=True))
            else:
                setattr(owner, key, new.item() if type(old) in (int, float) else new.numpy().copy())

    def freeze(self, frozen: bool) -> bool:
        """Return whether it was frozen."""
        if (updates := getattr(self._wrapper, _UPDATES, None)) is not None:
            setattr(self._wrapper, _UPDATES, not frozen)
        return not updates


class _Transform:
    def __init__(self, transform: Any) -> None:
        self._transform = transform
        of_rewards = all("reward" in str(key) for key in transform.in_keys)
        self.name = f"{_OF_REWARDS}_of_torchrl" if of_rewards else type(transform).__name__

    def _live(self) -> Values:
        if isinstance(self._transform, ObservationNorm):
            return self._transform.state_dict()
        with warnings.catch_warnings(action="ignore"):  # that it has no values before a reset
            return self._transform.get_extra_state() or {}

    def read(self) -> Values:
        return {key: _as_tensor(value) for key, value in self._live().items()}

    def write(self, values: Values) -> None:
        if live := self._live():
            for key, value in values.items():
                live[key].copy_(value)
        elif values:
            with warnings.catch_warnings(action="ignore"):  # that no other process shares them
                self._transform.set_extra_state({key: x.clone() for key, x in values.items()})

    def freeze(self, frozen: bool) -> bool:
        before, self._transform.frozen = getattr(self._transform, "frozen", True), frozen
        return before


def _as_tensor(value: Any) -> Tensor:
    if isinstance(value, Tensor):
        return value.detach().to("cpu", copy=True)
    return torch.from_numpy(np.array(value))


@contextmanager
def _remote_wrappers(env: AsyncVectorEnv) -> Iterator[list[Any]]:
    """For each copy, a stand-in for its normalisers. Changes reach the copies at the end."""
    names = [x for x in ("obs_rms", _OF_REWARDS, _UPDATES) if env.call("has_wrapper_attr", x)[0]]
    found = {name: env.get_attr(name) for name in names}
    copies = [SimpleNamespace(**{x: found[x][i] for x in names}) for i in range(env.num_envs)]
    yield copies
    for name in names:
        env.set_attr(name, [getattr(copy, name) for copy in copies])


def _chains(env: Any, opened: ExitStack) -> list[list[Any]]:
    """The wrappers and transforms of each copy, and those of the whole batch."""
    if isinstance(env, SerialEnvs):
        return [chain for copy in env.envs for chain in _chains(copy, opened)]
    if isinstance(env, VectorEnvs | Simulator):
        return _chains(env.simulator if isinstance(env, VectorEnvs) else env.env, opened)
    if isinstance(env, EnvBase):
        core = innermost(env)
        inner = _chains(_private.wrapped_by(core), opened) if isinstance(core, GymWrapper) else []
        return [*inner, list(transforms_in(env))]
    own = list({id(layer): layer for layer in layers(env)}.values())[::-1]
    if isinstance(core := own[0], SyncVectorEnv):
        return [own, *(chain for copy in core.envs for chain in _chains(copy, opened))]
    if isinstance(core, AsyncVectorEnv):
        return [own, *([copy] for copy in opened.enter_context(_remote_wrappers(core)))]
    return [own]


def _holders_in(layer: Any) -> list[Any]:
    if isinstance(layer, VecNorm | VecNormV2 | ObservationNorm):
        return [_Transform(layer)]
    if not isinstance(layer, gym.Wrapper | gym.vector.VectorWrapper | SimpleNamespace):
        return []
    held = {name: getattr(value, "__dict__", {}) for name, value in vars(layer).items()}
    return [_Moments(layer, name) for name, own in held.items() if own.keys() >= set(_MOMENTS)]


@contextmanager
def _holders(env: Any) -> Iterator[dict[str, list[Any]]]:
    found = defaultdict(list)
    with ExitStack() as opened:
        for chain in _chains(env, opened):
            seen: Counter[str] = Counter()
            for holder in (holder for layer in chain for holder in _holders_in(layer)):
                found[f"{holder.name}.{seen[holder.name]}"].append(holder)
                seen[holder.name] += 1
        yield found


def read_statistics(env: Any) -> Statistics:
    with _holders(env) as found:
        return {name: [holder.read() for holder in holders] for name, holders in found.items()}


def joined(parts: Sequence[Statistics]) -> Statistics:
    """Those of several workers, as of one environment."""
    return {name: [values for part in parts for values in part[name]] for name in parts[0]}


def _averaged(copies: list[Values]) -> Values:
    stacks = {key: torch.stack([values[key] for values in copies]) for key in copies[0]}
    return {key: x.mean(0) if x.is_floating_point() else x[0] for key, x in stacks.items()}


def write_statistics(env: Any, statistics: Statistics, worker: int = 0) -> None:
    """Give each copy that trains the values that it had, or else those of another copy."""
    with _holders(env) as found:
        for name in found.keys() & statistics.keys():
            for index, holder in enumerate(found[name], worker * len(found[name])):
                holder.write(statistics[name][index % len(statistics[name])])


def _refuse_missing(found: Collection[str], statistics: Statistics) -> None:
    if missing := [x for x in statistics if x not in found and not x.startswith(_OF_REWARDS)]:
        raise RunError(
            f"The policy was trained behind a wrapper that normalises its observations "
            f"({missing[0].partition('.')[0]}), and this environment has none. Apply the same "
            "wrapper, and it will be given the statistics of training."
        )


def check_wrappers(env: Any, statistics: Statistics) -> None:
    """Refuse an environment that lacks a wrapper through which a policy has learned to see."""
    with _holders(env) as found:
        _refuse_missing(found, statistics)


def fix_statistics(env: Any, statistics: Statistics) -> None:
    """Give every copy the mean of the training copies' values, and stop it changing them."""
    with _holders(env) as found:
        _refuse_missing(found, statistics)
        for name in found.keys() & statistics.keys():
            mean = _averaged(statistics[name])
            for holder in found[name]:
                holder.write(mean)
                holder.freeze(True)


@contextmanager
def frozen(env: Any) -> Iterator[None]:
    """Within it, no statistic is updated. At its end, each is as it was."""
    with _holders(env) as found:
        before = {name: [(x.read(), x.freeze(True)) for x in own] for name, own in found.items()}
    try:
        yield
    finally:
        with _holders(env) as found:
            for name, holders in found.items():
                for holder, (values, was_frozen) in zip(holders, before[name], strict=True):
                    holder.write(values)
                    holder.freeze(was_frozen)
