"""The stepper that takes one optimiser step, as fast as the machine allows."""

import inspect
import logging
import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any, Literal

import torch
from tensordict import TensorDict, TensorDictBase
from torch import nn
from torchrl.objectives import LossModule, PPOLoss, SoftUpdate, TargetNetUpdater
from torchrl.trainers import OptimizationStepper, Trainer

from torchrl_wpo import _private
from torchrl_wpo._checks import check_positive, one_of
from torchrl_wpo._errors import RunError
from torchrl_wpo.objectives import WPOLoss
from torchrl_wpo.objectives.soft_critic import SoftCriticLoss
from torchrl_wpo.trainers.capture import Captured, WaitsForTheGpu
from torchrl_wpo.trainers.diagnostics import gradient_norms, watching_critics
from torchrl_wpo.trainers.optimizers import GrowingOptimizer, target_actor_waiting
from torchrl_wpo.trainers.tracing import PlainAttributes, Traced, stop_compiling

_log = logging.getLogger(__name__)
# Compiling takes up to a minute, which this many updates win back. A captured update on a
# GPU takes so little time that compiling saves about a tenth as much of it.
_UPDATES_WORTH_COMPILING = {"cpu": 10_000, "cuda": 100_000}
_MOST_CHANGES = 3  # of the loss's settings, after each of which the update is compiled again
_GRADIENTS, _PRIORITY = "stepper_gradients", "stepper_priority"
Switch = bool | Literal["auto"]


class UpdateStepper(OptimizationStepper):
    """One whole update of any TorchRL loss: the gradient, the optimiser and the targets.

    Call it on a batch, or pass it to a TorchRL ``Trainer`` as ``optimization_stepper``. It
    minimises the sum of the outputs whose names start with ``loss``, and returns all the outputs.
    Any priority that the loss writes is put into the batch.

    A compiled or captured update is a record of one real call, in which your Python does not run
    again. So your modules must not branch on a tensor's value, and must change their tensors in
    place. A change to a number, a flag or a string among their attributes is noticed, and the
    record is made again. If such changes go on, the updates run eagerly.

    Args:
        loss: the loss.

    Keyword Args:
        lr: the optimiser's rate. The default is its own, or 0.001 for Adam. :meth:`set_lr` changes
            it, also in a compiled update.
        target_updater: stepped after each update.
        optimizer: takes the place of Adam. It may also be a function that makes one from a list of
            weights. It steps outside the graph.
        max_grad_norm: clips the gradient. The default is a ``Trainer``'s ``clip_norm``.
        compile: compile the loss and its gradient, for each shape of batch. With ``"auto"``, an
            update that cannot be compiled gives a warning in place of an error.
        cuda_graph: capture the update as a CUDA graph. Batches must then keep their shape. The
            default is ``"auto"`` for a compiled update on a GPU.
        bfloat16: run the networks under autocast. Our losses keep their geometry in float32.
        after_step: called after the optimiser, to project weights, say. It is part of the record.
        encode: turns each batch into the loss's, and is trained with it. It is not compiled.

    Examples:
        >>> from torchrl.data import Categorical
        >>> from torchrl.modules import QValueActor
        >>> from torchrl.objectives import DQNLoss
        >>> loss = DQNLoss(QValueActor(nn.Linear(3, 2), spec=Categorical(2)))
        >>> update = UpdateStepper(loss, lr=3e-4, target_updater=SoftUpdate(loss, tau=0.01))
        >>> batch = TensorDict(observation=torch.randn(8, 3), batch_size=8)
        >>> batch["action"] = torch.randint(2, (8,))
        >>> batch["next"] = {"observation": torch.randn(8, 3), "reward": torch.randn(8, 1)}
        >>> batch["next", "done"] = torch.zeros(8, 1, dtype=torch.bool)
        >>> list(update(batch).keys()), batch["td_error"].shape
        (['loss'], torch.Size([8, 1]))
    """

    announce: Callable[[str], Any] | None = None
    """If it is set, it is given a sentence for the user just before compiling starts."""
    diagnoses = False
    """Whether a whole update also returns its gradients' norms, and with our losses Q's figures."""
    writes_priority = True

    def __init__(
        self,
        loss: LossModule,
        *,
        lr: float | None = None,
        target_updater: TargetNetUpdater | None = None,
        optimizer: Any = None,
        max_grad_norm: float | None = None,
        compile: Switch = False,
        cuda_graph: Switch | None = None,
        bfloat16: bool = False,
        after_step: Sequence[Callable[[], None]] = (),
        encode: nn.Module | None = None,
    ) -> None:
        check_positive(lr=1e-3 if lr is None else lr)
        one_of(True, False, "auto", None)(compile=compile, cuda_graph=cuda_graph)
        self.loss, self.bfloat16, self._encode = loss, bool(bfloat16), encode
        self._weights = [*loss.parameters(), *(encode.parameters() if encode else ())]
        self._device = self._weights[0].device
        if cuda_graph is True and self._device.type != "cuda":
            raise RunError(
                "update.cuda_graph=true needs a CUDA device: use update.cuda_graph=auto."
            )
        cuda_graph = (compile and "auto") if cuda_graph is None else cuda_graph
        self.compiles, self.captures = (
            bool(compile),
            bool(cuda_graph) and self._device.type == "cuda",
        )
        self._must_compile, self._must_capture = compile is True, cuda_graph is True

        # A tensor, so that a schedule reaches an update that is compiled or captured.
        self._lr = torch.tensor(lr or 1e-3, device=self._device)
        adam = partial(torch.optim.Adam, lr=self._lr, fused=True, capturable=self.captures)
        self._is_made = isinstance(optimizer, torch.optim.Optimizer)  # with the user's own weights
        make = (lambda _: optimizer) if self._is_made else optimizer
        self._optimizer = GrowingOptimizer(make or adam, self._weights)
        # Another optimiser, or another kind of updater, may count its steps in Python.
        self._has_adam = optimizer is None
        if lr is not None:
            self.set_lr(lr)
        self._trainable = [weight.requires_grad for weight in self._weights]
        self._is_one_graph = self._has_adam and type(target_updater) in (SoftUpdate, type(None))
        self._after_step = [*after_step, *([target_updater.step] if target_updater else [])]
        self._max_grad_norm = max_grad_norm

        self._updates: dict[bool, Callable[[TensorDictBase], TensorDictBase]] = {}
        self._calls, self._changes = {False: 0, True: 0}, 0
        self._attributes: PlainAttributes | None = None
        # Another forward may add to what the critics minimise, so all of that one has to run.
        ours = map(inspect.unwrap, (WPOLoss.forward, SoftCriticLoss.forward))
        self._has_critic_loss = inspect.unwrap(type(loss).forward) in ours and isinstance(
            loss, SoftCriticLoss
        )
        self._priority_key = getattr(loss.tensor_keys, "priority", None)

    @property
    def optimizer(self) -> Any:
        return self._optimizer.optimizer

    def set_lr(self, lr: float) -> None:
        self._lr.fill_(lr)
        self._optimizer.set_lr(self._lr if self._has_adam else lr)

    def __call__(self, batch: TensorDictBase) -> TensorDictBase:
        return self._run(batch, whole=True)

    def critics(self, batch: TensorDictBase) -> TensorDictBase:
        """Move only the critics of a loss like ``SACLoss``. The actor, α and their moments stay."""
        return self._run(batch, whole=not hasattr(self.loss, "qvalue_network_params"))

    def step(self, trainer: Trainer, sub_batch: TensorDictBase) -> TensorDictBase:
        if trainer.clip_norm is not None and self._max_grad_norm is None:
            if not trainer.clip_grad_norm:
                raise RunError("UpdateStepper clips the gradient's norm: set clip_grad_norm=True.")
            self._max_grad_norm = trainer.clip_norm
            self.release()
        out = self(sub_batch)
        if self._priority_key in sub_batch.keys(True) and hasattr(
            trainer.replay_buffer, "update_tensordict_priority"
        ):
            trainer.replay_buffer.update_tensordict_priority(sub_batch)
        return out

    def _autocast(self) -> torch.autocast:
        # A captured graph cannot hold autocast's cache of weights.
        return torch.autocast(self._device.type, torch.bfloat16, self.bfloat16, cache_enabled=False)

    def _backward(self, batch: TensorDictBase, whole: bool) -> TensorDictBase:
        """Give the weights their gradients, or the critics alone, and return the loss's outputs."""
        loss, rows = self.loss, batch.copy()
        critics_alone = self._has_critic_loss and not whole
        is_recorded = isinstance(loss, PPOLoss) and (self.compiles or self.captures)
        diagnoses, found = self.diagnoses and whole, dict[str, torch.Tensor]()
        with (
            self._autocast(),
            watching_critics(loss, found) if diagnoses else nullcontext(),
            _private.with_unchecked_entropy(loss) if is_recorded else nullcontext(),
        ):
            out = TensorDict(loss_qvalue=loss.critic_loss(rows)) if critics_alone else loss(rows)
        terms = [x.mean() if x.ndim else x for key, x in out.items() if key.startswith("loss")]
        if not terms:
            raise RunError(
                f"No output of the loss starts with 'loss': it has {sorted(out.keys())}."
            )
        self.optimizer.zero_grad()
        sum(terms[1:], terms[0]).backward()
        if not (whole or critics_alone):
            critics = set(map(id, loss.qvalue_network_params.parameters()))
            for weight in loss.parameters():
                weight.grad = weight.grad if id(weight) in critics else None
        out = out.exclude("composite_entropy").detach()
        out.batch_size = ()  # a loss with no reduction gives that of its rows
        if diagnoses:  # the loss's own outputs keep their names
            out = TensorDict(found | gradient_norms(loss), device=out.device).update(out)
        if self.writes_priority and self._priority_key and self._priority_key in rows:
            out.set(_PRIORITY, rows.get(self._priority_key).detach())
        return out

    def _move(self, whole: bool) -> None:
        if self._max_grad_norm is not None:
            foreach = False if self.compiles else None  # the compiler fuses the plain operators
            torch.nn.utils.clip_grad_norm_(self._weights, self._max_grad_norm, foreach=foreach)
        stop_compiling()
        self.optimizer.step()
        self.optimizer.zero_grad()
        with nullcontext() if whole else target_actor_waiting(self.loss):
            for action in self._after_step:
                action()

    def _take_gradients(self, out: TensorDictBase) -> TensorDictBase:
        """Move them among the outputs, which is how they leave a graph."""
        for index, weight in enumerate(self._weights):
            if weight.grad is not None:
                out[_GRADIENTS, str(index)], weight.grad = weight.grad, None
        return out

    def _record(self, batch: TensorDictBase, whole: bool) -> TensorDictBase:
        """As much of an update as a graph can hold."""
        out = self._backward(batch, whole)
        if not self._is_one_graph:
            return self._take_gradients(out)
        self._move(whole)
        return out

    def _prepare(self, whole: bool) -> Callable[[TensorDictBase], TensorDictBase]:
        """That part of the update, compiled and captured as was asked."""
        traced = Traced(partial(self._record, whole=whole))

        def update(batch: TensorDictBase) -> TensorDictBase:
            if self._encode is not None:
                with self._autocast():
                    batch = self._encode(batch)
            # The first call is eager, so that state which is made lazily is there to be compiled.
            if not self.compiles or self._calls[whole] == 1:
                return self._record(batch, whole)
            if self.announce is not None:
                self.announce(
                    "Compiling the update, which takes about half a minute the first time."
                )
                self.announce = None
            if self._encode is None:
                return traced(batch)
            self.optimizer.zero_grad()
            out = traced(batch)  # after which only the encoder has a gradient
            if not self._is_one_graph:
                return self._take_gradients(out)
            self.optimizer.step()
            return out

        return Captured(update, self._device) if self.captures else update

    def _run(self, batch: TensorDictBase, whole: bool) -> TensorDictBase:
        if (trainable := [weight.requires_grad for weight in self._weights]) != self._trainable:
            self._trainable = trainable
            if not self._is_made:
                self._optimizer.grow()
            self.release()
        if self._attributes is not None and self._attributes.have_changed():
            self._changes += 1
            self.release()
            if self._changes > _MOST_CHANGES:
                self._go_without("recorded", "the attributes of the loss keep changing in Python.")
                self.compiles = self.captures = False
        with _without_subnormals():
            out = self._attempt(batch.detach() if batch.requires_grad else batch, whole)
            if not self._is_one_graph:
                for index, gradient in out.pop(_GRADIENTS).items():
                    self._weights[int(index)].grad = gradient
                self._move(whole)
        if self._calls[whole] == 1 and (self.compiles or self.captures):
            self._attributes = PlainAttributes(self.loss)
        if self.writes_priority and _PRIORITY in out:
            batch.set(self._priority_key, out.pop(_PRIORITY))
        return out

    def _attempt(self, batch: TensorDictBase, whole: bool) -> TensorDictBase:
        if whole not in self._updates:
            self._updates[whole], self._calls[whole] = self._prepare(whole), 0
        self._calls[whole] += 1
        try:
            return self._updates[whole](batch)
        except WaitsForTheGpu as error:
            if self._must_capture:
                raise RunError(
                    "update.cuda_graph=true cannot hold an update that reads a value on the host: "
                    "use update.cuda_graph=auto."
                ) from error
            self.captures = False
            self._go_without("captured as a CUDA graph", error)
        except (RuntimeError, OSError) as error:  # how the compiler reports a failure
            is_new = self._calls[whole] in (2, 3)  # the calls that trace and that compile
            if is_new and self._must_compile:
                error.add_note("The update cannot be compiled. It runs with compile=False.")
            if self._must_compile or not (is_new and self.compiles):
                raise
            self.compiles = False
            self._go_without("compiled", error)
        return self._attempt(batch, whole)

    def _go_without(self, what: str, error: object) -> None:
        cause = str(error).strip().partition("\n")[0]
        _log.warning(f"The update cannot be {what}, so it runs more slowly without that: {cause}")
        self.release()

    def release(self) -> None:
        """Free the compiled and captured updates. The next call prepares them again."""
        self._updates.clear()
        self._attributes = None

    def state_dict(self) -> dict[str, Any]:
        return self._optimizer.state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        for group in state_dict["optimizer"]["param_groups"] if self._has_adam else ():
            group["capturable"] = self.captures  # the device may have changed
        self._optimizer.load_state_dict(state_dict)
        if self._has_adam:
            self._optimizer.set_lr(self._lr)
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
