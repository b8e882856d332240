"""From a collector's batch to the rows that a loss reads."""

from collections.abc import Mapping
from typing import Any

import torch
from tensordict import NestedKey, TensorDict, TensorDictBase
from torch import Tensor

from torchrl_wpo._errors import RunError
from torchrl_wpo.agent.agent import MEMORY, RESTART, Agent
from torchrl_wpo.data import finite
from torchrl_wpo.envs.demonstrations import Steps
from torchrl_wpo.geometry.shapes import align, where_rows
from torchrl_wpo.learners.explorer import CHOICE, DRAWN, SEARCHED
from torchrl_wpo.learners.plan import Plan

VALID, STEPS = ("collector", "mask"), "steps_to_next_obs"
EPISODE = ("collector", "traj_ids")


class Transitions:
    """Reads batches. Rows hold the flat observation, the policy's action, the reward and the flags.

    With a team, each of those has the agents after the dimensions of the batch.

    Args:
        plan: the learner's.
        agent: its policy.
        prefix: what the keys of the policy's own records start with.

    Attributes:
        reward_key: where a batch's ``"next"`` has the reward.
        kept: keys of the batch that the rows keep as they are, for the user's own parts.
        views: the agent's, or none if both networks read the environment's own keys.
    """

    def __init__(self, plan: Plan, agent: Agent, prefix: str) -> None:
        self._plan, self._layout, self._agent = plan, plan.layout, agent
        self._prefix, self._keys, self.reward_key = prefix, self._layout.spaces.keys, "reward"
        if plan.env is not None:
            self._keys, self.reward_key = (
                self._layout.observation_keys,
                self._layout.outcomes.reward,
            )
        self.kept: set[NestedKey] = set()
        self._has_actor = not plan.on_own_keys("actor")
        self.views = agent.views if self._has_actor or not plan.on_own_keys("critic") else []

    def tidy(self, batch: TensorDictBase) -> TensorDictBase:
        """The batch as ``[environments, steps]``, with no filler for a last observation."""
        if not isinstance(batch, TensorDictBase) or not batch.ndim:
            raise RunError(
                f"learn takes a collector's batch, and got {type(batch).__name__}. Give a replay "
                "buffer to the learner, as replay=, and not to the collector."
            )
        if STEPS in batch:
            raise RunError(
                "The batch has been through MultiStep: set the learner's n_steps instead."
            )
        for key in (*self._keys, *(("next", key) for key in (*self._keys, self.reward_key))):
            if key not in batch:
                raise RunError(f"The batch has no {key!r}, which the learner's environment has.")
        batch = batch.detach().reshape(-1, batch.shape[-1]).to(self._plan.device)
        if self._plan.env is not None and self._layout.loses_last_observation:
            batch, done = batch.copy(), self._outcome(batch)["done"].squeeze(-1)
            for key in self._keys:
                batch["next", key] = where_rows(done, batch.get(key), batch["next", key])
        return batch

    def _outcome(self, batch: TensorDictBase) -> dict[str, Tensor]:
        after, names = batch.get("next"), ("reward", "done", "terminated")
        if self._plan.env is None:
            return {name: after.get(name) for name in names}
        return {
            name: x.unsqueeze(-1)
            for name, x in zip(names, self._layout.outcomes(after), strict=True)
        }

    def arrays(self, side: TensorDictBase) -> list[Tensor]:
        """The raw observation in a batch, or in its ``"next"``."""
        return [side.get(key) for key in self._keys]

    def _observations(self, arrays: list[Tensor]) -> dict[str, Tensor]:
        return {key: x for view in self.views for key, x in view.read(arrays).items()}

    def _choice(self, batch: TensorDictBase) -> Tensor:
        """The action as the policy drew it. Another may have been taken, such as a random one."""
        recorded, actions = batch.get(self._prefix + CHOICE, None), self._agent.actions
        if self._plan.env is None:
            return recorded
        arrays = [batch.get(key) for key in self._layout.action_keys]
        taken = actions.read(*arrays)
        if recorded is None:
            return taken
        meant = actions.read(*actions.action.unpacked(actions(recorded)))
        is_same = torch.isclose(taken.float(), meant.float(), atol=1e-5)
        return torch.where(is_same, recorded, taken)

    def read(self, batch: TensorDictBase) -> TensorDictBase:
        """The rows of a batch or of the user's replay. They are not yet standardised."""
        values: dict[str, Any] = self._observations(self.arrays(batch))
        outcome = self._outcome(batch)
        outcome["reward"] = outcome["reward"].float()
        if self._has_actor:
            values[self._agent.action_key] = self._choice(batch)
            for key in (*self._agent.log_prob_keys, MEMORY, RESTART):
                if self._prefix + key in batch:
                    values[key] = batch.get(self._prefix + key)
        if STEPS in batch:
            values[STEPS] = batch.get(STEPS)
        values["next"] = self._observations(self.arrays(batch.get("next"))) | outcome
        rows = TensorDict(values, batch.shape, self._plan.device)
        return batch.select(*self.kept, strict=False).update(rows) if self.kept else rows

    def read_recorded(self, steps: Steps) -> tuple[TensorDictBase, TensorDictBase]:
        """Demonstrations as one environment's batch, with only its observations, and as rows."""
        names, layout = ("reward", "done", "terminated"), self._layout
        after = {name: getattr(steps, name)[:, None] for name in names}
        rows = TensorDict({"next": after}, len(steps.done), self._plan.device)
        for side, arrays in ((rows, steps.before), (rows.get("next"), steps.after)):
            arrays = [array.to(rows.device) for array in arrays]
            side.update(
                {key: x for key, x in zip(self._keys, arrays, strict=True) if key in self.kept}
            )
            side.update(self._observations(arrays))
        actions = [array.to(rows.device) for array in steps.actions]
        rows.update(
            {key: x for key, x in zip(layout.action_keys, actions, strict=True) if key in self.kept}
        )
        if self._has_actor:
            rows.set(self._agent.action_key, self._agent.actions.read(*actions))
        batch: dict[Any, Any] = dict(zip(self._keys, steps.before, strict=True))
        batch["next"] = dict(zip(self._keys, steps.after, strict=True))
        return TensorDict(batch, rows.shape, rows.device)[None], rows[None]

    def read_collected(self, batch: TensorDictBase, frames: int) -> TensorDictBase:
        """The checked rows of a tidy batch. A row is done if the next does not follow from it."""
        rows = self.read(batch)
        for by_name in [view.by_name for view in self.views] or [self._kept_observations]:
            finite.check_rows(rows, by_name, frames, self._plan.action_repeat)
        if self._plan.env is not None:  # several workers' steps may lie end to end
            pairs = [(batch["next", key], batch.get(key)) for key in self._keys]
            pairs += [(batch.get(key),) * 2 for key in (EPISODE, VALID) if key in batch]
            done = rows["next", "done"].clone()
            for after, before in pairs:
                jumps = (after[:, :-1] != before[:, 1:]).unsqueeze(-1).flatten(2).any(-1)
                done[:, :-1] |= align(jumps, done)
            rows["next", "done"] = done
        return rows

    def _kept_observations(self, rows: Mapping[str, Tensor]) -> dict[str, Tensor]:
        return {key: rows[key] for key in self._keys if key in self.kept}

    def are_drawn(self, batch: TensorDictBase) -> bool:
        """Whether the policy drew every action. Only ours leaves a record of that."""
        if not self._has_actor or self._plan.env is None:
            return True
        return self._prefix + DRAWN in batch and bool(
            valid(batch, batch[self._prefix + DRAWN]).all()
        )

    def searched(self, batch: TensorDictBase) -> Tensor:
        return batch.get(self._prefix + SEARCHED, torch.zeros(()))

    def observe(self, rows: TensorDictBase) -> None:
        """Add transitions to the moments by which observations are standardised."""
        for view in self.views:
            view.observe(rows)

    def standardized(self, rows: TensorDictBase) -> TensorDictBase:
        rows = rows.copy()
        for side in (rows, rows.get("next")) if self.views else ():
            side.update(self._agent.inputs(side))
        if self._layout.team.shape and STEPS in rows:
            reward = rows["next", "reward"]
            rows.set(STEPS, align(rows.get(STEPS), reward).expand_as(reward))
        return rows


def valid(batch: TensorDictBase, rows: TensorDictBase | Tensor) -> TensorDictBase:
    """Those of ``rows``, ``[environments, steps]`` like the batch, that are transitions, flat."""
    mask = batch.get(VALID, None)
    return rows.flatten(0, 1) if mask is None else rows[mask.to(rows.device)]


def n_step(
    rows: TensorDictBase, done: Tensor, reward_key: NestedKey, gamma: float, n_steps: int
) -> TensorDictBase:
    """Give each of ``[environments, steps]`` the rewards of its next steps, and the last's outcome.

    A return stops where any of ``done`` is set, and at the end of the batch. TorchRL's
    ``MultiStep`` does not take a reward for each agent beside one flag for all.
    """
    rows, reward = rows.copy(), rows["next", reward_key]
    first = last = torch.arange(rows.shape[1], device=reward.device).expand(rows.shape)
    if n_steps > 1:
        stops, total = done.flatten(2).any(-1) | (first == rows.shape[1] - 1), reward
        for step in range(1, n_steps):
            goes_on = ~stops.gather(1, last)
            last = last + goes_on
            later = reward.take_along_dim(align(last, reward), 1)
            total = total + gamma**step * later * align(goes_on, reward)
        rows.set("next", rows.get("next").gather(1, last).set(reward_key, total))
    return rows.set(STEPS, last - first + 1)
