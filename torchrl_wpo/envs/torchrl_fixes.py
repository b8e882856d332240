"""What TorchRL's batched environments get wrong as they step, mended while we step them."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any
from unittest import mock

import torch
from tensordict import TensorDictBase
from torchrl.envs import (
    BraxWrapper,
    Compose,
    EnvBase,
    MujocoPlaygroundWrapper,
    StepCounter,
    Transform,
    TransformedEnv,
    VecGymEnvTransform,
    VmasWrapper,
)
from torchrl.envs.libs.isaac_lab import IsaacLabWrapper

from torchrl_wpo import _private
from torchrl_wpo.envs.torchrl_specs import innermost, time_limit, transforms_in
from torchrl_wpo.geometry.shapes import align

_BRAX_STEPS = 1000  # Brax's tasks have no limit of their own, and its trainers give them this one


def mend_time_limit(env: EnvBase, after: TensorDictBase) -> None:
    """The wrapper of vmas calls a time limit a termination. Call this before any reset."""
    core = innermost(env)
    if isinstance(core, VmasWrapper) and core.max_steps:
        is_cut = (core.steps >= core.max_steps) & ~core.scenario.done()
        after.set("terminated", after.get("terminated") & ~is_cut.unsqueeze(-1))


@contextmanager
def resetting_once(env: EnvBase) -> Iterator[None]:
    """Within it, a simulator that restarts its own copies is not reset for them again.

    The wrappers of Gymnasium and Isaac Lab would do that whenever all the copies end at once.
    """
    core = innermost(env)
    swaps = [each for each in transforms_in(env) if isinstance(each, VecGymEnvTransform)]
    if _private.has_native_autoreset(env) or not (swaps or isinstance(core, IsaacLabWrapper)):
        yield
        return
    with _private.without_resets(core):
        yield
    for transform in swaps:  # or the next reset of all copies would show this step again
        _private.forget_last_step(transform)


def reading_flags_once(env: EnvBase) -> AbstractContextManager[Any]:
    """Within it, a step that ends no episode waits for the GPU once, and not twice."""

    def maybe_reset(state: TensorDictBase) -> TensorDictBase:
        flags = torch.stack([state.get(key).any() for key in env.done_keys])
        return type(env).maybe_reset(env, state) if flags.any() else state

    return mock.patch.object(env, "maybe_reset", maybe_reset)


class _Episodes(Transform):
    """Tells a time limit from a termination, and restarts only the copies that have ended."""

    def __init__(self, core: EnvBase) -> None:
        super().__init__()
        self._cores = [core]  # in a list, so that it is no submodule
        self._is_brax = isinstance(core, BraxWrapper)

    def _step(self, before: TensorDictBase, after: TensorDictBase) -> TensorDictBase:
        """Brax's own wrappers leave their marks in the ``info`` of the simulator's state."""
        if self._is_brax:
            info: Any = after.get(("state", "info"), {})
        else:
            info = _private.playground_state(self._cores[0]).info
        done = after.get("done")
        if "truncation" in info:
            is_cut = torch.from_dlpack(info["truncation"]).to(done).reshape(done.shape)
            after.set("terminated", after.get("terminated") & ~is_cut)
        if self._is_brax and "first_obs" in info:  # it shows that in place of the last one
            seen = before.get("observation").where(done, after.get("observation"))
            after.set("observation", seen)
        return after

    def _reset_env_preprocess(self, request: TensorDictBase) -> TensorDictBase:
        if not self._is_brax:  # whose state is in the TensorDict, where TorchRL keeps the others'
            self._which = None if request is None else request.get("_reset", None)
            self._earlier = _private.playground_state(self._cores[0])
        return request

    def _reset(self, request: TensorDictBase, fresh: TensorDictBase) -> TensorDictBase:
        if not self._is_brax and self._which is not None and self._earlier is not None:
            import jax

            core, which = self._cores[0], self._which.squeeze(-1).cpu()

            def choose(new: Any, old: Any) -> Any:
                mask = align(which, torch.empty(new.shape, device="meta")).numpy()
                return jax.numpy.where(mask, new, old)

            state = jax.tree.map(choose, _private.playground_state(core), self._earlier)
            _private.set_playground_state(core, state)
        return fresh


def with_true_episodes(env: Any) -> Any:
    """Those two wrappers, with the task's time limit unless they have one. Others stay."""
    core = innermost(env)
    if not isinstance(core, BraxWrapper | MujocoPlaygroundWrapper):
        return env
    transforms: list[Transform] = [_Episodes(core)]
    steps = _private.jax_time_limit(core)
    if isinstance(core, BraxWrapper):
        steps = steps or _BRAX_STEPS
        _private.keep_compiled(core)
    if steps and not time_limit(env):
        transforms.append(StepCounter(steps, step_count_key="torchrl_wpo_steps"))
    return TransformedEnv(env, Compose(*transforms), auto_unwrap=False)
