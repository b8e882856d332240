"""An actor as a pure function of its trainable weights, for ``torch.func``."""

from collections.abc import Callable

import torch
from tensordict import NestedKey, TensorDictBase
from torch import Tensor, nn

from torchrl_wpo.geometry.shapes import Tensors, pack
from torchrl_wpo.geometry.weight_space import WeightSpace
from torchrl_wpo.objectives.families.reader import FamilyReader
from torchrl_wpo.objectives.policy import Policy
from torchrl_wpo.objectives.utils import Steady


class ActorWeights:
    """The trainable weights among ``params``, which belong to ``reader``'s actor."""

    def __init__(self, reader: FamilyReader, params: TensorDictBase, key: NestedKey) -> None:
        self._key = key
        self._reader, self._steady = reader, Steady(reader.actor)
        self._recurrent = any(isinstance(module, nn.RNNBase) for module in reader.actor.modules())
        self.trainable: list[Tensor] = []
        self._fixed: dict[str, Tensor] = {}
        self._slots: dict[str, int] = {}
        for path, value in params.items(True, True):
            name = ".".join(["actor", path] if isinstance(path, str) else ["actor", *path])
            if not value.requires_grad:
                self._fixed[name] = value
                continue
            # A weight that two layers share has two names and one slot.
            known = [i for i, other in enumerate(self.trainable) if other is value]
            self._slots[name] = known[0] if known else len(self.trainable)
            if not known:
                self.trainable.append(value)

    def policy(self, states: TensorDictBase, weights: Tensors | None = None) -> Policy:
        """The policy under ``weights``, or under the actor's own. It writes to ``states``."""
        values = self.trainable if weights is None else weights
        named = {**self._fixed, **{name: values[slot] for name, slot in self._slots.items()}}
        with self._steady:
            if not self._recurrent:
                return self._reader(states, self._key, named)
            # The libraries' fused recurrent kernels cannot be differentiated twice.
            cudnn, mkldnn = torch.backends.cudnn, torch.backends.mkldnn
            with cudnn.flags(enabled=False), mkldnn.flags(enabled=False):
                return self._reader(states, self._key, named)

    def space(
        self, states: TensorDictBase, metric: Callable[[Tensors], Tensors], state_weight: Tensor
    ) -> WeightSpace:
        """``metric``, carried over to the weights."""
        return WeightSpace(
            lambda weights: self.policy(states.copy(), weights).params,
            tuple(weight.detach() for weight in self.trainable),
            metric,
            state_weight,
        )

    def surrogate(self, step: Tensor) -> Tensor:
        """A scalar whose gradient in the weights is ``−step``."""
        return -(step.detach() * pack(self.trainable, 0)).sum()
