"""The temperature α of an entropy bonus that can be switched off and on."""

from typing import Any

import torch
from tensordict import NestedKey, TensorDictBase
from torch import Tensor
from torchrl.data import Composite
from torchrl.objectives import SACLoss

from torchrl_wpo import _private
from torchrl_wpo.objectives.states import States


class OptionalEntropyLoss(SACLoss):
    """``SACLoss`` with ``entropy_bonus``. While that is off, α is 0 and no spec is needed."""

    def __init__(self, *networks: Any, entropy_bonus: bool, **sac: Any) -> None:
        super().__init__(*networks, **sac)
        self._entropy_goal = (sac.get("target_entropy", "auto"), sac.get("action_spec"))
        self._provisional = not entropy_bonus
        self.entropy_bonus = entropy_bonus

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name == "entropy_bonus":
            self._restart_target_entropy()

    def _restart_target_entropy(self) -> None:
        """A loss that began with no bonus works out its target when it gets one.

        Until then the target is only saved. It is 0 if there is no spec, or in an older state dict.
        """
        if self.entropy_bonus:
            if self._provisional:
                _private.reset_target_entropy(self, self._entropy_goal[0])
            self._provisional = False
        elif not self._knows_target_entropy():
            _private.reset_target_entropy(self, 0.0)
            self._provisional = True
        self._settle_target_entropy()

    def _knows_target_entropy(self) -> bool:
        goal, spec = self._entropy_goal
        spec = getattr(self.actor_network, "spec", None) if spec is None else spec
        if isinstance(spec, Composite):
            spec = spec.get(self.tensor_keys.action, None)
        return spec is not None or goal != "auto"

    def _settle_target_entropy(self) -> None:
        """Work it out now if possible. At the first call, it would break a compiled graph."""
        if self._provisional or self._knows_target_entropy():
            _ = self.target_entropy

    def set_keys(self, **keys: NestedKey) -> None:
        super().set_keys(**keys)
        if "entropy_bonus" in vars(self):  # not while SACLoss is still being built
            self._settle_target_entropy()

    @property
    def _alpha(self) -> Tensor:
        log_alpha = self.log_alpha.detach()
        if self.min_log_alpha is not None or self.max_log_alpha is not None:
            log_alpha.clamp_(self.min_log_alpha, self.max_log_alpha)
        return log_alpha.exp() * self.entropy_bonus

    def _alpha_loss(self, log_prob: Tensor) -> Tensor:
        if self.entropy_bonus:
            return -self.log_alpha * (log_prob + self.target_entropy)
        return self.log_alpha * torch.zeros_like(log_prob)  # still takes backward()

    def alpha_loss(self, log_prob: Tensor, tensordict: TensorDictBase | None = None) -> Tensor:
        """The temperature's loss: in each state or, given the batch, reduced over it."""
        loss = self._alpha_loss(log_prob)
        return loss if tensordict is None else States(self, tensordict, loss).reduce(loss)
