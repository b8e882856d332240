"""Hindsight replay (Andrychowicz et al., 2017): most rows get a goal that was reached later."""

import logging
from typing import Any, Self

import torch
from tensordict import TensorDictBase
from torch import Tensor

from torchrl_wpo._errors import RunError
from torchrl_wpo.agent.agent import Agent
from torchrl_wpo.envs.goals import GoalRules, Misfit
from torchrl_wpo.learners.plan import Plan
from torchrl_wpo.learners.transitions import STEPS, Transitions

_log = logging.getLogger(__name__)
_SHARE = 0.8  # four other goals for each real one
_CANDIDATES, _IDLE_SHARE = 4, 0.25
HELD, ACHIEVED, FAILED = "held_goal", "reached_goal", "failed"
"""The columns of the goal before and after a row's first step, and of an end for another cause."""


class Hindsight:
    """Relabels rows as they are drawn, for as long as the task's rules fit its real steps."""

    def __init__(self, plan: Plan, agent: Agent, transitions: Transitions, fields: Any) -> None:
        self._recipe: Any = plan.settings.algo
        self._transitions, self._fields, self.is_on = transitions, fields, True
        self._desired = plan.layout.spaces.fields[fields[1]]
        if plan.settings.has("replay") or agent.memory_size or plan.layout.team.shape:
            raise Misfit("it needs our own replay, and one agent that has no memory")
        if self._desired.image or plan.on_own_keys("actor") or plan.on_own_keys("critic"):
            raise Misfit("it needs goals that are no images, and networks that read our features")
        self._rules = GoalRules(plan.task)

    @classmethod
    def if_wanted(cls, plan: Plan, agent: Agent, transitions: Transitions) -> Self | None:
        names = [field.name for field in plan.layout.spaces.fields]
        has_goals = {"achieved_goal", "desired_goal"} <= set(names)
        asked = plan.settings.algo.model_dump()["hindsight"]
        try:
            if asked is True and not has_goals:
                raise Misfit("the networks read no achieved_goal and desired_goal")
            if asked and has_goals:
                fields = names.index("achieved_goal"), names.index("desired_goal")
                return cls(plan, agent, transitions, fields)
        except Misfit as reason:
            _go_without(asked, reason)
        return None

    def mark(self, rows: TensorDictBase, batch: TensorDictBase, is_real: Tensor) -> None:
        """Check rows of one step and give them their columns, from their collector's batch."""
        before, after = map(self._transitions.arrays, (batch, batch.get("next")))
        held, achieved, desired = before[self._fields[0]], *(after[x] for x in self._fields)
        if self._desired.stack > 1:
            held, achieved, desired = (x[:, :, -1] for x in (held, achieved, desired))
        paid, ended = (rows["next", key][is_real][:, 0] for key in ("reward", "terminated"))
        rows.update({HELD: held, ACHIEVED: achieved, FAILED: torch.zeros_like(is_real)})
        try:
            if self.is_on:
                goals = achieved[is_real], desired[is_real]
                rows[FAILED][is_real] = self._rules.failures(*goals, paid, ended)
        except Misfit as reason:
            _go_without(self._recipe.hindsight, reason)
            self.is_on = False

    def with_goals(self, rows: TensorDictBase, goals: Tensor, which: Tensor) -> TensorDictBase:
        """The rows, with these as the desired goals of those ``which`` are chosen."""
        rows, stack = rows.copy(), self._desired.stack
        goals = goals if stack == 1 else torch.stack([goals] * stack, 1)
        for side in (rows, rows.get("next")):
            for view in self._transitions.views:
                flat = side.get(view.keys[0]).clone()
                flat[which] = view.observations.replaced(flat[which], self._desired, goals)
                side.set(view.keys[0], flat)
        return rows

    def chosen(self, count: int, device: torch.device) -> Tensor:
        """The positions, among that many rows, of those to relabel."""
        return (torch.rand(count, device=device) < _SHARE * self.is_on).nonzero()[:, 0]

    def _draw_goals(self, count: int, replay: Any, links: Any) -> tuple[Tensor, Tensor]:
        """The indices of rows, and for each a goal that its episode went on to reach.

        Until a robot touches its object, every such goal is met before the step, which teaches
        nothing. Those rows are held to a share of the draw (as in Manela and Biess, 2021).
        """
        stored = replay.storage[:]
        index = replay.sampler.sample(replay.storage, _CANDIDATES * count)[0]
        goals = stored[ACHIEVED][links.draw_later(index)]
        is_idle = self._rules.is_met(stored[HELD][index], goals)
        odds = (1 + (~is_idle).sum()) / (1 + is_idle.sum()) * _IDLE_SHARE / (1 - _IDLE_SHARE)
        kept = torch.where(is_idle, odds.clamp_max(1), 1).multinomial(count, replacement=True)
        return index[kept], goals[kept]

    def sample(self, count: int, replay: Any, links: Any) -> TensorDictBase:
        """That many n-step rows, most of them with a new goal."""
        index, stored = replay.sampler.sample(replay.storage, count)[0], replay.storage[:]
        if not len(which := self.chosen(count, index.device)):
            return stored[index]
        index[which], goals = self._draw_goals(len(which), replay, links)
        rows, index = stored[index], index[which]
        offsets = torch.arange(self._recipe.n_steps, device=index.device)
        # The steps of a return are neighbours in the buffer.
        inside = offsets < rows[STEPS][which, None]
        row, offset = inside.nonzero().unbind(-1)
        window = (index[row] + offset) % len(stored)
        rewards, ends = torch.zeros_like(inside, dtype=torch.float32), torch.zeros_like(inside)
        rewards[inside], ends[inside] = self._rules.outcome(stored[ACHIEVED][window], goals[row])
        ends[inside] |= stored[FAILED][window]
        inside &= ends.cumsum(1) <= ends  # up to the first end
        rows = self.with_goals(rows, goals, which)
        rows[STEPS][which] = inside.sum(1)
        rows["next", "reward"][which, 0] = (rewards * inside * self._recipe.gamma**offsets).sum(1)
        rows["next", "terminated"][which, 0] = ends.any(1)
        rows["next", "done"][which, 0] |= ends.any(1)
        return rows

    def state_dict(self) -> dict[str, Any]:
        return {"is_on": self.is_on, **self._rules.state_dict()}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.is_on = state_dict["is_on"]
        self._rules.load_state_dict(state_dict)


def _go_without(asked: Any, reason: Misfit) -> None:
    if asked is True:
        raise RunError(f"algo.hindsight=true cannot relabel goals, since {reason}.") from None
    _log.warning(f"Hindsight is off, since {reason}. algo.hindsight=false hides this warning.")
