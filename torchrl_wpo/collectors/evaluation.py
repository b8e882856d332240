"""Deterministic episodes."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchrl_wpo.data.finite import NotFinite
from torchrl_wpo.envs.agent import Agent


class Episodes(NamedTuple):
    """How many episodes an evaluation plays, the steps at which it ends one, and its seed."""

    episodes: int
    max_steps: int
    seed: int


@torch.no_grad()
def episode_returns(
    agent: Agent, env: Any, plan: Episodes, on_step: Callable[[], None] = lambda: None
) -> Tensor:
    """The returns of ``plan.episodes`` episodes, which start alike in every call.

    TorchRL's ``Evaluator`` is not used because it overwrites the actor that it is given.
    """
    returns: list[Tensor] = []
    with torch.random.fork_rng(devices=[]):  # set_seed also seeds torch
        env.set_seed(plan.seed)
        while len(returns) < plan.episodes:
            state = env.reset()
            total = torch.zeros(env.batch_size, dtype=torch.float64)
            alive = torch.ones(env.batch_size, dtype=torch.bool)
            for _ in range(plan.max_steps):
                on_step()
                observations = [state.get(key).cpu() for key in agent.observations.keys]
                if not all(value[alive].isfinite().all() for value in observations):
                    raise NotFinite("An observation of the evaluation")
                step, state = env.step_and_maybe_reset(
                    state.set(agent.actions.key, agent(*observations))
                )
                total += torch.where(alive, step.get(("next", "reward")).flatten().cpu(), 0.0)
                alive &= ~step.get(("next", "done")).flatten().cpu()
                if not alive.any():
                    break
            if not total.isfinite().all():
                raise NotFinite("A reward of the evaluation")
            returns += total.unbind()
    return torch.stack(returns[: plan.episodes])
