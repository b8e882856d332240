"""The stepper that takes a natural step as it is, with no optimiser between."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor, nn
from torchrl.objectives import TargetNetUpdater
from torchrl.trainers import OptimizationStepper, Trainer

from torchrl_wpo import _private
from torchrl_wpo._checks import check_count, check_positive, optional
from torchrl_wpo._torch import ranks
from torchrl_wpo._torch.autodiff import Graph, gradient_of, gradients_set_aside
from torchrl_wpo._torch.contexts import exclusive, without_autocast
from torchrl_wpo.geometry.shapes import dot
from torchrl_wpo.objectives import NPGLoss, WPOLoss
from torchrl_wpo.objectives.adapters.chunks import is_one_sequence
from torchrl_wpo.trainers.diagnostics import gradient_norms, norm_of, watching_critics
from torchrl_wpo.trainers.optimizers import GrowingOptimizer, target_actor_waiting

# By this size a step is policy iteration, and a larger one would only overflow.
_MAX_GROWN_STEP_SIZE = 1e10
_SUFFICIENT_GAIN = 1e-4
_ACTORS_LOSSES = ("loss_objective", "loss_entropy", "loss_actor")
_OTHER_LOSSES = ("loss_critic", "loss_qvalue", "loss_value", "loss_alpha")


class LineSearchStepper(OptimizationStepper):
    """Moves the actor along its loss's step, with backtracking, and fits the critic apart.

    With :class:`NPGLoss` this is TRPO. With ``WPOLoss(fisher="parameters")`` it is the Armijo
    search on the frozen critic. If every size is rejected, the actor is left as it was. Pass it
    to a TorchRL ``Trainer`` as ``optimization_stepper``, or call it on a batch.

    Any further output of a subclass whose name starts with ``loss`` is minimised by the optimiser,
    in the actor's weights too. That move follows the natural step, and ``max_kl`` does not limit
    it.

    Under ``torch.distributed``, every rank calls it with its own rows. All start from the first
    rank's weights, and take the step that one process would take on all the rows.

    Args:
        loss: the loss, or a module that wraps it, such as ``torch.compile(loss)``.

    Keyword Args:
        optimizer: makes the optimiser of the weights that the actor does not use, from a list
            of them. A trunk that the critic shares moves only by the natural step.
        critic_steps: steps of that optimiser in each call.
        critic_batch_size: after the first, each of those steps is on about this many random rows.
            The batch is drawn from along its first dimension.
        step_size: multiplies the loss's step. It is an attribute, which a schedule may set.
        growth: multiplies ``step_size`` after each call, up to 1e10. ``1/γ`` gives log-linear
            policies their linear convergence.
        backtrack: off, the whole step is always taken.
        shrink: the ratio of each tried size to the one before.
        trials: the number of sizes to try.
        target_updater: stepped after each call.
        chunk_size: the networks see at most this many rows of the batch's first dimension at
            once, and the step is still the whole batch's. Use it in place of accumulating
            gradients, since natural steps do not average.
    """

    diagnoses = False
    """As for :class:`UpdateStepper`. The actor's norm is that of its natural gradient."""

    def __init__(
        self,
        loss: nn.Module,
        *,
        optimizer: Callable[[list[Tensor]], torch.optim.Optimizer] = partial(  # noqa: B008
            torch.optim.Adam, lr=1e-3
        ),
        critic_steps: int = 1,
        critic_batch_size: int | None = None,
        step_size: float = 1.0,
        growth: float = 1.0,
        backtrack: bool = True,
        shrink: float = 0.8,
        trials: int = 10,
        target_updater: TargetNetUpdater | None = None,
        chunk_size: int | None = None,
    ) -> None:
        optional(check_count)(chunk_size=chunk_size, critic_batch_size=critic_batch_size)
        check_count(critic_steps=critic_steps, trials=trials)
        check_positive(step_size=step_size, growth=growth)
        if not 0 < shrink < 1:
            raise ValueError(f"shrink must lie between 0 and 1, got {shrink!r}.")
        self.loss, self.critic_steps = loss, critic_steps
        self.critic_batch_size = critic_batch_size
        self.step_size, self.growth = step_size, growth
        self.backtrack, self.shrink, self.trials = backtrack, shrink, trials
        self.target_updater, self.chunk_size = target_updater, chunk_size
        self._inner = _unwrapped(loss)
        parallel = [m for m in loss.modules() if isinstance(m, nn.parallel.DistributedDataParallel)]
        self._group = parallel[0].process_group if parallel else None
        # That wrapper would average the ranks' own natural steps, which is not the natural step.
        self._bypasses = any(self._inner in wrapper.modules() for wrapper in parallel)
        self._has_broadcast = False
        self._actor_key = "loss_objective" if isinstance(self._inner, NPGLoss) else "loss_actor"
        self._actor = list(self._inner.actor_network_params.parameters())
        used = {id(weight) for weight in self._actor}
        others = [weight for weight in self._inner.parameters() if id(weight) not in used]
        self._known = used | {id(weight) for weight in others}
        self._others = GrowingOptimizer(optimizer, others, spare=self._actor)
        self._unsorted = used
        self._auxiliary = GrowingOptimizer(optimizer, [], spare=self._actor)

    @property
    def optimizer(self) -> torch.optim.Optimizer | None:
        """The optimiser of the weights that the actor does not use, if any is trainable."""
        return self._others.optimizer

    def set_lr(self, lr: float) -> None:
        """Set the optimiser's rate. The natural step has none."""
        self._others.set_lr(lr)
        self._auxiliary.set_lr(lr)

    def __call__(self, batch: TensorDictBase) -> TensorDictBase:
        """Update, and return the loss's output with ``step_size`` (as taken) and ``rejected``.

        With an :class:`NPGLoss` it also holds ``kl``, the mean KL that the step moved the policy,
        except under ``fisher="kfac"`` with no backtracking.
        """
        # The stepper trains the loss's weights alone, and not whatever made the batch.
        rows = batch.detach()
        lock = exclusive(self._inner.actor_network)
        with lock, torch.enable_grad(), self._stepping(), ranks.together(self._group):
            out = self._update(rows)
        if isinstance(self._inner, WPOLoss):
            key = self._inner.tensor_keys.priority
            batch.set(key, rows.get(key))
        ceiling = max(self.step_size, _MAX_GROWN_STEP_SIZE)
        self.step_size = min(self.step_size * self.growth, ceiling)
        return out

    @contextmanager
    def _stepping(self) -> Iterator[None]:
        """Give the loss our settings, and stop autocast keeping casts of weights that move."""
        cached, chunk_size = torch.is_autocast_cache_enabled(), self._inner.chunk_size
        torch.clear_autocast_cache()
        torch.set_autocast_cache_enabled(False)
        self._inner.chunk_size, self._inner.in_stepper = self.chunk_size, True
        try:
            yield
        finally:
            self._inner.chunk_size, self._inner.in_stepper = chunk_size, False
            torch.set_autocast_cache_enabled(cached)

    def _update(self, batch: TensorDictBase) -> TensorDictBase:
        if self._inner.reduction == "none":
            raise ValueError("The stepper needs the loss's reduction to be 'mean' or 'sum'.")
        self._others.grow()
        if not self._has_broadcast and ranks.count() > 1:
            ranks.broadcast_from_first([*self._inner.parameters(), *self._inner.buffers()])
            self._has_broadcast = True
        found: dict[str, Tensor] = {}
        with watching_critics(self._inner, found) if self.diagnoses else nullcontext():
            out = (self._inner if self._bypasses else self.loss)(batch)
        weights, step = self._actor_step(out[self._actor_key])
        losses = {key: x.mean() for key, x in out.items() if key.startswith("loss")}
        rest = {key: x for key, x in losses.items() if key not in _ACTORS_LOSSES}
        pulls = self._auxiliary_gradients(
            [x for key, x in rest.items() if key not in _OTHER_LOSSES]
        )
        trains_others = bool(rest) and self._backward(sum(rest.values()), batch)
        if self.diagnoses:
            found |= gradient_norms(self._inner) if trains_others else {}
            found |= {"actor_grad_norm": norm_of(step) / self.step_size} if weights else {}

        fraction, kl = self._move_actor(batch, weights, step) if weights else (0.0, None)
        if isinstance(self._inner, NPGLoss) and (kl is not None or not fraction):
            out.set("kl", kl if fraction else torch.zeros_like(out[self._actor_key]))
        if trains_others:
            assert self.optimizer is not None
            self.optimizer.step()
            for _ in range(self.critic_steps - 1):
                if self._backward(self._inner.critic_loss(self._critic_rows(batch)), batch):
                    self.optimizer.step()
        if pulls and self._auxiliary.optimizer is not None:
            for weight in self._auxiliary.trainable():
                weight.grad = pulls.get(weight)
            self._auxiliary.optimizer.step()
            self._auxiliary.optimizer.zero_grad()
        if self.target_updater is not None:
            with nullcontext() if weights else target_actor_waiting(self._inner):
                self.target_updater.step()
        rejected = 1.0 if weights and not fraction else 0.0
        out = out.exclude("composite_entropy").detach().update(found)
        return out.update({"step_size": fraction * self.step_size, "rejected": rejected})

    def _auxiliary_gradients(self, terms: list[Tensor]) -> dict[Tensor, Tensor]:
        """Return the gradient of a subclass's own terms, in the actor's weights that they reach."""
        reached = set(map(id, Graph(terms).leaves)) if terms else ()
        if not (weights := [weight for weight in self._actor if id(weight) in reached]):
            return {}
        self._auxiliary.adopt(reached)
        gradients = torch.autograd.grad(terms, weights, retain_graph=True)
        return dict(zip(weights, ranks.totals(gradients), strict=True))

    def _critic_rows(self, batch: TensorDictBase) -> TensorDictBase:
        size = self.critic_batch_size
        if size is None or batch.numel() <= size:
            return batch.copy()  # the priorities stay those of the first call
        networks = (getattr(self._inner, f"{name}_network", None) for name in ("critic", "qvalue"))
        if any(is_one_sequence(batch, x) for x in networks if isinstance(x, nn.Module)):
            return batch
        return batch[torch.randint(len(batch), (max(size * len(batch) // batch.numel(), 1),))]

    def _actor_step(self, loss: Tensor) -> tuple[list[Tensor], list[Tensor]]:
        """Return the weights that the actor's loss moves, and the step of each."""
        weights = [weight for weight in self._actor if weight.requires_grad]
        weights += [leaf for leaf in Graph([loss]).leaves if id(leaf) not in self._known]
        with without_autocast(loss.device):
            gradient = gradient_of(loss, weights)
        return weights, [-self.step_size * part for part in ranks.totals(gradient)]

    def _move_actor(
        self, batch: TensorDictBase, weights: list[Tensor], step: list[Tensor]
    ) -> tuple[float, Tensor | None]:
        """Move along ``step``. Return the fraction of it that was taken, and that move's KL."""
        if self.backtrack:
            objective: Any = self._inner.frozen_objective(batch)
            with objective.context(), _private.without_gradient_hooks(weights):
                fraction = armijo_search(objective, weights, step, self.shrink, self.trials)
            return fraction, objective.kl
        # The KL is from the first call's policy. Under K-FAC it would add a quarter to the cost.
        measures_kl = isinstance(self._inner, NPGLoss) and self._inner.fisher != "kfac"
        objective = self._inner.frozen_objective(batch) if measures_kl else lambda: None
        with torch.no_grad():
            objective()
            for weight, change in zip(weights, step, strict=True):
                weight += change
            objective()
        return 1.0, objective.kl if measures_kl else None

    def _backward(self, loss: Any, batch: TensorDictBase) -> bool:
        """Give the optimiser's weights their gradients, and say whether there are any."""
        graph = Graph([loss])
        self._adopt_critic_weights(graph.leaves, batch)
        weights = self._others.trainable()
        if self.optimizer is None or not weights or not loss.requires_grad:
            return False
        self.optimizer.zero_grad()
        with without_autocast(loss.device):
            if graph.is_reentrant:
                own = {id(weight) for weight in weights}
                with gradients_set_aside([w for w in self._actor if id(w) not in own]):
                    loss.backward()
            else:
                loss.backward(inputs=weights)
        if ranks.count() > 1:
            parts = [weight.grad for weight in weights if weight.grad is not None]
            for part, whole in zip(parts, ranks.totals(parts), strict=True):
                part.copy_(whole)
        return True

    def _adopt_critic_weights(self, critic_weights: list[Tensor], batch: TensorDictBase) -> None:
        """Give the optimiser those of the actor's weights on which only the critic depends.

        One network may hold a trunk, a policy's head and a value's head.
        """
        shared = self._unsorted.intersection(map(id, critic_weights))
        if shared:
            self._unsorted = self._unsorted - shared
            policy = Graph([self._inner.frozen_objective(batch)()])
            if not policy.is_reentrant:  # which would hide some of its leaves
                self._others.adopt(shared.difference(map(id, policy.leaves)))

    def step(self, trainer: Trainer, sub_batch: TensorDictBase) -> TensorDictBase:
        out = self(sub_batch)
        # With a stepper, the trainer's own hook for priorities never fires.
        has_priorities = hasattr(trainer.replay_buffer, "update_tensordict_priority")
        if isinstance(self._inner, WPOLoss) and has_priorities:
            trainer.replay_buffer.update_tensordict_priority(sub_batch)
        return out

    def state_dict(self) -> dict[str, Any]:
        state = {"step_size": self.step_size, **self._others.state_dict()}
        if self._auxiliary.optimizer is not None:
            state["auxiliary"] = self._auxiliary.state_dict()
        return state

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.step_size = state_dict["step_size"]
        self._others.load_state_dict(state_dict)
        if "auxiliary" in state_dict:
            self._auxiliary.load_state_dict(state_dict["auxiliary"])


def armijo_search(
    objective: Callable[[], Tensor],
    weights: list[Tensor],
    step: list[Tensor],
    shrink: float,
    trials: int,
) -> float:
    """Move ``weights`` in place by the largest fraction of ``step`` that raises ``objective``.

    The fractions are ``shrinkⁱ``, for ``i`` below ``trials``. A fraction ``t`` passes if it gains
    at least ``1e-4 · t · slope``, and is then returned. The slope is measured, because a projected
    step need not point uphill. If it does not, or if every trial fails or is not finite, this
    returns 0 and leaves the weights bit for bit as they were.
    """
    with torch.enable_grad():
        start = objective()
        gradient = gradient_of(start, weights)
    slope = float(ranks.total(dot(gradient, step)))
    start = start.detach()
    if not slope > 0:
        return 0.0
    with torch.no_grad():
        origin = [weight.clone() for weight in weights]
        for trial in range(trials):
            fraction = shrink**trial
            for weight, old, change in zip(weights, origin, step, strict=True):
                weight.copy_(old + fraction * change)
            gain = objective() - start
            if gain.isfinite() and gain >= _SUFFICIENT_GAIN * fraction * slope:
                return fraction
        for weight, old in zip(weights, origin, strict=True):
            weight.copy_(old)
    return 0.0


def _unwrapped(loss: Any) -> Any:
    """Return the ``NPGLoss`` or ``WPOLoss`` that ``loss`` is or holds."""
    if isinstance(loss, nn.Module):
        for module in loss.modules():
            if isinstance(module, NPGLoss | WPOLoss):
                return module
    raise TypeError(
        f"loss must be an NPGLoss, a WPOLoss or a module around one, got {type(loss).__name__}."
    )
