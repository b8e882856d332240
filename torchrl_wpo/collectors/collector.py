"""TorchRL's ``Collector``, here or in a worker, with batches in the form that learners take."""

from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor
from torchrl.collectors import Collector

from torchrl_wpo import _private
from torchrl_wpo.agent.observations import pushed
from torchrl_wpo.collectors.explorer import PREFIX, Explorer
from torchrl_wpo.envs.layout import is_stateless, reset_all
from torchrl_wpo.envs.torchrl_specs import loses_last_observation
from torchrl_wpo.envs.vector import IDLE
from torchrl_wpo.geometry.shapes import where_rows


class TransitionCollector(Collector):
    """Gives ``[environments, steps]``, in which no key of the user's environment appears.

    A batch holds what the :class:`Explorer` recorded. Its ``"next"`` holds the observations,
    ``reward``, ``done``, ``terminated``, and the whole ``episode_reward`` and ``episode_length`` at
    an episode's last step. ``("collector", "traj_ids")`` numbers each copy's episodes. If some rows
    are no transitions, ``("collector", "mask")`` is false for them. The environment stays open at
    the end, since the run owns it.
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
        # Each copy's episode: its number, which no two workers share, and its return and length.
        self._episode: Tensor | int = (self.worker_idx or 0) * 2**32
        self._totals: Tensor | float = 0.0
        if is_stateless(self.env):  # TorchRL has given all its copies one start
            self.restart()

    @torch.no_grad()
    def restart(self) -> None:
        """Begin new episodes, since something else has stepped the copies."""
        _private.continue_from(self, reset_all(self.env))
        self._episode, self._totals, self.policy.last_step = self._episode + 1, 0.0, None

    def rollout(self) -> TensorDictBase:
        layout, recorded = self.policy.layout, self.policy.out_keys
        with layout.stepping(self.env, *recorded):
            rollout = super().rollout()
        shape, keys = (self.n_env, rollout.shape[-1]), layout.spaces.keys
        rows: dict[Any, Any] = {
            x.removeprefix(PREFIX): rollout.get(x).flatten(0, rollout.ndim - 1) for x in recorded
        }
        before = [rows[key] for key in keys]
        after = layout.observations(rollout.get("next"), copy=False)
        after = pushed(layout.spaces.fields, before, after)
        reward, done, terminated = layout.outcome(rollout.get("next"))
        if loses_last_observation(self.env):
            after = [where_rows(done, old, new) for old, new in zip(before, after, strict=True)]
        numbers, totals = self._follow_episodes(reward.view(shape), done.view(shape))
        rows["collector", "traj_ids"] = numbers.flatten()
        if layout.has_idle_steps:
            rows["collector", "mask"] = ~rollout.get(("next", IDLE)).flatten().to(layout.device)
        outcome = {"reward": reward, "episode_reward": totals[0], "episode_length": totals[1]}
        outcome |= {"done": done, "terminated": terminated}
        rows["next"] = dict(zip(keys, after, strict=True))
        rows["next"] |= {key: value.view(-1, 1) for key, value in outcome.items()}
        return TensorDict(rows, len(reward), layout.device).view(shape)

    def _follow_episodes(self, reward: Tensor, done: Tensor) -> tuple[Tensor, Tensor]:
        """For each of ``[environments, steps]``, its episode's number, return and length."""
        ended = done.cumsum(1)
        episode = ended - done.long()
        numbers, latest = self._episode + episode, ended[:, -1:]
        episode = episode.expand(2, -1, -1)
        totals = reward.new_zeros(2, len(reward), reward.shape[1] + 1)
        totals[..., :1] = self._totals
        totals.scatter_add_(2, episode, torch.stack([reward, torch.ones_like(reward)]))
        self._episode = self._episode + latest
        self._totals = totals.gather(2, latest.expand(2, -1, -1))
        return numbers, totals.gather(2, episode)

    def shutdown(self, timeout: float | None = None, **options: Any) -> None:
        if not self.closed:
            _private.forget_collector(self.env)
        super().shutdown(timeout, **options | {"close_env": False})


def transitions_in(batch: TensorDictBase, rows: Any) -> Any:
    """Those of ``rows``, ``[environments, steps]`` like the batch, that are transitions, flat."""
    mask = batch.get(("collector", "mask"), None)
    return rows.flatten(0, 1) if mask is None else rows[mask.to(rows.device)]
