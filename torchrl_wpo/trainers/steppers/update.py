"""The stepper that takes one optimiser step, as fast as the machine allows."""

import logging
import shutil
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from itertools import chain, repeat
from types import FunctionType
from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase
from tensordict.nn import CudaGraphModule
from torch import nn
from torchrl.objectives import LossModule

from torchrl_wpo import _private
from torchrl_wpo.trainers.steppers.optimizers import GrowingOptimizer, target_actor_waiting
from torchrl_wpo.trainers.steppers.watcher import Watcher

_log = logging.getLogger(__name__)
_WARM_UP_CALLS = 5
# Compiling takes about a minute on a CPU, which this many updates win back.
_UPDATES_WORTH_COMPILING = 10_000


class UpdateStepper:
    """One whole update: the loss, its gradient, Adam, and whatever follows the step.

    Args:
        loss: every output whose name starts with ``loss`` is minimised.
        lr: Adam's rate.
        after_step: called last, to move targets or project weights. It must not sync the host.
        max_grad_norm: clips the gradient.
        compile: compile the loss and its backward pass, as one graph.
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
        adam = partial(torch.optim.Adam, lr=lr, fused=True, capturable=cuda_graph)
        self._adam = GrowingOptimizer(adam, self._weights)
        self._after_step = after_step
        self._max_grad_norm = max_grad_norm
        self._updates: dict[bool, Callable[[TensorDictBase], TensorDictBase]] = {}
        self._calls = {False: 0, True: 0}
        self._settings = Watcher(loss)
        self.announce: Callable[[str], Any] | None = None

    @property
    def optimizer(self) -> Any:
        return self._adam.optimizer

    def _autocast(self) -> torch.autocast:
        # A captured graph cannot hold autocast's cache of weights.
        return torch.autocast(self._device.type, torch.bfloat16, self.bfloat16, cache_enabled=False)

    def _total(self, batch: TensorDictBase) -> tuple[Any, TensorDictBase]:
        with self._autocast():
            out = self.loss(batch)
        return sum(value for key, value in out.items() if key.startswith("loss")), out.detach()

    def _critic_total(self, batch: TensorDictBase) -> tuple[Any, TensorDictBase]:
        with self._autocast():
            total = self.loss.critic_loss(batch)
        return total, TensorDict(loss_qvalue=total.detach())

    def _compiling(self, total: Any) -> Iterator[Any]:
        announce, self.announce = self.announce, None
        if announce:
            announce("Compiling the update, which can take a minute or two the first time.")
        yield from repeat(_compiled(total))

    def _prepare(self, whole: bool) -> Callable[[TensorDictBase], TensorDictBase]:
        """The update of the whole loss, or of its critics alone."""
        total = self._total if whole else self._critic_total
        # The first call is eager, so that state which a loss makes lazily is there to be compiled.
        forwards = chain([total], self._compiling(total) if self.compiles else repeat(total))

        @_without_subnormals()
        def update(batch: TensorDictBase) -> TensorDictBase:
            if self._encode is not None:
                with self._autocast():
                    batch = self._encode(batch)
            value, out = next(forwards)(batch.copy())
            self.optimizer.zero_grad()
            value.backward()
            if self._max_grad_norm is not None:
                torch.nn.utils.clip_grad_norm_(self._weights, self._max_grad_norm)
            self.optimizer.step()
            with nullcontext() if whole else target_actor_waiting(self.loss):
                for action in self._after_step:
                    action()
            return out

        if self.captures:
            return CudaGraphModule(
                update, warmup=_WARM_UP_CALLS, in_keys=[], out_keys=[], device=self._device
            )
        return update

    def _run(self, batch: TensorDictBase, whole: bool) -> TensorDictBase:
        self._adam.grow()
        if (self.compiles or self.captures) and self._settings.changed():
            self._updates.clear()  # a compiled or captured update holds the old ones
        if whole not in self._updates:
            self._updates[whole], self._calls[whole] = self._prepare(whole), 0
        self._calls[whole] += 1
        try:
            return self._updates[whole](batch)
        except Exception as error:
            if not self._give_up(self._calls[whole], error):
                raise
        return self._run(batch, whole)

    def _give_up(self, call: int, error: Exception) -> bool:
        """Turn off the optional switch that first acts in this call, if there is one."""
        if call == 2 and self.compiles and "compile" in self._optional:
            self.compiles, what = False, "compiled"
        elif call == _WARM_UP_CALLS and self.captures and "cuda_graph" in self._optional:
            self.captures, what = False, "captured as a CUDA graph"
        else:
            return False
        cause = str(error).strip().partition("\n")[0]
        _log.warning(f"The update cannot be {what}, so it runs more slowly without that: {cause}")
        self._updates.clear()
        return True

    def __call__(self, batch: TensorDictBase) -> TensorDictBase:
        return self._run(batch, whole=True)

    def critics(self, batch: TensorDictBase) -> TensorDictBase:
        """The same for the loss's ``critic_loss`` alone. The actor, its target and moments stay."""
        return self._run(batch, whole=False)

    def state_dict(self) -> dict[str, Any]:
        return self._adam.state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        for group in state_dict["optimizer"]["param_groups"]:  # the device may have changed
            group["capturable"] = self.captures
        self._adam.load_state_dict(state_dict)


@contextmanager
def _without_subnormals() -> Iterator[None]:
    """Adam's moments for dead units decay into subnormal numbers, on which a CPU is slow."""
    torch.set_flush_denormal(True)
    try:
        yield
    finally:
        torch.set_flush_denormal(False)


def _compiled(method: Any) -> Any:
    """``method`` as one graph, which is checked against the batch's tensors and nothing else.

    Checking all of TorchRL's objects would take 1 ms in each call, so the stepper watches the
    loss's settings itself.
    """

    def keep(guards: Sequence[Any]) -> list[bool]:
        return [g.guard_type == "TENSOR_MATCH" and g.name.startswith("batch") for g in guards]

    # Graphs are cached by code object. With a copy, another loss (in a sweep, say) gets its own.
    function = FunctionType(method.__code__.replace(), method.__globals__)
    compiled = torch.compile(
        function, fullgraph=True, dynamic=False, options={"guard_filter_fn": keep}
    )
    return partial(compiled, method.__self__)


def compiling_pays(device: torch.device, updates: float) -> bool:
    compiler = "gcc" if device.type == "cuda" else "g++"
    return updates >= _UPDATES_WORTH_COMPILING and shutil.which(compiler) is not None


def bfloat16_pays(device: torch.device) -> bool:
    """On a GPU, networks this small are bound by launches and not by arithmetic."""
    return device.type == "cpu" and _private.cpu_has_bfloat16()
