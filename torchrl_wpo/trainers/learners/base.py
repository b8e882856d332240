"""What every algorithm is to the trainer."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase
from torchrl.trainers import OptimizationStepper

from torchrl_wpo import _signals
from torchrl_wpo.agent.agent import MEMORY, RESTART, Agent
from torchrl_wpo.collectors.explorer import CHOICE
from torchrl_wpo.collectors.search import Search
from torchrl_wpo.trainers.steppers.update import UpdateStepper


class Learner(OptimizationStepper):
    """Learns from each collected batch, ``[environments, steps]``, and returns mean metrics.

    To TorchRL's ``Trainer`` it is the stepper, called once a batch. Its ``update`` takes each step.

    Args:
        agent: the policy, on the device where it learns.
        update: a stepper, which has a ``loss``.
        parts: whatever else has a state, by its name in a checkpoint. The agent is saved apart.

    Attributes:
        is_off_policy: whether it learns as well from the actions of an older policy.
        n_steps: the steps of one environment that a batch must hold for its returns.
        averaging_steps: the policy that users get is an average over about this many steps.
        reads_log_prob: whether it needs each action's log-probability under the policy that acted.
        search: gives the collector some random actions, if the user has asked for them.
        searched_frames: the frames so far at which it had a search.
        components: what a checkpoint holds of it apart from its state dict, by name.
        announce: is given each sentence that the user should hear.
        chosen: plain values of the settings that its builder worked out.
    """

    is_off_policy = False
    n_steps = 1
    averaging_steps = 0
    reads_log_prob = False
    search: Search | None = None
    searched_frames = 0

    def __init__(self, agent: Agent, update: Any, **parts: Any) -> None:
        self.agent, self.update, self.loss = agent, update, update.loss
        self.device = agent.device
        self.announce: Callable[[str], Any] = lambda _: None
        self.chosen: dict[str, Any] = {}
        self.components: dict[str, Any] = {}
        self.parts = {"loss": self.loss, "update": update, **parts}

    def transitions(self, batch: TensorDictBase) -> TensorDictBase:
        """The batch under the losses' keys, with observations that are not yet standardised."""
        batch = batch.to(self.device)
        after = batch.get("next")
        flags = {name: after.get(name) for name in ("done", "terminated")}
        values = {
            **self._read(batch),
            "action": batch.get(CHOICE),
            "next": {**self._read(after), "reward": after.get("reward").float(), **flags},
        }
        values |= {key: batch.get(key) for key in self.agent.log_prob_keys if key in batch}
        if self.agent.memory_size:
            values |= {key: batch.get(key) for key in (MEMORY, RESTART)}
        return TensorDict(values, batch.shape, self.device)

    def _read(self, batch: TensorDictBase) -> dict[str, Any]:
        return {key: x for view in self.agent.views for key, x in view.read(batch).items()}

    def observe(self, rows: TensorDictBase) -> None:
        """Add transitions to the moments by which observations are standardised."""
        for view in self.agent.views:
            view.observe(rows)

    def normalized(self, rows: TensorDictBase) -> TensorDictBase:
        rows = rows.copy()
        for side in (rows, rows.get("next")):
            side.update(self.agent.inputs(side))
        return rows

    def set_lr(self, lr: float) -> None:
        """Set Adam's rate. A compiled or captured update reads it from a tensor."""
        for group in self.update.optimizer.param_groups:
            if isinstance(group["lr"], torch.Tensor):
                group["lr"].fill_(lr)
            else:
                group["lr"] = lr

    def release(self) -> None:
        """Free any compiled and captured updates. The next one prepares them again."""
        if isinstance(self.update, UpdateStepper):
            self.update.release()

    def state_dict(self) -> dict[str, Any]:
        return {name: part.state_dict() for name, part in self.parts.items()}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        for name, part in self.parts.items():
            part.load_state_dict(state_dict[name])


def mean_of(updates: Iterable[TensorDictBase]) -> TensorDictBase:
    """Take the ``updates``, or those for which a signal leaves time, and average their outputs."""
    outputs = []
    with suppress(_signals.Interrupted):
        for output in updates:
            outputs.append(output)
            _signals.check()
    keys = outputs[0].keys() if outputs else ()
    return TensorDict({k: torch.stack([out.get(k) for out in outputs]).mean() for k in keys})
