"""Collecting in the learner's own process."""

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor

from torchrl_wpo.agent.agent import RESTART
from torchrl_wpo.collectors.explorer import Explorer
from torchrl_wpo.collectors.regression import RegressionCollector
from torchrl_wpo.envs.batch import Batch


class LocalCollector(RegressionCollector):
    """Gives the batches that TorchRL's ``Collector`` would, on the environments' device.

    That class would step ``env`` as an ``EnvBase``. Around an environment that is itself one, its
    bookkeeping would then be done twice, at half the rate.

    Args:
        env: the environments.
        policy: chooses their actions.
        steps: the steps of each environment in a batch.
    """

    def __init__(self, env: Batch, policy: Explorer, steps: int) -> None:
        self._env, self._policy, self._steps = env, policy, steps
        self._episodes = torch.arange(env.count, device=env.home)
        self.reset()

    def reset(self) -> None:
        self._env.completed.zero_()
        self._observations: list[Tensor] | None = None
        self._starts = torch.ones_like(self._env.completed)
        self._episodes = self._episodes + self._env.count

    def sample(self) -> TensorDictBase:
        env, keys = self._env, self._env.spaces.keys
        observations = env.begin() if self._observations is None else self._observations
        rows, next_rows, numbers = [], [], []
        for _ in range(self._steps):
            row = dict(zip(keys, observations, strict=True)) | {RESTART: self._starts[:, None]}
            rows.append(row | self._policy.choose(row))
            observations, reward, terminated, truncated = env.advance(rows[-1]["action"])
            self._starts = done = terminated | truncated
            next_rows.append(dict(zip(keys, observations, strict=True)))
            next_rows[-1] |= {"reward": reward, "done": done, "terminated": terminated}
            numbers.append({"traj_ids": self._episodes})
            if done.any():
                env.completed |= done
                self._episodes = self._episodes + env.count * done
                observations = env.begin(done)
        self._observations = observations
        after = _stacked(next_rows)
        after |= {key: after[key].unsqueeze(-1) for key in ("reward", "done", "terminated")}
        values = {"next": after, "collector": _stacked(numbers)}
        return TensorDict(_stacked(rows) | values, [env.count, self._steps])


def _stacked(rows: list[dict[str, Tensor]]) -> dict[str, Tensor]:
    """Stacking along the second dimension would take several times as long."""
    return {key: torch.stack([row[key] for row in rows]).transpose(0, 1) for key in rows[0]}
