"""The stepper that takes one optimiser step, as fast as the machine allows."""

import logging
import shutil
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase
from torch import nn
from torchrl.objectives import LossModule

from torchrl_wpo import _private
from torchrl_wpo._errors import RunError
from torchrl_wpo.trainers.steppers.capture import Captured, WaitsForTheGpu
from torchrl_wpo.trainers.steppers.optimizers import (
    GrowingOptimizer,
    plain_adam_step,
    target_actor_waiting,
)
from torchrl_wpo.trainers.steppers.tracing import Traced

_log = logging.getLogger(__name__)
# Compiling takes about a minute, which this many updates win back. A captured update on a
# GPU takes so little time that compiling saves about a tenth as much of it.
_UPDATES_WORTH_COMPILING = {"cpu": 10_000, "cuda": 100_000}


class UpdateStepper:
    """One whole update: the loss, its gradient, Adam, and whatever follows the step.

    Args:
        loss: every output whose name starts with ``loss`` is minimised.
        lr: Adam's rate.
        after_step: called last, to move targets or project weights. It must not sync the host.
        max_grad_norm: clips the gradient.
        compile: compile the whole update as one graph. See :class:`Traced` for what that allows.
            The loss's settings must then stay as they are.
        cuda_graph: capture the whole update. Batches must then keep their shape.
        bfloat16: run the networks under autocast. The losses keep their geometry in float32.
        encode: turns each batch into the loss's, and is trained with it. It is not compiled.
        optional: which of ``"compile"`` and ``"cuda_graph"`` only warn if they fail.

    Attributes:
        announce: if it is set, it is given a sentence for the user just before compiling starts.
    """

    def __init__(
        self,
        loss: LossModule,
        *,
        lr: float,
        after_step: Sequence[Callable[[], None]] = (),
        max_grad_norm: float | None = None,
        compile: bool = False,
        cuda_graph: bool = False,
        bfloat16: bool = False,
        encode: nn.Module | None = None,
        optional: Collection[str] = (),
    ) -> None:
        self.loss, self.compiles, self.bfloat16, self._encode = loss, compile, bfloat16, encode
        self._weights = [*loss.parameters(), *(encode.parameters() if encode else ())]
        self._device = self._weights[0].device
        self.captures, self._optional = cuda_graph, optional
        # A tensor, so that a schedule reaches an update that is compiled or captured.
        self._lr = torch.tensor(lr, device=self._device)
        adam = partial(torch.optim.Adam, lr=self._lr, fused=True, capturable=cuda_graph)
        self._adam = GrowingOptimizer(adam, self._weights)
        self._after_step = after_step
        self._max_grad_norm = max_grad_norm
        self._updates: dict[bool, Callable[[TensorDictBase], TensorDictBase]] = {}
        self._calls = {False: 0, True: 0}
        self.announce: Callable[[str], Any] | None = None

    @property
    def optimizer(self) -> Any:
        return self._adam.optimizer

    def _autocast(self) -> torch.autocast:
        # A captured graph cannot hold autocast's cache of weights.
        return torch.autocast(self._device.type, torch.bfloat16, self.bfloat16, cache_enabled=False)

    def _step(self, batch: TensorDictBase, whole: bool, step: Callable[[], Any]) -> TensorDictBase:
        """The update of the whole loss, or of its critics alone."""
        with self._autocast():
            rows = batch.copy()
            out = self.loss(rows) if whole else TensorDict(loss_qvalue=self.loss.critic_loss(rows))
        self.optimizer.zero_grad()
        total: Any = sum(value for key, value in out.items() if key.startswith("loss"))
        total.backward()
        if self._max_grad_norm is not None:
            torch.nn.utils.clip_grad_norm_(self._weights, self._max_grad_norm)
        step()
        with nullcontext() if whole else target_actor_waiting(self.loss):
            for action in self._after_step:
                action()
        return out.exclude("composite_entropy").detach()

    def _prepare(self, whole: bool) -> Callable[[TensorDictBase], TensorDictBase]:
        """The update of the whole loss or of its critics, compiled and captured as was asked."""
        adam = partial(plain_adam_step, self.optimizer)
        traced = Traced(partial(self._step, whole=whole, step=adam))

        @_without_subnormals()
        def update(batch: TensorDictBase) -> TensorDictBase:
            if self._encode is not None:
                with self._autocast():
                    batch = self._encode(batch)
            # The first call is eager, so that state which is made lazily is there to be compiled.
            if not self.compiles or self._calls[whole] == 1:
                return self._step(batch, whole, self.optimizer.step)
            if self.announce is not None:
                self.announce("Compiling the update, which can take a minute the first time.")
                self.announce = None
            if self._encode is None:
                return traced(batch)
            self.optimizer.zero_grad()
            out = traced(batch)
            self.optimizer.step()  # only the encoder has a gradient
            return out

        return Captured(update, self._device) if self.captures else update

    def _run(self, batch: TensorDictBase, whole: bool) -> TensorDictBase:
        if whole not in self._updates:
            self._updates[whole], self._calls[whole] = self._prepare(whole), 0
        self._calls[whole] += 1
        try:
            return self._updates[whole](batch)
        except WaitsForTheGpu as error:
            if "cuda_graph" not in self._optional:
                raise RunError(
                    "update.cuda_graph=true cannot hold an update that reads a value on the host: "
                    "use update.cuda_graph=auto."
                ) from error
            self.captures = False
            self._go_without("captured as a CUDA graph", error)
        except (RuntimeError, OSError) as error:  # how the compiler reports a failure
            is_new = self._calls[whole] in (2, 3)  # the calls that trace and that compile
            if not (is_new and self.compiles and "compile" in self._optional):
                raise
            self.compiles = False
            self._go_without("compiled", error)
        return self._run(batch, whole)

    def _go_without(self, what: str, error: Exception) -> None:
        cause = str(error).strip().partition("\n")[0]
        _log.warning(f"The update cannot be {what}, so it runs more slowly without that: {cause}")
        self.release()

    def release(self) -> None:
        """Free the compiled and captured updates. The next call prepares them again."""
        self._updates.clear()

    def __call__(self, batch: TensorDictBase) -> TensorDictBase:
        return self._run(batch, whole=True)

    def critics(self, batch: TensorDictBase) -> TensorDictBase:
        """Take a step on the critics' loss alone. The actor, its target and its moments stay."""
        return self._run(batch, whole=False)

    def state_dict(self) -> dict[str, Any]:
        return self._adam.state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        for group in state_dict["optimizer"]["param_groups"]:  # the device may have changed
            group["capturable"] = self.captures
        self._adam.load_state_dict(state_dict)
        for group in self.optimizer.param_groups:
            group["lr"] = self._lr
        self.release()  # they hold the memory of the old moments


@contextmanager
def _without_subnormals() -> Iterator[None]:
    """Adam's moments for dead units decay into subnormal numbers, on which a CPU is slow."""
    torch.set_flush_denormal(True)
    try:
        yield
    finally:
        torch.set_flush_denormal(False)


def compiling_pays(device: torch.device, updates: float) -> bool:
    compiler = "gcc" if device.type == "cuda" else "g++"
    return updates >= _UPDATES_WORTH_COMPILING[device.type] and shutil.which(compiler) is not None


def bfloat16_pays(device: torch.device) -> bool:
    """On a GPU, networks this small are bound by launches and not by arithmetic."""
    return device.type == "cpu" and _private.cpu_has_bfloat16()
