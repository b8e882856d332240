"""Deterministic episodes."""

import itertools
import logging
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from torchrl_wpo.agent.agent import Agent
from torchrl_wpo.data.finite import NotFinite
from torchrl_wpo.envs.batch import Batch
from torchrl_wpo.envs.randomness import own_randomness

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
    agent: Agent, env: Batch, plan: Episodes, on_step: Callable[[], None] = lambda: None
) -> Tensor:
    """The returns of ``plan.episodes`` episodes, which start alike in every call.

    TorchRL's ``Evaluator`` is not used because it overwrites the actor that it is given.
    """
    with torch.random.fork_rng(devices=[]):
        unused_seed = int(torch.randint(2**31, ()))
    returns, seed = [], plan.seed
    with own_randomness(plan.seed):
        for played in range(0, plan.episodes, env.count):
            seed = env.seed_copies(seed)
            wanted = torch.arange(env.count, device=env.home) < plan.episodes - played
            returns.append(_play(agent, env, plan, wanted, on_step)[wanted])
        # Copies may share a generator with those that train, which must not repeat themselves.
        env.seed_copies(unused_seed)
    return torch.cat(returns).cpu()


def _play(
    agent: Agent, env: Batch, plan: Episodes, alive: Tensor, on_step: Callable[[], None]
) -> Tensor:
    observations, total = env.begin(), torch.zeros_like(alive, dtype=torch.float64)
    read, memory = agent.observations, None
    for _ in itertools.islice(itertools.count(), plan.max_steps):
        on_step()
        arrays = read.select(observations)
        flat, images = read(*arrays), read.images(*arrays)
        if not all(part[alive].isfinite().all() for part in (flat, *images)):
            raise NotFinite("An observation of the evaluation")
        read.check(flat[alive])
        distributions, memory = agent.distributions(flat, images, memory)
        action = agent.likeliest(distributions)
        observations, reward, terminated, truncated = env.advance(action, alive)
        total += torch.where(alive, reward, 0.0)
        alive = alive & ~(terminated | truncated)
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
