"""Running the ensemble of critics, and differentiating it in the action."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from enum import IntEnum
from functools import partial
from typing import Any

import torch
from tensordict import NestedKey, TensorDictBase
from torch import Tensor, nn
from torchrl.modules import set_recurrent_mode

from torchrl_wpo._torch.autodiff import gradient_of, with_backward_inside
from torchrl_wpo.geometry.shapes import at_least_float32
from torchrl_wpo.objectives import chunks
from torchrl_wpo.objectives.contexts import bound
from torchrl_wpo.objectives.families.categorical import CategoricalFamily
from torchrl_wpo.objectives.utils import overlap

Actions = dict[NestedKey, Tensor]
"""Actions by their keys, each ``[samples, *states, ...]``."""


class Way(IntEnum):
    """How the critics are run. Each way asks less of their layers than the one before."""

    VMAP = 0
    LOOP = 1
    AUTOGRAD = 2


class Critics:
    """One network that runs on each of several sets of weights.

    Args:
        network: the critic.
        has_memory: whether it reads the batch's last dimension as time.
        key: the key of its output.
        way: how to run it.
        randomness: what ``vmap`` does with random layers.
        chunk_size: the most rows that the network sees at once, if there is a limit.
    """

    def __init__(
        self,
        network: nn.Module,
        has_memory: bool,
        key: NestedKey,
        way: Way,
        randomness: str,
        chunk_size: int | None,
    ) -> None:
        self._network, self._key, self._way = network, key, way
        self._has_memory = has_memory
        self._randomness, self._chunk_size = randomness, chunk_size

    def pair(self, states: TensorDictBase, actions: Actions) -> TensorDictBase:
        """The critic's input, for each sample in each state.

        Samples join the first batch dimension, since layers such as ``Conv2d`` take no further
        one. They get their own where that dimension is time, or where there is none.
        """
        keys = [key for key in self._network.in_keys if key not in actions]  # type: ignore[union-attr]
        pairs = states.select(*keys, strict=False)
        count = len(next(iter(actions.values()))) if actions else 1
        groups = overlap(keys, actions)  # the critic may read a group of actions whole
        pairs = pairs.exclude(*actions).copy() if groups else pairs
        apart = states.ndim == 0 or (states.ndim == 1 and self._has_memory)
        if apart:
            pairs = pairs.expand(count, *pairs.shape).contiguous()
        elif count > 1:
            pairs = pairs.expand(count, *pairs.shape).reshape(-1, *pairs.shape[1:])
        for key, action in actions.items():
            pairs.set(key, action if apart else action.flatten(0, 1))
        return pairs

    def predict(self, pairs: TensorDictBase, params: TensorDictBase, batch: torch.Size) -> Tensor:
        """Every critic's output, ``[critics, samples, *states, features]``."""
        rows = chunks.cut(pairs, self._chunk_size, self._network)
        if len(rows) == 1:
            output = self._ensemble(pairs, params)
        else:
            runs = (partial(self._chunk, pairs[part], params) for part in rows)
            output = torch.cat([chunks.forgetful(run) for run in runs], 1)
        if output.ndim == pairs.ndim + 1:
            output = output.unsqueeze(-1)
        output = at_least_float32(output)
        return output.unflatten(1, (-1, batch[0])) if pairs.ndim == len(batch) else output

    def pick(self, prediction: Tensor, actions: Actions) -> Tensor:
        """The outputs for ``actions``, from those for their :meth:`pair`."""
        return prediction

    def _chunk(self, pairs: TensorDictBase, params: TensorDictBase) -> Tensor:
        with set_recurrent_mode(True):  # a chunk runs again after the loss has returned
            return self._ensemble(pairs, params)

    def _ensemble(self, pairs: TensorDictBase, params: TensorDictBase) -> Tensor:
        if self._way is Way.VMAP:
            return torch.vmap(self._member, (None, 0), randomness=self._randomness)(pairs, params)
        member = self._member if self._way is Way.LOOP else self._member_by_autograd
        return torch.stack([member(pairs.copy(), own) for own in params.unbind(0)])

    def _member(self, pairs: TensorDictBase, params: TensorDictBase) -> Tensor:
        with bound(self._network, params):
            output = self._network(pairs).get(self._key, None)
        if output is None:
            raise KeyError(
                f"The critic wrote no {self._key!r}: see set_keys(state_action_value=...)."
            )
        return output

    @torch.compiler.disable
    def _member_by_autograd(self, pairs: TensorDictBase, params: TensorDictBase) -> Tensor:
        """One critic, whose weights are in the network during its backward pass too.

        A checkpointed layer runs again in that pass, and would otherwise read other weights.
        """
        if not torch.is_grad_enabled():
            return self._member(pairs, params)
        sources, leaves = [], []

        def cut(tensor: Tensor) -> Tensor:
            if not tensor.requires_grad:
                return tensor
            sources.append(tensor)
            leaves.append(tensor.detach().requires_grad_())
            return leaves[-1]

        own = params.apply(cut)
        output = self._member(pairs.apply(cut), own)

        @contextmanager
        def in_place() -> Iterator[None]:
            with bound(self._network, own), set_recurrent_mode(True):
                yield

        return with_backward_inside(in_place, output, leaves, sources)

    def action_gradient(
        self, objective: Callable[[Actions], tuple[Tensor, Tensor]], actions: Actions
    ) -> tuple[Actions, Tensor]:
        """The gradient of ``objective``'s first result in the actions, and its second result."""
        if self._way is not Way.AUTOGRAD:
            return torch.func.grad(objective, has_aux=True)(actions)
        return _action_gradient_by_autograd(objective, actions)


class ChoiceCritics(Critics):
    """Critics that read no action, and give a value for every choice, as ``DiscreteSACLoss``'s do.

    Args:
        family: the policy's one part.
        given: the arguments of :class:`Critics`.
    """

    def __init__(self, family: CategoricalFamily, *given: Any) -> None:
        super().__init__(*given)
        self._family = family

    def pair(self, states: TensorDictBase, actions: Actions) -> TensorDictBase:
        return super().pair(states, {})

    def pick(self, prediction: Tensor, actions: Actions) -> Tensor:
        """The outputs for ``actions`` or, if there are none, for each of the policy's choices."""
        family = self._family
        states, given = family.probs.shape[:-1], prediction.shape[2:]
        if given[: len(states) + 1] != (*states, family.width):
            raise ValueError(
                "The critic reads no action, so it must give one value for each choice, with "
                f"shape {(*states, family.width)}. It gave {tuple(given)}."
            )
        table = prediction.reshape(len(prediction), *states, family.width, -1).movedim(-2, 1)
        if not actions and not family.is_sparse:
            return table
        index = family.index(*actions.values() or [family.every_action()])
        return table.gather(
            1, index[None, ..., None].expand(len(table), *index.shape, table.shape[-1])
        )


@torch.compiler.disable
@torch.enable_grad()
def _action_gradient_by_autograd(objective: Any, actions: Actions) -> tuple[Actions, Tensor]:
    leaves = {key: action.detach().requires_grad_() for key, action in actions.items()}
    total, extra = objective(leaves)
    gradients = gradient_of(total, list(leaves.values()))
    return dict(zip(leaves, gradients, strict=True)), extra.detach()
