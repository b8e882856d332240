"""Deterministic episodes."""

import itertools
import logging
from collections.abc import Callable
from contextlib import nullcontext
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
from torchrl_wpo.envs.reports import SUMMED
from torchrl_wpo.envs.serial import SerialEnvs
from torchrl_wpo.envs.statistics import fix_statistics, frozen

_log = logging.getLogger(__name__)


class Episodes(NamedTuple):
    """What an evaluation plays.

    Attributes:
        episodes: how many.
        max_steps: the steps at which it ends one, if it ever does.
        seed: the seed of the first.
        is_second: whether a Gymnasium task plays the episode after that of its seeded reset.
        warn: whether the user is told when it ends one.
    """

    episodes: int
    max_steps: int | None
    seed: int
    is_second: bool = False
    warn: bool = False


class ValueErrors:
    """A critic's estimate at each episode's start, less the discounted return that followed.

    Where an episode is cut short, its estimate there stands for the rest of the return.

    Args:
        values: gives the estimates for raw observations and actions.
        gamma: the discount.
    """

    def __init__(self, values: Callable[[list[Tensor], Tensor], Tensor], gamma: float) -> None:
        self._values, self._gamma = values, gamma
        self._rounds: list[tuple[Tensor, Tensor]] = []

    def start(self, arrays: list[Tensor], action: Tensor, alive: Tensor) -> None:
        self._errors, self._discount = self._values(arrays, action).double(), 1.0
        self._rounds.append((self._errors, alive))

    def step(self, reward: Tensor, alive: Tensor) -> None:
        self._errors -= self._discount * reward.where(alive, 0)
        self._discount *= self._gamma

    def cut(self, arrays: list[Tensor], action: Tensor, which: Tensor) -> None:
        self._errors -= self._discount * self._values(arrays, action).where(which, 0)

    def mean(self) -> float:
        return float(torch.cat([errors[alive] for errors, alive in self._rounds]).mean())


@torch.no_grad()
def play_episodes(
    agent: Agent,
    env: EnvBase,
    layout: EnvLayout,
    plan: Episodes,
    on_step: Callable[[], None] = lambda: None,
    errors: ValueErrors | None = None,
) -> dict[str, Tensor]:
    """The return, the length and the other reports of episodes that start alike in every call.

    The wrappers' running statistics are those of the agent's training. TorchRL's ``Evaluator`` is
    not used because it overwrites the actor that it is given.
    """
    rounds, seed, count = [], plan.seed, env.batch_size.numel()
    is_exact = isinstance(env, SerialEnvs) and not plan.is_second
    with own_randomness(plan.seed), frozen(env) if agent.statistics else nullcontext():
        fix_statistics(env, agent.statistics)
        for played in range(0, plan.episodes, count):
            seed = env.seed_next_reset(seed) if is_exact else env.set_seed(seed)
            wanted = torch.arange(count, device=layout.device) < plan.episodes - played
            state = reset_all(env)
            rounds.append(_play(agent, env, layout, plan, state, wanted, on_step, errors)[wanted])
    return dict(zip(layout.reported, torch.cat(rounds).cpu().unbind(-1), strict=True))


def _play(
    agent: Agent,
    env: EnvBase,
    layout: EnvLayout,
    plan: Episodes,
    state: TensorDictBase,
    alive: Tensor,
    on_step: Callable[[], None],
    errors: ValueErrors | None,
) -> Tensor:
    """The reports of one episode in each copy that is ``alive`` at the start."""
    shape = len(alive), len(layout.reported)
    episodes = alive.new_full(shape, torch.nan, dtype=torch.float64)
    episodes[:, :SUMMED] = 0
    read, stacks, memory = agent.observations, None, None
    with layout.stepping(env) as reports:
        for number in itertools.islice(itertools.count(1), plan.max_steps):
            on_step()
            stacks = pushed(layout.spaces.fields, stacks, layout.observations(state))
            arrays = read.select(stacks)
            flat, images = read(*arrays), read.images(*arrays)
            if not all(part[alive].isfinite().all() for part in (flat, *images)):
                raise NotFinite("An observation of the evaluation")
            read.check(flat[alive])
            distributions, memory = agent.distributions(agent.unrounded(flat), images, memory)
            layout.write_action(state, action := agent.likeliest(distributions))
            if errors is not None and number == 1:
                errors.start(stacks, action, alive)
            if isinstance(env, SerialEnvs):  # its copies can wait once their episodes have ended
                after = state = env.step(state.set("_step", alive)).get("next")
                reports.end_step()
            else:
                step, state = env.step_and_maybe_reset(state)
                after = step.get("next")
            reward, done, terminated = layout.outcome(after)
            if errors is not None:
                errors.step(reward, alive)
                if (is_cut := alive & (done | (number == plan.max_steps)) & ~terminated).any():
                    last = stacks
                    if not layout.loses_last_observation:
                        last = pushed(layout.spaces.fields, stacks, layout.observations(after))
                    errors.cut(last, agent(*read.select(last)), is_cut)
            latest = reports.take(reward.unsqueeze(1)).squeeze(1)
            latest[:, SUMMED:] = latest.where(~latest.isnan(), episodes)[:, SUMMED:]
            latest[:, :SUMMED] += episodes[:, :SUMMED]
            episodes = latest.where(alive.unsqueeze(-1), episodes)
            alive = alive & ~done
            if not alive.any():
                break
    if not episodes[:, 0].isfinite().all():
        raise NotFinite("A reward of the evaluation")
    if plan.warn and alive.any():
        _log.warning(
            f"An episode of the evaluation had not ended after {plan.max_steps} steps, and its "
            "return stops there. Set eval.max_steps to choose the length."
        )
    return episodes
