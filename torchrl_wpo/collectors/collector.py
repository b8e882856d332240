"""TorchRL's ``Collector``, here or in a worker, with batches in the form that learners take."""

from dataclasses import dataclass
from typing import Any

import torch
from tensordict import NonTensorStack, TensorDict, TensorDictBase
from torchrl.collectors import Collector

from torchrl_wpo import _private
from torchrl_wpo.agent.observations import pushed
from torchrl_wpo.collectors.episodes import EpisodeTracker
from torchrl_wpo.envs.layout import is_stateless, reset_all
from torchrl_wpo.envs.statistics import Statistics, read_statistics
from torchrl_wpo.envs.vector import IDLE
from torchrl_wpo.geometry.shapes import where_rows
from torchrl_wpo.learners.explorer import Explorer

_STATE = "collector_state"


@dataclass(eq=False)
class CollectorState:
    """What a resumed run's collector needs in order to go on from the end of a batch.

    Attributes:
        statistics: those of its environments' wrappers.
        generators: a worker's random state.
    """

    statistics: Statistics
    generators: dict[str, Any] | None = None


class TransitionCollector(Collector):
    """Gives ``[environments, steps]``, in which no key of the user's environment appears.

    A batch holds what the :class:`Explorer` recorded. Its ``"next"`` holds the observations,
    ``reward``, ``done``, ``terminated``, and under ``episode`` the reports of the step's episode,
    which are whole at its last step. ``("collector", "traj_ids")`` numbers each copy's episodes. If
    some rows are no transitions, ``("collector", "mask")`` is false for them. The batch also
    carries the collector's own state: see :func:`take_states`. The environment stays open at the
    end, since the run owns it.
    """

    policy: Explorer

    def __init__(self, *arguments: Any, **options: Any) -> None:
        # A buffer would be built from the environment's specs, which need not match its output.
        options |= {"use_buffers": False, "return_same_td": True, "trust_policy": True}
        # TorchRL's ids of trajectories would be written among the user's keys.
        options |= {"auto_register_policy_transforms": False, "track_traj_ids": False}
        # All work stays on one stream, and the host does not wait for it after each batch.
        options |= {"no_cuda_sync": True}
        super().__init__(*arguments, **options)
        self._episodes = EpisodeTracker((self.worker_idx or 0) * 2**32)  # no two workers share one
        self._has_statistics = bool(read_statistics(self.env))
        if is_stateless(self.env):  # TorchRL has given all its copies one start
            self.restart()

    @torch.no_grad()
    def restart(self) -> None:
        """Begin new episodes, since something else has stepped the copies."""
        _private.continue_from(self, reset_all(self.env))
        self._episodes.restart()
        self.policy.last_step = None

    def rollout(self) -> TensorDictBase:
        layout = self.policy.layout
        recorded = {name: self.policy.prefix + name for name in self.policy.recorded}
        with layout.stepping(self.env, *recorded.values()) as reports:
            rollout = super().rollout()
        shape, keys = (self.n_env, rollout.shape[-1]), layout.spaces.keys
        rows: dict[Any, Any] = {
            name: rollout.get(key).flatten(0, rollout.ndim - 1) for name, key in recorded.items()
        }
        before = [rows[key] for key in keys]
        after = layout.observations(rollout.get("next"), copy=False)
        after = pushed(layout.spaces.fields, before, after)
        reward, done, terminated = layout.outcome(rollout.get("next"))
        if layout.loses_last_observation:
            after = [where_rows(done, old, new) for old, new in zip(before, after, strict=True)]
        numbers, episodes = self._episodes.follow(
            reports.take(reward.view(shape)), done.view(shape)
        )
        rows["collector", "traj_ids"] = numbers.flatten()
        if layout.has_idle_steps:
            rows["collector", "mask"] = ~rollout.get(("next", IDLE)).flatten().to(layout.device)
        outcome = {"reward": reward, "done": done, "terminated": terminated, "episode": episodes}
        rows["next"] = dict(zip(keys, after, strict=True))
        rows["next"] |= {key: value.reshape(len(reward), -1) for key, value in outcome.items()}
        batch = TensorDict(rows, len(reward), layout.device).view(shape)
        return batch.set_non_tensor(_STATE, self.state())

    def state(self) -> CollectorState:
        return CollectorState(read_statistics(self.env) if self._has_statistics else {})

    def shutdown(self, timeout: float | None = None, **options: Any) -> None:
        if not self.closed:
            _private.forget_collector(self.env)
        super().shutdown(timeout, **options | {"close_env": False})


def take_states(batch: TensorDictBase) -> list[CollectorState]:
    """Remove from a batch the state of each collector that it has come from."""
    if _STATE not in batch:
        return []
    return list({id(state): state for state in _unstacked(batch.pop(_STATE))}.values())


def _unstacked(held: Any) -> list[CollectorState]:
    if isinstance(held, NonTensorStack):
        return [state for part in held.tensordicts for state in _unstacked(part)]
    return [held.data]
