"""Environments that step many copies as one tensor, on any device."""

import torch
from tensordict import TensorDict
from torchrl.data import Bounded, Composite, Unbounded
from torchrl.envs import (
    BatchSizeTransform,
    Compose,
    EnvBase,
    ObservationTransform,
    PendulumEnv,
    StepCounter,
    TransformedEnv,
)


class OnTheCircle(ObservationTransform):
    """Adds the angle's sine and cosine, since the angle itself jumps at the bottom."""

    def __init__(self):
        super().__init__(in_keys=["th"], out_keys=["circle"])

    def _apply_transform(self, angle):
        return torch.stack([angle.cos(), angle.sin()], -1)

    def _reset(self, state, fresh):
        return self._call(fresh)

    def transform_observation_spec(self, spec):
        return spec.set("circle", Unbounded((*spec.shape, 2), device=spec.device))


def pendulums(count=1024, device="cpu"):
    """TorchRL's own Pendulum, as a batch, with Gymnasium's observation and time limit."""
    batch = BatchSizeTransform(batch_size=[count])
    return TransformedEnv(
        PendulumEnv(device=device), Compose(batch, OnTheCircle(), StepCounter(200))
    )


class Drift(EnvBase):
    """Points that are paid for nearness to zero. Like a simulator, it resets rows in place."""

    def __init__(self, count=8, device="cpu", length=10, bounded=True):
        super().__init__(batch_size=[count], device=device)
        self.observation_spec = Composite(position=Unbounded((count, 2)), shape=[count])
        self.action_spec = Bounded(-1, 1, (count, 2)) if bounded else Unbounded((count, 2))
        self.reward_spec = Unbounded((count, 1))
        self.position = torch.zeros(count, 2, device=device)
        self.age, self.length = torch.zeros(count, 1, device=device), length

    def _set_seed(self, seed):
        pass

    def _reset(self, state):
        which = None if state is None else state.get("_reset", None)
        which = torch.ones_like(self.age, dtype=torch.bool) if which is None else which
        self.position.copy_(torch.where(which, torch.randn_like(self.position), self.position))
        self.age.masked_fill_(which, 0)
        return TensorDict(position=self.position.clone(), batch_size=self.batch_size)

    def _step(self, state):
        self.position += 0.3 * state["action"]
        self.age += 1
        values = {"position": self.position.clone(), "done": self.age >= self.length}
        values["reward"] = -self.position.square().sum(-1, keepdim=True)
        return TensorDict(values | {"terminated": values["done"].clone()}, self.batch_size)
