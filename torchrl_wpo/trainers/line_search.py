"""The stepper that takes a natural step as it is, with no optimiser between."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from tensordict import TensorDictBase
from torchrl.objectives import TargetNetUpdater
from torchrl.trainers import OptimizationStepper, Trainer

from torchrl_wpo._checks import check_count, check_positive
from torchrl_wpo.geometry.line_search import armijo_search
from torchrl_wpo.objectives import NPGLoss, WPOLoss

# By this size a step is policy iteration, and a larger one would only overflow.
_MAX_GROWN_STEP_SIZE = 1e10


class LineSearchStepper(OptimizationStepper):
    """Moves the actor along its loss's step, with backtracking, and fits the critic apart.

    With :class:`NPGLoss` this is TRPO. With ``WPOLoss(fisher="parameters")`` it is the Armijo
    search on the frozen critic. If every size is rejected, the actor is left as it was. Pass it
    to a TorchRL ``Trainer`` as ``optimization_stepper``, or call it on a batch.

    Args:
        loss: the loss.

    Keyword Args:
        optimizer: makes the optimiser of the weights that the actor does not use, from a list
            of them. A trunk that the critic shares moves only by the natural step.
        critic_steps: steps of that optimiser in each call.
        step_size: multiplies the loss's step. It is an attribute, which a schedule may set.
        growth: multiplies ``step_size`` after each call, up to 1e10. ``1/γ`` gives log-linear
            policies their linear convergence.
        backtrack: off, the whole step is always taken.
        shrink: the ratio of each tried size to the one before.
        trials: the number of sizes to try.
        target_updater: stepped after each call.
    """

    def __init__(
        self,
        loss: NPGLoss | WPOLoss,
        *,
        optimizer: Callable[[list[torch.Tensor]], torch.optim.Optimizer] = partial(  # noqa: B008
            torch.optim.Adam, lr=1e-3
        ),
        critic_steps: int = 1,
        step_size: float = 1.0,
        growth: float = 1.0,
        backtrack: bool = True,
        shrink: float = 0.8,
        trials: int = 10,
        target_updater: TargetNetUpdater | None = None,
    ) -> None:
        check_count(critic_steps=critic_steps, trials=trials)
        check_positive(step_size=step_size, growth=growth)
        if not 0 < shrink < 1:
            raise ValueError(f"shrink must lie between 0 and 1, got {shrink!r}.")
        self.loss = loss
        self.critic_steps = critic_steps
        self.step_size, self.growth = step_size, growth
        self.backtrack, self.shrink, self.trials = backtrack, shrink, trials
        self.target_updater = target_updater
        self._actor_key = "loss_objective" if isinstance(loss, NPGLoss) else "loss_actor"
        self._actor = [p for p in loss.actor_network_params.parameters() if p.requires_grad]
        used = {id(weight) for weight in self._actor}
        self._others = [p for p in loss.parameters() if p.requires_grad and id(p) not in used]
        self.optimizer = optimizer(self._others) if self._others else None

    def __call__(self, batch: TensorDictBase) -> TensorDictBase:
        """Update, and return the loss's output with ``step_size`` (as taken) and ``rejected``."""
        out = self.loss(batch)
        gradient = torch.autograd.grad(out[self._actor_key], self._actor, materialize_grads=True)
        step = [-self.step_size * part for part in gradient]
        rest = [out[key] for key in ("loss_critic", "loss_qvalue", "loss_alpha") if key in out]
        optimizer = self.optimizer if rest else None
        if optimizer is not None:
            self._backward(optimizer, sum(rest))

        fraction = 1.0
        if self.backtrack:
            objective = self.loss.frozen_objective(batch)
            fraction = armijo_search(
                objective, self._actor, step, shrink=self.shrink, trials=self.trials
            )
        else:
            with torch.no_grad():
                for weight, change in zip(self._actor, step, strict=True):
                    weight += change

        if optimizer is not None:
            optimizer.step()
            for _ in range(self.critic_steps - 1):
                self._backward(optimizer, self.loss.critic_loss(batch))
                optimizer.step()
        if self.target_updater is not None:
            self.target_updater.step()
        out = out.detach().update(
            {"step_size": fraction * self.step_size, "rejected": float(not fraction)}
        )
        ceiling = max(self.step_size, _MAX_GROWN_STEP_SIZE)
        self.step_size = min(self.step_size * self.growth, ceiling)
        return out

    def _backward(self, optimizer: torch.optim.Optimizer, loss: Any) -> None:
        optimizer.zero_grad()
        loss.backward(inputs=self._others)

    def step(self, trainer: Trainer, sub_batch: TensorDictBase) -> TensorDictBase:
        out = self(sub_batch)
        # With a stepper, the trainer's own hook for priorities never fires.
        if isinstance(self.loss, WPOLoss) and hasattr(
            trainer.replay_buffer, "update_tensordict_priority"
        ):
            trainer.replay_buffer.update_tensordict_priority(sub_batch)
        return out

    def state_dict(self) -> dict[str, Any]:
        optimizer = {} if self.optimizer is None else self.optimizer.state_dict()
        return {"step_size": self.step_size, "optimizer": optimizer}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.step_size = state_dict["step_size"]
        if self.optimizer is not None:
            self.optimizer.load_state_dict(state_dict["optimizer"])
