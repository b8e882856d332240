"""Running the ensemble of critics, and differentiating it in the action."""

from contextlib import nullcontext
from enum import Enum
from functools import partial
from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor

from torchrl_wpo import _private
from torchrl_wpo._torch.autodiff import gradient_of, with_backward_inside
from torchrl_wpo._torch.contexts import bound, without_autocast
from torchrl_wpo.geometry.shapes import align, at_least_float32
from torchrl_wpo.objectives import choices
from torchrl_wpo.objectives.adapters.buffers import copy_into_loss
from torchrl_wpo.objectives.adapters.chunks import map_chunks
from torchrl_wpo.objectives.adapters.deterministic import deterministic_mode
from torchrl_wpo.objectives.adapters.tensor_modes import Widen, may_meet_half
from torchrl_wpo.objectives.batch_weights import BatchWeights
from torchrl_wpo.objectives.policy import Actions, FactoredPolicy


class CriticBackend(Enum):
    """How the critics are run. Each backend asks less of their layers than the one before."""

    VMAP, LOOP, AUTOGRAD = "vmap", "a loop", "plain autograd"


class Critics:
    """A loss's critics, which judge a policy's actions in its own states, or in other ``states``.

    They are one network, run on each of several sets of weights. Critics like ``DiscreteSACLoss``'s
    read no action, and give a table with a value for every choice. If they are asked about no
    actions, the choices take the place of the samples in what they return.
    """

    def __init__(
        self, loss: Any, policy: FactoredPolicy, states: TensorDictBase | None = None
    ) -> None:
        self.policy, self.states = policy, policy.states if states is None else states
        self._loss, self._network = loss, loss.qvalue_network
        copy_into_loss(loss)
        self._key = loss.tensor_keys.state_action_value
        self._gives_table = policy.has_discrete and choices.gives_table(self._network, policy)
        if self._gives_table and self._key not in self._network.out_keys:
            self._key = loss.tensor_keys.action_value

        # On a CPU, an eager loop over two critics beats vmap. With dropout it would change seeds.
        is_eager_on_cpu = loss.log_alpha.is_cpu and not torch.compiler.is_compiling()
        loops = is_eager_on_cpu and loss.num_qvalue_nets <= 2 and loss.vmap_randomness == "error"
        backends = {backend.value: backend for backend in CriticBackend}
        if loops or loss.deactivate_vmap:
            del backends["vmap"]
        first_that_works = loss._reader.fallbacks.first_that_works
        self._attempt = partial(first_that_works, "The ensemble of critics", backends, True)

    def value(self, actions: Actions) -> Tensor:
        """Return Q(s, a) as ``[samples, *states]``, with the critics' weights detached."""
        actions = choices.as_stored(actions, self.policy, self.states)
        params = _private.detached_qvalue_params(self._loss)
        with deterministic_mode(self._network):
            return self._attempt(partial(self._value, actions, params))

    def target_value(self, actions: Actions) -> Tensor:
        """Return the target critics' Q(s, a) as ``[samples, *states]``."""
        actions = choices.as_stored(actions, self.policy, self.states)
        return self._attempt(partial(self._value, actions, self._loss.target_qvalue_network_params))

    def value_and_gradient(self, actions: Actions) -> tuple[Tensor, Actions]:
        """Return Q(s, a) as ``[samples, *states]``, and ``∇ₐQ`` for each continuous part.

        An action may also move the Q of a later step or of another agent. That counts, in
        proportion to the weight of that state, so a masked state has no say.
        """
        loss, states, parts = self._loss, self.states, self.policy.parts
        continuous = {key: action for key, action in actions.items() if not parts[key].discrete}
        if not continuous:
            return self.value(actions), {}
        if self.policy.has_discrete:
            actions = choices.as_stored(actions, self.policy, states)
        params = _private.detached_qvalue_params(loss)  # cached, so torch.func must not make it
        _, is_weighted = _private.weighting(loss, states)
        # No GradScaler protects this backward pass, and float16 would flush small gradients to 0.
        device = loss.log_alpha.device
        is_half = torch.is_autocast_enabled(device.type)
        is_half = is_half and torch.get_autocast_dtype(device.type) == torch.float16

        def total_value(backend: CriticBackend, moved: Actions) -> tuple[Tensor, Tensor]:
            with Widen() if is_half and may_meet_half(self._network, states) else nullcontext():
                value = self._value(actions | moved, params, backend)
            if is_weighted:
                return (value * BatchWeights(loss, states, value[0]).per_state()).sum(), value
            return value.sum(), value

        precision = without_autocast(device) if is_half else nullcontext()
        with deterministic_mode(self._network), precision:
            gradients, value = self._attempt(partial(_differentiate, total_value, continuous))
        if is_weighted:
            weights = BatchWeights(loss, states, value[0]).per_state()
            for key, gradient in gradients.items():
                weight = align(weights, gradient[0])
                gradients[key] = torch.where(weight > 0, gradient / weight, 0.0)
        return value, gradients

    def predict_transition(
        self, batch: TensorDictBase, actions: Actions, next_actions: Actions
    ) -> tuple[Tensor, Tensor]:
        """Return the critics' outputs for ``batch``, and their targets' for the states after it.

        The first is ``[critics, *states, features]``, for one action in each state. The second is
        ``[critics, samples, *states, features]``, in this object's states, and has no gradient.
        """
        loss, params = self._loss, self._loss.qvalue_network_params
        pairs, next_pairs = self._pair(batch, actions), self._pair(self.states, next_actions)

        @torch.no_grad()
        def predict_target(pairs: TensorDictBase, backend: CriticBackend) -> Tensor:
            targets = loss.target_qvalue_network_params
            if loss.delay_qvalue:
                for key in loss._statistics:  # target updaters skip them
                    targets.get(key).copy_(params.get(key))
            return self._predict(pairs, targets, backend)

        def predict_both(backend: CriticBackend) -> tuple[Tensor, Tensor]:
            if not loss.joint_batch:
                next_prediction = predict_target(next_pairs, backend)
                return self._predict(pairs, params, backend), next_prediction
            both = torch.cat([pairs, next_pairs])
            prediction = target = self._predict(both, params, backend)
            if loss.delay_qvalue and not _private.awaits_updater(loss):
                target = predict_target(both, backend)
            return prediction[:, :1], target[:, 1:].detach()

        prediction, next_prediction = self._attempt(predict_both)
        if self._gives_table:
            prediction = choices.look_up(prediction, actions, self.policy)
            next_prediction = choices.look_up(next_prediction, next_actions, self.policy)
        return prediction[:, 0], next_prediction

    def ensemble_value(self, prediction: Tensor) -> Tensor:
        """Return the ensemble's Q, ``[...]``, from its outputs, ``[critics, ..., features]``."""
        value = self._loss.critic_objective.value(prediction)
        return value.amin(0) if self._loss.ensemble == "min" else value.mean(0)

    def _value(self, actions: Actions, params: TensorDictBase, backend: CriticBackend) -> Tensor:
        prediction = self._predict(self._pair(self.states, actions), params, backend)
        if self._gives_table:
            prediction = choices.look_up(prediction, actions, self.policy)
        return self.ensemble_value(prediction)

    def _pair(self, states: TensorDictBase, actions: Actions) -> TensorDictBase:
        """Return the critic's input for each sample in each state.

        Samples join the first batch dimension, since layers such as ``Conv2d`` take no further
        one. They get their own where that dimension is time, or where there is none.
        """
        if self._gives_table:
            actions = {}
        keys = [key for key in self._network.in_keys if key not in actions]
        pairs = states.select(*keys, strict=False)
        if any(isinstance(key, tuple) for key in actions):  # the critic may read their group whole
            pairs = pairs.exclude(*actions).copy()
        count = len(next(iter(actions.values()))) if actions else 1
        apart = states.ndim == 0 or (states.ndim == 1 and self._loss._critics_have_memory)
        if apart:
            pairs = pairs.expand(count, *pairs.shape).contiguous()
        elif count > 1:
            pairs = pairs.expand(count, *pairs.shape).reshape(-1, *pairs.shape[1:])
        for key, action in actions.items():
            pairs.set(key, action if apart else action.flatten(0, 1))
        return pairs

    def _predict(self, pairs: TensorDictBase, params: Any, backend: CriticBackend) -> Tensor:
        """Return every critic's output, ``[critics, samples, *states, features]``."""
        size, shape = self._loss.chunk_size, self.states.shape
        run = partial(self._run_all, params, backend)
        if size is None:
            output = run(pairs)
        else:
            output = torch.cat(map_chunks(run, pairs, size, self._network), 1)
        if output.ndim == pairs.ndim + 1:
            output = output.unsqueeze(-1)
        output = at_least_float32(output)
        return output.unflatten(1, (-1, shape[0])) if pairs.ndim == len(shape) else output

    def _run_all(self, params: Any, backend: CriticBackend, pairs: TensorDictBase) -> Tensor:
        if backend is CriticBackend.VMAP:
            randomness = self._loss.vmap_randomness
            return torch.vmap(self._run_one, (None, 0), randomness=randomness)(pairs, params)
        run = self._run_one
        if backend is CriticBackend.AUTOGRAD and torch.is_grad_enabled():
            run = partial(with_backward_inside, self._run_one, self._network)
        return torch.stack([run(pairs.copy(), own) for own in params.unbind(0)])

    def _run_one(self, pairs: TensorDictBase, params: TensorDictBase) -> Tensor:
        with bound(self._network, params):
            output = self._network(pairs).get(self._key, None)
        if output is None:
            raise KeyError(
                f"The critic wrote no {self._key!r}: see set_keys(state_action_value=...)."
            )
        return output


def _differentiate(function: Any, actions: Actions, backend: CriticBackend) -> Any:
    """Return the gradient of ``function``'s first result in the actions, and its second result."""
    if backend is CriticBackend.AUTOGRAD:
        return _differentiate_by_autograd(partial(function, backend), actions)
    return torch.func.grad(partial(function, backend), has_aux=True)(actions)


@torch.compiler.disable
@torch.enable_grad()
def _differentiate_by_autograd(function: Any, actions: Actions) -> tuple[Actions, Tensor]:
    leaves = {key: action.detach().requires_grad_() for key, action in actions.items()}
    total, extra = function(leaves)
    gradients = gradient_of(total, list(leaves.values()))
    return dict(zip(leaves, gradients, strict=True)), extra.detach()
