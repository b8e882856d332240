"""What TorchRL's batched environments get wrong as they step, mended while we step them."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any
from unittest import mock

import torch
from tensordict import TensorDictBase
from torchrl.envs import EnvBase, VecGymEnvTransform, VmasWrapper
from torchrl.envs.libs.isaac_lab import IsaacLabWrapper

from torchrl_wpo import _private
from torchrl_wpo.envs.torchrl_specs import innermost, transforms_in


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
