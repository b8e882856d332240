"""Deterministic episodes."""

import itertools
import logging
from collections.abc import Callable
from typing import NamedTuple

import torch
from tensordict import TensorDictBase
from torch import Tensor
from torchrl.envs import EnvBase

from torchrl_wpo.agent.agent import Agent
from torchrl_wpo.agent.observations import pushed
from torchrl_wpo.data.finite import NotFinite
from torchrl_wpo.envs.layout import EnvLayout, reset_all
from torchrl_wpo.envs.randomness import own_randomness
from torchrl_wpo.envs.serial import SerialEnvs

_log = logging.getLogger(__name__)


class Episodes(NamedTuple):
    """What an evaluation plays.

    Attributes:
        episodes: how many.
        max_steps: the steps at which it ends one, if it ever does.
        seed: the seed of the first.
        warn: whether the user is told when it ends one.
    """

    episodes: int
    max_steps: int | None
    seed: int
    warn: bool = False


@torch.no_grad()
def episode_returns(
    agent: Agent,
    env: EnvBase,
    layout: EnvLayout,
    plan: Episodes,
    on_step: Callable[[], None] = lambda: None,
) -> Tensor:
    """The returns of ``plan.episodes`` episodes, which start alike in every call.

    TorchRL's ``Evaluator`` is not used because it overwrites the actor that it is given.
    """
    returns, seed, count = [], plan.seed, env.batch_size.numel()
    with own_randomness(plan.seed):
        for played in range(0, plan.episodes, count):
            seed = env.set_seed(seed)
            wanted = torch.arange(count, device=layout.device) < plan.episodes - played
            state = reset_all(env)
            with layout.stepping(env):
                returns.append(_play(agent, env, layout, plan, state, wanted, on_step)[wanted])
    return torch.cat(returns).cpu()


def _play(
    agent: Agent,
    env: EnvBase,
    layout: EnvLayout,
    plan: Episodes,
    state: TensorDictBase,
    alive: Tensor,
    on_step: Callable[[], None],
) -> Tensor:
    """Each copy's return over one episode, or 0 where it is not ``alive`` at the start."""
    total = torch.zeros_like(alive, dtype=torch.float64)
    read, stacks, memory = agent.observations, None, None
    for _ in itertools.islice(itertools.count(), plan.max_steps):
        on_step()
        stacks = pushed(layout.spaces.fields, stacks, layout.observations(state))
        arrays = read.select(stacks)
        flat, images = read(*arrays), read.images(*arrays)
        if not all(part[alive].isfinite().all() for part in (flat, *images)):
            raise NotFinite("An observation of the evaluation")
        read.check(flat[alive])
        distributions, memory = agent.distributions(agent.unrounded(flat), images, memory)
        layout.write_action(state, agent.likeliest(distributions))
        if isinstance(env, SerialEnvs):  # its copies can wait once their episodes have ended
            after = state = env.step(state.set("_step", alive)).get("next")
        else:
            step, state = env.step_and_maybe_reset(state)
            after = step.get("next")
        reward, done, _ = layout.outcome(after)
        total += torch.where(alive, reward, 0.0)
        alive = alive & ~done
        if not alive.any():
            break
    if not total.isfinite().all():
        raise NotFinite("A reward of the evaluation")
    if plan.warn and alive.any():
        _log.warning(
            f"An episode of the evaluation had not ended after {plan.max_steps} steps, and its "
            "return stops there. Set eval.max_steps to choose the length."
        )
    return total
