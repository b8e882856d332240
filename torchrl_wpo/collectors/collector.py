"""TorchRL's ``Collector``, here or in a worker, with batches in the form that learners take."""

import traceback
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor
from torchrl.collectors import Collector

from torchrl_wpo import _private
from torchrl_wpo.agent.observations import pushed
from torchrl_wpo.collectors.explorer import PREFIX, Explorer
from torchrl_wpo.envs.layout import is_stateless, reset_all
from torchrl_wpo.envs.torchrl_specs import resets_itself
from torchrl_wpo.geometry.shapes import align


class TransitionCollector(Collector):
    """Gives ``[environments, steps]``, in which no key of the user's environment appears.

    A batch holds what the :class:`Explorer` recorded. Its ``"next"`` holds the observations,
    ``reward``, ``done``, ``terminated``, and ``episode_reward``, the whole return of an episode at
    its last step. ``("collector", "traj_ids")`` numbers each copy's episodes. The environment stays
    open at the end, since the run owns it.
    """

    policy: Explorer

    def __init__(self, *arguments: Any, **options: Any) -> None:
        # A buffer would be built from the environment's specs, which need not match its output.
        options |= {"use_buffers": False, "return_same_td": True, "trust_policy": True}
        # TorchRL's ids of trajectories would be written among the user's keys.
        options |= {"auto_register_policy_transforms": False, "track_traj_ids": False}
        super().__init__(*arguments, **options)
        # The number and the return so far of each copy's episode. No two workers share a number.
        self._episode: Tensor | int = (self.worker_idx or 0) * 2**32
        self._earned: Tensor | float = 0.0
        if is_stateless(self.env):  # TorchRL has given all its copies one start
            self.restart()

    @torch.no_grad()
    def restart(self) -> None:
        """Begin new episodes, since something else has stepped the copies."""
        _private.continue_from(self, reset_all(self.env))
        self._episode, self._earned, self.policy.last_step = self._episode + 1, 0.0, None

    def rollout(self) -> TensorDictBase:
        layout, recorded = self.policy.layout, self.policy.out_keys
        with layout.trimming_steps(self.env, *recorded):
            rollout = super().rollout()
        shape, keys = (self.n_env, rollout.shape[-1]), layout.spaces.keys
        rows: dict[Any, Any] = {
            x.removeprefix(PREFIX): rollout.get(x).flatten(0, rollout.ndim - 1) for x in recorded
        }
        before = [rows[key] for key in keys]
        after = layout.observations(rollout.get("next"), copy=False)
        after = pushed(layout.spaces.fields, before, after)
        reward, done, terminated = layout.outcome(rollout.get("next"))
        if resets_itself(self.env):  # TorchRL then writes NaN as an episode's last observation
            pairs = zip(before, after, strict=True)
            after = [torch.where(align(done, new) & new.isnan(), old, new) for old, new in pairs]
        numbers, returns = self._follow_episodes(reward.view(shape), done.view(shape))
        rows["collector", "traj_ids"] = numbers.flatten()
        outcome = {"reward": reward, "episode_reward": returns}
        outcome |= {"done": done, "terminated": terminated}
        rows["next"] = dict(zip(keys, after, strict=True))
        rows["next"] |= {key: value.view(-1, 1) for key, value in outcome.items()}
        return TensorDict(rows, len(reward), layout.device).view(shape)

    def _follow_episodes(self, reward: Tensor, done: Tensor) -> tuple[Tensor, Tensor]:
        """For each of ``[environments, steps]``, its episode's number, and its return so far."""
        ended = done.cumsum(1)
        episode = ended - done.long()
        returns = reward.new_zeros(len(reward), reward.shape[1] + 1)
        returns[:, :1] = self._earned
        returns.scatter_add_(1, episode, reward)
        numbers, latest = self._episode + episode, ended[:, -1:]
        self._episode, self._earned = self._episode + latest, returns.gather(1, latest)
        return numbers, returns.gather(1, episode)

    def shutdown(self, timeout: float | None = None, **options: Any) -> None:
        if not self.closed:
            _private.forget_collector(self.env)
        super().shutdown(timeout, **options | {"close_env": False})


class WorkerFailed(RuntimeError):
    """The message holds the worker's own traceback, if it left one."""


class WorkerCollector(TransitionCollector):
    """The collector inside a worker. After an exception it writes the traceback to ``report``.

    It then gives empty batches. If it died, TorchRL would wait a minute and name another error.
    With no ``report``, the exception is raised.
    """

    def __init__(self, *arguments: Any, report: Path | None = None, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._report = report

    def iterator(self) -> Iterator[TensorDictBase]:
        try:
            yield from super().iterator()
        except Exception:
            if self._report is None:
                raise
            self._report.write_text(traceback.format_exc(), "utf-8")
        shape = self.n_env, self.frames_per_batch
        while True:
            yield TensorDict({("collector", "traj_ids"): torch.zeros(shape).long()}, shape)


def worker_failure(collector: Any, report: Path) -> WorkerFailed | None:
    """What went wrong in one of a collector's workers, if anything did."""
    if report.exists():
        return WorkerFailed(f"A worker's environment failed.\n{report.read_text('utf-8')}")
    for index, process in enumerate(getattr(collector, "procs", ())):
        with suppress(ValueError):  # TorchRL has closed it, because another died
            if process.exitcode:
                return WorkerFailed(f"Worker {index} died, with exit code {process.exitcode}.")
    return None
