"""Penalties on the KL divergence from a target policy (Pfau et al., 2025)."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from torchrl_wpo._checks import check_non_negative, check_positive
from torchrl_wpo.geometry.shapes import total
from torchrl_wpo.objectives.batch_weights import BatchWeights
from torchrl_wpo.objectives.policy import FactoredPolicy

# A dual's own step in its logarithm is this rate times the KL's relative excess, up to a limit.
_DUAL_RATE, _MOST_EXCESS, _MOST_LOG_WEIGHT = 0.01, 4.0, 20.0


class KLWeight(nn.Module):
    """A fixed weight or, given a bound, a dual variable that starts from ``weight`` (or 1)."""

    log_weight: Tensor
    _last: Tensor

    def __init__(self, weight: float, bound: float | None) -> None:
        super().__init__()
        self.weight, self.bound = weight, bound
        if bound is not None:
            self.log_weight = nn.Parameter(torch.tensor(math.log(weight or 1.0)))
            self.register_buffer("_last", torch.tensor(math.nan), persistent=False)

    def forward(self, kl: Tensor) -> tuple[Tensor, Tensor]:
        """Return the actor's penalty, and the dual variable's loss."""
        if self.bound is None:
            return self.weight * kl, torch.zeros_like(kl)
        weight = self.log_weight.exp()
        return weight.detach() * kl, weight * (self.bound - kl.detach())

    def ascend(self, kl: Tensor, actor_moved: Tensor) -> None:
        """Take a step of dual ascent, if an optimiser has moved the actor and not this weight."""
        if self.bound is None or not self.log_weight.requires_grad:
            return
        log_weight = self.log_weight.detach()
        neglected = actor_moved & (log_weight == self._last)
        excess = (kl / self.bound - 1).nan_to_num(0.0).clamp_max(_MOST_EXCESS)
        moved = (log_weight + _DUAL_RATE * excess).clamp(-_MOST_LOG_WEIGHT, _MOST_LOG_WEIGHT)
        self._last.copy_(log_weight.copy_(torch.where(neglected, moved, log_weight)))
        if not torch.compiler.is_compiling() and self.log_weight.grad is not None:
            self.log_weight.grad.masked_fill_(neglected, 0.0)  # no optimiser clears it either


class KLPenalty(nn.Module):
    """Weighs a Gaussian's change of mean and its change of scale apart."""

    _actor_sum: Tensor

    def __init__(self, mean: KLWeight, scale: KLWeight) -> None:
        super().__init__()
        self.mean, self.scale = mean, scale
        self.register_buffer("_actor_sum", torch.tensor(math.nan), persistent=False)

    def update_duals(self, divergences: Any, batch_weights: BatchWeights, actor: nn.Module) -> None:
        """Move the duals that no optimiser holds, as none of a SAC script's three does.

        The sum of the ``actor``'s weights shows whether they have moved since the last call.
        """
        if self.mean.bound is None and self.scale.bound is None:
            return
        now = total([x.detach().sum() for x in actor.parameters()]).real.to(self._actor_sum)
        for dual, name in ((self.mean, "kl_mean"), (self.scale, "kl_scale")):
            kl = batch_weights.reduce(divergences[name], "mean", prioritized=False)
            dual.ascend(kl, now != self._actor_sum)
        self._actor_sum.copy_(now)

    def forward(self, policy: FactoredPolicy, target: FactoredPolicy) -> tuple[Tensor, Tensor, Any]:
        """Return the actor's penalty, the duals' loss and both divergences, in each state."""
        if not all(family.gaussian for family in policy.parts.values()):
            raise TypeError("The KL penalties need a Gaussian policy, plain or squashed.")
        new_means: list[Tensor] = []
        new_scales: list[Tensor] = []
        for new, old in zip(policy.parts.values(), target.parts.values(), strict=True):
            (loc, *spread), (old_loc, *old_spread) = new.params, old.frozen
            new_means += [loc, *old_spread]
            new_scales += [old_loc, *spread]
        kl_mean, kl_scale = target.kl(tuple(new_means)), target.kl(tuple(new_scales))
        mean_penalty, mean_dual = self.mean(kl_mean)
        scale_penalty, scale_dual = self.scale(kl_scale)
        divergences = {"kl_mean": kl_mean.detach(), "kl_scale": kl_scale.detach()}
        return mean_penalty + scale_penalty, mean_dual + scale_dual, divergences


class KLSetting:
    """A loss's attribute for the ``"weight"`` or ``"bound"`` of its ``"mean"`` or ``"scale"``."""

    def __init__(self, side: str, field: str) -> None:
        self._side, self._field = side, field

    def __get__(self, loss: Any, owner: type | None = None) -> Any:
        if loss is None:
            return self
        if loss.kl_penalty is None:
            return 0.0 if self._field == "weight" else None
        return getattr(getattr(loss.kl_penalty, self._side), self._field)

    def __set__(self, loss: Any, value: Any) -> None:
        name, is_bound = f"kl_{self._side}_{self._field}", self._field == "bound"
        if value == self.__get__(loss):
            return
        part = getattr(loss.kl_penalty, self._side, None)
        if part is None or value is None or (part.bound is not None) != is_bound:
            raise AttributeError(
                f"Setting {name} would add or replace a target actor or a dual variable, which the "
                "optimiser and the target updater do not know. Give it to WPOLoss as a keyword."
            )
        check = check_positive if is_bound else check_non_negative
        check(**{name: float(value)})
        setattr(part, self._field, value)
